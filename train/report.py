"""results.json, the terminal table and the picture."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fusednorm.measuring import Ratio, speedup
from fusednorm.tables import Page

from . import records
from .experiment import Experiment
from .fit import History, layer_sync
from .settings import CONTROL
from .verdict import FAILED, INCONCLUSIVE, PASSED

COLORS = {"fused": "#d95f02", "torch": "#1f78b4", CONTROL: "#777777"}
OUTCOMES = {PASSED: "PASS", INCONCLUSIVE: "INCONCLUSIVE", FAILED: "FAIL"}
MIB = 2**20


def summarize(
    experiment: Experiment,
    histories: dict[str, list[History]],
    control: History | None,
    measured: dict[str, tuple[list[float], int]],
    verdict: dict[str, Any],
) -> dict[str, Any]:
    settings = experiment.settings
    items = (
        settings.batch_size * experiment.ranks * (len(experiment.data.train[0][0]) if experiment.data.is_text else 1)
    )
    results: dict[str, Any] = {}
    for norm, runs in histories.items():
        _, losses, accuracies = zip(*(run.validation[-1] for run in runs), strict=True)
        times, saved = measured[norm]
        low, median, high = np.percentile(times, [25, 50, 75]).tolist()
        results[norm] = {
            "val_loss": float(np.mean(losses)),
            "val_accuracy": float(np.mean(accuracies)),
            "val_loss_by_seed": losses,
            "val_accuracy_by_seed": accuracies,
            "step_ms": median,
            "step_ms_quartiles": [low, high],
            "throughput": 1000 * items / median,
            "warmup_s": runs[0].warmup_s,
            "saved_for_backward_bytes": saved,
            "peak_memory_bytes": runs[0].peak_memory_bytes,
            "backend": experiment.backend if norm == "fused" else "torch.nn",
            "sync_batchnorm": layer_sync(experiment, norm) is not None and not experiment.data.is_text,
        }
    if control is not None:
        results[CONTROL] = dict(zip(("val_loss", "val_accuracy"), control.validation[-1][1:], strict=True))
    if len(measured) == 2:
        results["speedup"] = speedup(measured["torch"][0], measured["fused"][0])._asdict()
    return results | {
        "verdict": verdict,
        "one_liners": settings.lines_of_code(),
        "backend": experiment.backend,
        "on_gpu": experiment.on_gpu,
        "seeds": settings.seeds,
        "precision": experiment.precision,
        "processes": experiment.ranks,
        "throughput_unit": "tokens/s" if experiment.data.is_text else "samples/s",
        **records.environment(experiment.on_gpu),
        "settings": asdict(settings),
    }


def _title(results: dict[str, Any]) -> str:
    settings, seeds = results["settings"], len(results["seeds"])
    data = Path(settings["data"].get("path") or settings["data"]["name"]).name
    model = settings["model"].get("name") or settings["model"]["_target_"]
    return (
        f"{model} on {data}, {results['precision']}, {seeds} seed{'s' * (seeds > 1)}\n"
        f"{results['hardware']['device']}, back end: {records.backend_label(results['backend'], results['on_gpu'])}"
    )


def _over_seeds(values: list[float], style: str) -> str:
    return format(np.mean(values), style) + (f" ± {np.std(values, ddof=1):{style}}" if len(values) > 1 else "")


def _is_equally_fast(results: dict[str, Any]) -> bool:
    return "speedup" in results and not Ratio(**results["speedup"]).is_clear


def in_brief(results: dict[str, Any]) -> dict[str, str]:
    """A job's row in the table of a sweep."""
    sides = [side for side in ("fused", "torch", CONTROL) if side in results]
    cells = {f"loss, {side}": f"{results[side]['val_loss'] or math.nan:.4f}" for side in sides}
    if "speedup" in results:
        ours, theirs = (results[side]["saved_for_backward_bytes"] for side in ("fused", "torch"))
        ratio = results["speedup"] | {"high": results["speedup"]["high"] or math.inf}
        cells |= {"memory, of torch's": f"{ours / max(theirs, 1):.2f}", "speed-up": str(Ratio(**ratio))}
    return cells | {"verdict": results["verdict"]["outcome"]}


def show_and_save(results: dict[str, Any], folder: Path) -> None:
    norms = results["settings"]["norm"]["names"]
    rows = {
        "validation loss": lambda r: _over_seeds(r["val_loss_by_seed"], ".4f"),
        "validation accuracy": lambda r: _over_seeds(r["val_accuracy_by_seed"], ".2%"),
        "step, ms (quartiles)": lambda r: "{:.1f} ({:.1f} to {:.1f})".format(r["step_ms"], *r["step_ms_quartiles"]),
        results["throughput_unit"]: lambda r: f"{r['throughput']:,.0f}",
        "saved for backward, MiB": lambda r: f"{r['saved_for_backward_bytes'] / MIB:.2f}",
        "warm-up and compiling, s": lambda r: "-" if r["warmup_s"] is None else f"{r['warmup_s']:.1f}",
    }
    timed = list(rows)[2:4]
    if results["on_gpu"]:
        rows["peak GPU memory, MiB"] = lambda r: f"{r['peak_memory_bytes'] / MIB:,.0f}"
    if results["processes"] > 1:
        rows["BatchNorm across processes"] = lambda r: "yes" if r["sync_batchnorm"] else "no"
    page = Page(folder, _title(results).replace("\n", "; "))
    cells = {label: [cell(results[norm]) for norm in norms] for label, cell in rows.items()}
    if _is_equally_fast(results):  # two figures would suggest a difference
        cells |= {
            label: ["unclear" if norm == "fused" else rows[label](results[norm]) for norm in norms] for label in timed
        }
    if CONTROL in results:
        own = [f"{results[CONTROL]['val_loss']:.4f}", f"{results[CONTROL]['val_accuracy']:.2%}", *"-" * len(rows)]
        norms, cells = (
            [*norms, CONTROL],
            {label: [*cells[label], text] for label, text in zip(cells, own, strict=False)},
        )
    width = max(len(text) for texts in cells.values() for text in texts)
    page.table(" " * max(map(len, rows)), *(norm.ljust(width) for norm in norms))
    for label, texts in cells.items():
        page.row(label, *texts)
    if "fused" in norms:
        uses = ", ".join(results["one_liners"]) or "fusions that are hand-placed in this built-in model; see one_liners"
        page.paragraph(f"the fused side uses {uses}")
    if CONTROL in results:
        page.paragraph("the control is torch again, with the first seed, from weights that differ by a rounding error")
    if "speedup" in results:
        page.paragraph(f"speed-up over torch, with its 95% interval: {Ratio(**results['speedup'])}")
    for check in results["verdict"]["checks"]:
        page.paragraph(f"{OUTCOMES[check['outcome']]} {check['name']}: {check['detail']}")
    print(f"\nresults.json, results.md, report.png, logs, weights and checkpoints are in {folder}")


def _smoothed(values: list[float]) -> np.ndarray:
    window = np.ones(max(1, len(values) // 40))
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def draw(results: dict[str, Any], histories: dict[str, list[History]], control: History | None, path: Path) -> None:
    figure = Figure((12, 3.8), layout="constrained")
    train, validation, speed, memory = figure.subplots(1, 4, width_ratios=[3, 3, 1.3, 1.3])
    for norm, runs in (histories | ({CONTROL: [control]} if control else {})).items():
        color, result = COLORS[norm], results[norm]
        # Dashes on a thicker line keep both visible where they coincide.
        style: dict[str, Any] = {"lw": 2.4, "alpha": 0.7} if norm == "fused" else {"lw": 1.1, "ls": "--", "zorder": 3}
        style |= {"ls": ":"} if norm == CONTROL else {}
        for run in runs:
            train.plot(range(1, len(run.train_loss) + 1), _smoothed(run.train_loss), color=color, **style)
            steps, losses, _ = zip(*run.validation, strict=True)
            validation.plot(steps, losses, marker=".", color=color, label=norm if run is runs[0] else None, **style)
        if norm == CONTROL:
            continue
        spread = [[abs(quartile - result["step_ms"])] for quartile in result["step_ms_quartiles"]]
        speed.bar_label(speed.bar(norm, result["step_ms"], yerr=spread, color=color, capsize=4), fmt="%.1f")
        memory.bar_label(memory.bar(norm, result["saved_for_backward_bytes"] / MIB, color=color), fmt="%.1f")
    for axes, title in (train, "training loss, smoothed"), (validation, "validation loss"):
        axes.set(title=title, xlabel="step")
        if 0 < 10 * axes.dataLim.ymin < axes.dataLim.ymax:
            axes.set_yscale("log")
    validation.legend()
    speed.set(title="step, ms" + "\n(no clear difference)" * _is_equally_fast(results), ymargin=0.12)
    memory.set(title="saved for\nbackward, MiB", ymargin=0.12)
    outcome = results["verdict"]["outcome"]
    figure.suptitle(_title(results).replace("\n", "; ") + f"; {outcome}", parse_math=False)
    figure.savefig(path, dpi=110)

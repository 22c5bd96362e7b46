"""results.json, and the tables that are printed and saved."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fusednorm.measuring import Ratio, note_on_the_host, speedup
from fusednorm.tables import Page

from . import records
from .experiment import Experiment
from .fit import History, layer_sync
from .measure import Cost
from .settings import CONTROL, NOT_RECOMPUTING
from .verdict import FAILED, INCONCLUSIVE, PASSED

OUTCOMES = {PASSED: "PASS", INCONCLUSIVE: "INCONCLUSIVE", FAILED: "FAIL"}
# Two trainings can agree and both learn nothing, so the report does not call that convergence.
CHECK_LABELS = {"convergence": "agreement with torch"}
MIB = 2**20


def summarize(
    experiment: Experiment,
    histories: dict[str, list[History]],
    control: History | None,
    costs: dict[str, Cost],
    verdict: dict[str, Any],
) -> dict[str, Any]:
    settings = experiment.settings
    items = (
        settings.batch_size * experiment.ranks * (len(experiment.data.train[0][0]) if experiment.data.is_text else 1)
    )
    results: dict[str, Any] = {}
    for side, (times, memory, busy_ms) in costs.items():
        low, median, high = np.percentile(times, [25, 50, 75]).tolist()
        results[side] = {
            "step_ms": median,
            "step_ms_quartiles": [low, high],
            "busy_ms": busy_ms,
            "throughput": 1000 * items / median,
            "saved_for_backward_bytes": memory.held,
            "step_peak_bytes": memory.peak,
            "one_liners": settings.lines_of_code(side),
        }
        if side != "torch" and "torch" in costs:
            results[side]["speedup"] = speedup(costs["torch"].step_ms, times)._asdict()
    for norm, runs in histories.items():
        _, losses, accuracies = zip(*(run.validation[-1] for run in runs), strict=True)
        results[norm] |= {
            "val_loss": float(np.mean(losses)),
            "val_accuracy": float(np.mean(accuracies)),
            "val_loss_by_seed": losses,
            "val_accuracy_by_seed": accuracies,
            "warmup_s": runs[0].warmup_s,
            "peak_memory_bytes": runs[0].peak_memory_bytes,
            "backend": experiment.backend if norm == "fused" else "torch.nn",
            "sync_batchnorm": layer_sync(experiment, norm) is not None and not experiment.data.is_text,
        }
    if control is not None:
        results[CONTROL] = dict(zip(("val_loss", "val_accuracy"), control.validation[-1][1:], strict=True))
    if len(histories) == 2:
        results["speedup"] = results["fused"]["speedup"]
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


def title(results: dict[str, Any]) -> str:
    settings, seeds = results["settings"], len(results["seeds"])
    data = Path(settings["data"].get("path") or settings["data"]["name"]).name
    model = settings["model"].get("name") or settings["model"]["_target_"]
    return (
        f"{model} on {data}, {results['precision']}, {seeds} {'seeds' if seeds > 1 else 'seed'}; "
        f"{results['hardware']['device']}, back end: {records.backend_label(results['backend'], results['on_gpu'])}"
    )


def _over_seeds(values: list[float], style: str) -> str:
    return format(np.mean(values), style) + (f" ± {np.std(values, ddof=1):{style}}" if len(values) > 1 else "")


def timed_sides(results: dict[str, Any]) -> list[str]:
    return [side for side in ("torch", NOT_RECOMPUTING, "fused") if side in results]


def heading_of(results: dict[str, Any], side: str) -> str:
    """Returns the lines that a user would write to get that side."""
    if side == "torch":
        return "torch.nn"
    return "; ".join(line.removeprefix("fusednorm.") for line in results[side]["one_liners"]) or "fusednorm's modules"


def in_brief(results: dict[str, Any]) -> dict[str, str]:
    """A job's row in the table of a sweep."""
    sides = [side for side in ("fused", "torch", CONTROL) if side in results]
    cells = {f"loss, {side}": f"{results[side]['val_loss'] or math.nan:.4f}" for side in sides}
    if "speedup" in results:
        ours, theirs = (results[side]["step_peak_bytes"] for side in ("fused", "torch"))
        ratio = results["speedup"] | {"high": results["speedup"]["high"] or math.inf}
        cells |= {"peak, of torch's": f"{ours / max(theirs, 1):.2f}", "speed-up": str(Ratio(**ratio))}
    return cells | {"verdict": results["verdict"]["outcome"]}


def _show_columns(page: Page, columns: dict[str, dict[str, str]]) -> None:
    """Each column maps the labels of the rows to its cells."""
    labels = max((list(cells) for cells in columns.values()), key=len)
    headings = [heading.ljust(max(map(len, cells.values()))) for heading, cells in columns.items()]
    page.table(" " * max(map(len, labels)), *headings)
    for label in labels:
        page.row(label, *(cells.get(label, "-") for cells in columns.values()))


def _training_cells(results: dict[str, Any], side: str) -> dict[str, str]:
    own = results[side]
    cells = {
        "validation loss": _over_seeds(own.get("val_loss_by_seed", [own["val_loss"]]), ".4f"),
        "validation accuracy": _over_seeds(own.get("val_accuracy_by_seed", [own["val_accuracy"]]), ".2%"),
    }
    if side == CONTROL:
        return cells
    cells["warm-up and compiling, s"] = "-" if own["warmup_s"] is None else f"{own['warmup_s']:.1f}"
    if results["on_gpu"]:
        cells["GPU memory in all, MiB"] = f"{own['peak_memory_bytes'] / MIB:,.0f}"
    if results["processes"] > 1:
        cells["BatchNorm across processes"] = "yes" if own["sync_batchnorm"] else "no"
    return cells


def _cost_cells(results: dict[str, Any], side: str) -> dict[str, str]:
    own = results[side]
    step = "{:.1f} ({:.1f} to {:.1f})".format(own["step_ms"], *own["step_ms_quartiles"])
    cells = {"step, ms (quartiles)": step, results["throughput_unit"]: f"{own['throughput']:,.0f}"}
    if own["busy_ms"]:
        cells["the card is busy for, ms"] = f"{own['busy_ms']:.1f}"
    if "speedup" in own:
        cells["speed-up (95% interval)"] = str(Ratio(**own["speedup"]))
    for label, key in (
        ("peak of a step, MiB", "step_peak_bytes"),
        ("held after forward, MiB", "saved_for_backward_bytes"),
    ):
        cells[label] = f"{own[key] / MIB:,.1f}"
        if "speedup" in own:
            cells[label] += f" ({own[key] / max(results['torch'][key], 1):.2f} of torch's)"
    return cells


def show_and_save(results: dict[str, Any], folder: Path) -> None:
    page = Page(folder, title(results))
    _show_columns(page, {heading_of(results, side): _cost_cells(results, side) for side in timed_sides(results)})
    trained = [side for side in ("fused", "torch", CONTROL) if side in results]
    _show_columns(page, {side: _training_cells(results, side) for side in trained})
    if "fused" in results:
        uses = ", ".join(results["one_liners"]) or "fusions that are hand-placed in this built-in model; see one_liners"
        page.paragraph(f"the fused side uses {uses}")
    steps = {heading_of(results, s): (results[s]["step_ms"], results[s]["busy_ms"]) for s in timed_sides(results)}
    if note := note_on_the_host(steps):
        page.paragraph(note)
    if CONTROL in results:
        page.paragraph("the control is torch again, with the first seed, from weights that differ by a rounding error")
    for check in results["verdict"]["checks"]:
        label = CHECK_LABELS.get(check["name"], check["name"])
        page.paragraph(f"{OUTCOMES[check['outcome']]} {label}: {check['detail']}")
    print(f"\nresults.json, results.md, report.png, logs, weights and checkpoints are in {folder}")

"""report.png: the loss curves, the step time and the peak of memory."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusednorm.measuring import Ratio

from .fit import History
from .report import MIB, heading_of, timed_sides, title
from .settings import CONTROL, NOT_RECOMPUTING

COLORS = {"fused": "#d95f02", NOT_RECOMPUTING: "#fdae6b", "torch": "#1f78b4", CONTROL: "#777777"}
# Dashes on a thicker line keep both visible where they coincide.
LINES: dict[str, dict[str, Any]] = {
    "fused": {"lw": 2.4, "alpha": 0.7},
    "torch": {"lw": 1.1, "ls": "--", "zorder": 3},
    CONTROL: {"lw": 1.1, "ls": ":", "zorder": 3},
}


def _smoothed(values: list[float]) -> np.ndarray:
    window = np.ones(max(1, len(values) // 40))
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _draw_losses(train: Axes, validation: Axes, histories: dict[str, list[History]]) -> None:
    for side, runs in histories.items():
        style: dict[str, Any] = LINES[side] | {"color": COLORS[side]}
        for run in runs:
            train.plot(range(1, len(run.train_loss) + 1), _smoothed(run.train_loss), **style)
            steps, losses, _ = zip(*run.validation, strict=True)
            validation.plot(steps, losses, marker=".", label=side if run is runs[0] else None, **style)
    for axes, name in (train, "training loss, smoothed"), (validation, "validation loss"):
        axes.set(title=name, xlabel="step")
        if 0 < 10 * axes.dataLim.ymin < axes.dataLim.ymax:
            axes.set_yscale("log")
    validation.legend()


def _draw_costs(speed: Axes, memory: Axes, results: dict[str, Any]) -> None:
    for place, side in enumerate(timed_sides(results)):
        own, color = results[side], COLORS[side]
        spread = [[abs(quartile - own["step_ms"])] for quartile in own["step_ms_quartiles"]]
        is_unclear = "speedup" in own and not Ratio(**own["speedup"]).is_clear
        time = speed.bar(place, own["step_ms"], yerr=spread, color=color, capsize=4, label=heading_of(results, side))
        speed.bar_label(time, ["unclear" if is_unclear else f"{own['step_ms']:.1f}"])
        memory.bar_label(memory.bar(place, own["step_peak_bytes"] / MIB, color=color), fmt="%.1f")
    speed.set(title="step, ms", ymargin=0.12, xticks=[])
    memory.set(title="peak of a step, MiB", ymargin=0.12, xticks=[])


def draw(results: dict[str, Any], histories: dict[str, list[History]], control: History | None, path: Path) -> None:
    figure = Figure((12, 4.1), layout="constrained")
    train, validation, speed, memory = figure.subplots(1, 4, width_ratios=[3, 3, 1.8, 1.8])
    _draw_losses(train, validation, histories | ({CONTROL: [control]} if control else {}))
    _draw_costs(speed, memory, results)
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower right", ncols=3, frameon=False)
    figure.suptitle(f"{title(results)}; {results['verdict']['outcome']}", parse_math=False)
    figure.savefig(path, dpi=110)

"""Binds a kernel to a sweep over a channel view."""

from collections.abc import Sequence
from typing import Any

from fusednorm.kernels.contracts import ChannelNorm, Report
from fusednorm.kernels.triton.channel_plans import ChannelPlanner
from fusednorm.kernels.triton.launch import BoundKernel, Launcher
from fusednorm.kernels.triton.plans import Tiling


def bind_sweep(
    launcher: Launcher, planner: ChannelPlanner, tiling: Tiling, examples: Sequence[Any], splits: bool, **arguments: Any
) -> tuple[BoundKernel, int]:
    """Returns a kernel's sweep over the view, and into how many parts it cuts each column.

    `arguments` are numbers and constants, of which the kernel takes those that it names.
    """
    view = planner.view
    build = launcher.build(tiling.warps, examples, **tiling.constants, POOLED=view.pool > 1, **arguments)
    parts, span = 1, tiling.steps * tiling.constants["BLOCK_R"]
    if splits:
        parts, span = planner.split(tiling, build.wave)
    sizes = view._asdict() | {"span": span, "statistics": view.statistics, "parts": parts}
    return build.bind(parts * tiling.columns, **sizes | arguments), parts


def report_arguments(report: Report) -> dict[str, Any]:
    numbers = {"correction": report.correction, "momentum": report.momentum, "eps": report.eps}
    return numbers | {"ROOT": report.root, "BLEND": report.blend, "COUNTS": report.counts}


def norm_arguments(norm: ChannelNorm) -> dict[str, Any]:
    return report_arguments(norm.report) | {
        "ACTIVATION": norm.activation.name,
        "negative_slope": norm.activation.negative_slope,
    }

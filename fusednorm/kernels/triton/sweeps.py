"""Binds a kernel to a sweep over a channel view."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusednorm.kernels.contracts import ChannelNorm, Report
from fusednorm.kernels.description import Launch
from fusednorm.kernels.triton.channel_plans import ChannelPlanner
from fusednorm.kernels.triton.launch import Launcher
from fusednorm.kernels.triton.plans import Tiling


class Sweep(NamedTuple):
    launch: Launch
    parts: int  # into which it cuts each column


def sweep(
    launcher: Launcher,
    planner: ChannelPlanner,
    tiling: Tiling,
    tensors: Sequence[Any],
    *,
    splits: bool,
    **arguments: Any,
) -> Sweep:
    """`arguments` are numbers and constants, of which the kernel takes those that it names."""
    view = planner.view
    build = launcher.build(tiling.warps, tensors, **tiling.constants, POOLED=view.pool > 1, **arguments)
    parts, span = 1, tiling.steps * tiling.constants["BLOCK_R"]
    if splits:
        parts, span = planner.split(tiling, build.wave)
    sizes = view._asdict() | {"span": span, "statistics": view.statistics, "parts": parts}
    return Sweep(Launch(build.bind(parts * tiling.columns, **sizes | arguments), tensors), parts)


def report_arguments(report: Report) -> dict[str, Any]:
    numbers = {"correction": report.correction, "momentum": report.momentum, "eps": report.eps}
    return numbers | {"ROOT": report.root, "BLEND": report.blend, "COUNTS": report.counts}


def norm_arguments(norm: ChannelNorm) -> dict[str, Any]:
    return report_arguments(norm.report) | {"ACTIVATION": norm.activation, "negative_slope": norm.negative_slope}

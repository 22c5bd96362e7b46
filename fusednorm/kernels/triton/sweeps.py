"""Binds a kernel to a sweep over a channel view."""

from collections.abc import Sequence
from typing import Any

from fusednorm.kernels.contracts import ChannelNorm, Report
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton import channel_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.launch import BoundKernel, Launcher
from fusednorm.kernels.triton.plans import Tiling


def bind_sweep(
    launcher: Launcher, view: ChannelView, tiling: Tiling, examples: Sequence[Any], splits: bool, **arguments: Any
) -> tuple[BoundKernel, int]:
    """Returns a kernel's sweep over the view, and into how many parts it cuts each column.

    `arguments` are numbers and constants, of which the kernel takes those that it names.
    """
    build = launcher.build(tiling.warps, examples, **tiling.constants, POOLED=view.pool > 1, **arguments)
    parts, span = 1, tiling.steps * tiling.constants["BLOCK_R"]
    if splits:
        parts, span = channel_plans.split(view, tiling, build.wave, card_of(examples[0]))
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

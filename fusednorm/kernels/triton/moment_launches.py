"""The moments: which kernels each primitive runs, and on what."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusednorm.kernels.contracts import STATE_PLANES, MomentBackwardOperands, Report, Reported
from fusednorm.kernels.description import Buffer, Launch, Launches, scratch
from fusednorm.kernels.layout import ChannelView, plain_rows
from fusednorm.kernels.slopes import spread_factor
from fusednorm.kernels.triton import configs, plans, row_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_plans import ChannelPlanner, planner_for
from fusednorm.kernels.triton.launch import Build, Launcher, building
from fusednorm.kernels.triton.moments import moments_backward_kernel, moments_kernel
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.row_moments import row_moments_backward_kernel, row_moments_kernel
from fusednorm.kernels.triton.states import merge_kernel
from fusednorm.kernels.triton.sweeps import report_arguments, sweep

_moments, _moments_backward = Launcher(moments_kernel), Launcher(moments_backward_kernel)
_row_moments, _row_moments_backward = Launcher(row_moments_kernel), Launcher(row_moments_backward_kernel)
_merge = Launcher(merge_kernel)


def _merging(report: Report, parts: int, slots: int, pool: int, states: Tensor | Buffer, reported: Reported) -> Launch:
    tile, arguments, tensors = plans.summing_tile(slots, parts, pool), report_arguments(report), (states, *reported)
    kernel = _merge.build(configs.SUMMING_WARPS, tensors, **tile, **arguments).bind(
        plans.cdiv(slots // pool, tile["OUTPUTS"]),
        parts=parts,
        slots=slots,
        part_stride=STATE_PLANES * slots,
        **arguments,
    )
    return Launch(kernel, tensors)


def streamed_moments(
    report: Report, planner: ChannelPlanner, tiling: Tiling, x: Tensor, reported: Reported
) -> Launches:
    """One launch leaves partial states, and the next merges them."""
    assert reported.stats is not None
    view, states = planner.view, scratch(reported.stats)
    only_states = (x, None, None, None, states)
    measure, parts = sweep(
        _moments, planner, tiling, only_states, splits=True, **report_arguments(Report(eps=report.eps))
    )
    states.reserve(parts * STATE_PLANES * view.slots)
    return [measure, _merging(report, parts, view.slots, view.pool, states, reported)]


def _suits_the_row_tile(view: ChannelView) -> bool:
    return view.outer == view.pool == 1 and configs.SHORT_COLUMN < view.inner <= configs.WIDEST_HELD


def _on_rows(launcher: Launcher, view: ChannelView, tensors: Sequence[Any], **arguments: Any) -> Launch:
    def build_for(tiling: Tiling) -> Build:
        return launcher.build(tiling.warps, tensors, **tiling.constants, **arguments)

    x, rows = tensors[0], plain_rows(view.slots, view.inner)
    key = configs.Key("row_moments", precision=configs.precision_of(x.dtype), size=configs.row_class(rows.width))
    tiling, build = row_plans.fitted(rows, card_of(x).config(key), row_plans.moments_tiling, build_for)
    return Launch(build.bind(tiling.columns, rows=rows.rows, width=rows.width, **arguments), tensors)


@building
def merge(report: Report, ranks: int, slots: int, states: Tensor, reported: Reported) -> Launches:
    return [_merging(report, ranks, slots, 1, states, reported)]


@building
def moments(report: Report, view: ChannelView, x: Tensor, reported: Reported) -> Launches:
    tensors, arguments = (x, reported.mean, reported.spread, reported.stats), report_arguments(report)
    if _suits_the_row_tile(view):
        return [_on_rows(_row_moments, view, tensors, **arguments)]
    planner = planner_for(view, x.dtype, card_of(x))
    tiling = planner.moments()
    if reported.stats is not None and (view.pool > 1 or not planner.is_swept_whole(tiling)):
        return streamed_moments(report, planner, tiling, x, reported)
    no_states = (*tensors, None)
    return [sweep(_moments, planner, tiling, no_states, splits=False, **arguments).launch]


@building
def moments_backward(report: Report, view: ChannelView, given: MomentBackwardOperands, dx: Buffer) -> Launches:
    count, tensors = view.outer * view.inner, (*given, dx)
    arguments = report_arguments(report)
    arguments |= {"spread_factor": spread_factor(count - report.correction, report.root), "mean_factor": 1 / count}
    if _suits_the_row_tile(view):
        return [_on_rows(_row_moments_backward, view, tensors, **arguments)]
    planner, splits = planner_for(view, given.x.dtype, card_of(given.x)), given.stats is not None
    return [sweep(_moments_backward, planner, planner.moments(), tensors, splits=splits, **arguments).launch]

"""The moments, and the channel norms' forward: which kernels each one runs, and on what."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    STATE_PLANES,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    MomentGradientTensors,
    MomentTensors,
    RebuildOperands,
    Report,
    Source,
)
from fusednorm.kernels.launches import without_values
from fusednorm.kernels.layout import ChannelView, plain_rows
from fusednorm.kernels.slopes import spread_factor
from fusednorm.kernels.triton import configs, plans, row_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_plans import ChannelPlanner, planner_for
from fusednorm.kernels.triton.channels import normalize_kernel, rebuild_kernel
from fusednorm.kernels.triton.checksums import no_parts
from fusednorm.kernels.triton.launch import BoundKernel, Build, Launcher, TritonLaunch
from fusednorm.kernels.triton.moments import moments_backward_kernel, moments_kernel
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.row_moments import row_moments_backward_kernel, row_moments_kernel
from fusednorm.kernels.triton.states import merge_kernel
from fusednorm.kernels.triton.sweeps import bind_sweep, norm_arguments, report_arguments

_moments, _moments_backward = Launcher(moments_kernel), Launcher(moments_backward_kernel)
_row_moments, _row_moments_backward = Launcher(row_moments_kernel), Launcher(row_moments_backward_kernel)
_merge, _normalize, _rebuild = Launcher(merge_kernel), Launcher(normalize_kernel), Launcher(rebuild_kernel)


class _StreamedMoments(NamedTuple):
    measure: BoundKernel  # it leaves partial states
    merge: BoundKernel
    states: int  # the count of their values


def _bind_merge(parts: int, slots: int, pool: int, report: Report, tensors: MomentTensors) -> BoundKernel:
    tile, arguments = plans.summing_tile(slots, parts, pool), report_arguments(report)
    build = _merge.build(configs.SUMMING_WARPS, tensors, **tile, **arguments)
    programs = plans.cdiv(slots // pool, tile["OUTPUTS"])
    return build.bind(programs, parts=parts, slots=slots, part_stride=STATE_PLANES * slots, **arguments)


def _streamed_moments(
    planner: ChannelPlanner, tiling: Tiling, report: Report, tensors: MomentTensors
) -> _StreamedMoments:
    view, examples = planner.view, (tensors.x, None, None, None, tensors.stats)
    measure, parts = bind_sweep(_moments, planner, tiling, examples, True, **report_arguments(Report(eps=report.eps)))
    merge = _bind_merge(parts, view.slots, view.pool, report, MomentTensors._make((tensors.stats, *tensors[1:])))
    return _StreamedMoments(measure, merge, parts * STATE_PLANES * view.slots)


def _suits_the_row_tile(view: ChannelView) -> bool:
    return view.outer == view.pool == 1 and configs.SHORT_COLUMN < view.inner <= configs.WIDEST_HELD


def _bind_on_rows(launcher: Launcher, view: ChannelView, examples: Sequence[Any], **arguments: Any) -> BoundKernel:
    def build_for(tiling: Tiling) -> Build:
        return launcher.build(tiling.warps, examples, **tiling.constants, **arguments)

    x, rows = examples[0], plain_rows(view.slots, view.inner)
    key = configs.Key("row_moments", precision=configs.precision_of(x.dtype), size=configs.row_class(rows.width))
    tiling, build = row_plans.fitted(rows, card_of(x).config(key), row_plans.moments_tiling, build_for)
    return build.bind(tiling.columns, rows=rows.rows, width=rows.width, **arguments)


class MergeLaunch(TritonLaunch):
    def __init__(self, report: Report, tensors: MomentTensors) -> None:
        super().__init__(tensors.x)
        self.report, self.examples = report, MomentTensors(*without_values(tensors))

    def _schedule(self, sizes: tuple[int, int]) -> BoundKernel:
        ranks, slots = sizes
        return _bind_merge(ranks, slots, 1, self.report, self.examples)

    def __call__(
        self, sizes: tuple[int, int], states: Tensor, batches: Tensor | None, mean: Tensor | None,
        spread: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(sizes)(states, batches, mean, spread, stats)


class MomentsLaunch(TritonLaunch):
    def __init__(self, report: Report, tensors: MomentTensors) -> None:
        super().__init__(tensors.x if tensors.stats is None else tensors.stats)
        self.report, self.examples = report, MomentTensors(*without_values(tensors))

    def _schedule(self, view: ChannelView) -> BoundKernel | _StreamedMoments:
        (x, _, mean, spread, stats), arguments = self.examples, report_arguments(self.report)
        if _suits_the_row_tile(view):
            return _bind_on_rows(_row_moments, view, (x, mean, spread, stats), **arguments)
        planner = planner_for(view, x.dtype, card_of(x))
        tiling = planner.moments()
        if stats is not None and (view.pool > 1 or not planner.is_swept_whole(tiling)):
            return _streamed_moments(planner, tiling, self.report, self.examples)
        return bind_sweep(_moments, planner, tiling, (x, mean, spread, stats, None), False, **arguments)[0]

    def __call__(
        self, view: ChannelView, x: Tensor, batches: None, mean: Tensor | None, spread: Tensor | None,
        stats: Tensor | None,
    ) -> None:  # fmt: skip
        schedule = self.schedule(view)
        if isinstance(schedule, _StreamedMoments):
            schedule.measure(x, None, None, None, states := self.scratch(schedule.states))
            schedule.merge(states, batches, mean, spread, stats)
        elif _suits_the_row_tile(view):
            schedule(x, mean, spread, stats)
        else:
            schedule(x, mean, spread, stats, None)


class MomentsBackwardLaunch(TritonLaunch):
    def __init__(self, report: Report, tensors: MomentGradientTensors) -> None:
        super().__init__(tensors.x)
        self.report, self.examples = report, MomentGradientTensors(*without_values(tensors))

    def _schedule(self, view: ChannelView) -> BoundKernel:
        report, examples, count = self.report, self.examples, view.outer * view.inner
        arguments = report_arguments(report)
        arguments |= {"spread_factor": spread_factor(count - report.correction, report.root), "mean_factor": 1 / count}
        if _suits_the_row_tile(view):
            return _bind_on_rows(_row_moments_backward, view, examples, **arguments)
        planner, splits = planner_for(view, examples.x.dtype, card_of(examples.x)), examples.stats is not None
        return bind_sweep(_moments_backward, planner, planner.moments(), examples, splits, **arguments)[0]

    def __call__(
        self, view: ChannelView, x: Tensor, stats: Tensor | None, dspread: Tensor | None, dmean: Tensor | None,
        dx: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x, stats, dspread, dmean, dx)


class ChannelsForwardLaunch(TritonLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelOperands, results: ChannelResults) -> None:
        super().__init__(results.stats)
        self.norm, self.card = norm, card_of(operands.x)
        self.operands, self.results = ChannelOperands(*without_values(operands)), without_values(results)

    def _bind_sweep(
        self, planner: ChannelPlanner, tiling: Tiling, source: str, operands: ChannelOperands, **more: Any
    ) -> BoundKernel:
        arguments = norm_arguments(self.norm) | {"SOURCE": source} | more
        return bind_sweep(_normalize, planner, tiling, (*operands, *self.results), source != "x", **arguments)[0]

    def _schedule(self, view: ChannelView) -> tuple[_StreamedMoments | None, BoundKernel]:
        norm, operands, (_, stats) = self.norm, self.operands, self.results
        planner = planner_for(view, operands.x.dtype, self.card)
        streamed = planner.streamed()
        if norm.source is not Source.BATCH:
            source = "running" if norm.source is Source.RUNNING else "stats"
            return None, self._bind_sweep(planner, streamed, source, operands)
        if tiling := planner.owned():
            return None, self._bind_sweep(planner, tiling, "x", operands)
        x, residual, weight, bias, running_mean, running_var, batches = operands
        reported = MomentTensors(x, batches, running_mean, running_var, stats)
        sweep = self._bind_sweep(planner, streamed, "stats", ChannelOperands(x, residual, weight, bias), COUNTS=False)
        return _streamed_moments(planner, streamed, norm.report, reported), sweep

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        moments, sweep = self.schedule(view)
        if moments is None:
            sweep(x, residual, weight, bias, running_mean, running_var, batches, y, stats)
        else:
            moments.measure(x, None, None, None, states := self.scratch(moments.states))
            moments.merge(states, batches, running_mean, running_var, stats)
            sweep(x, residual, weight, bias, None, None, None, y, stats)


class ChannelsRebuildLaunch(TritonLaunch):
    def __init__(self, norm: ChannelNorm, stepwise: bool, operands: RebuildOperands, y: Tensor) -> None:
        super().__init__(no_parts(y))
        self.arguments, self.card = norm_arguments(norm) | {"STEPWISE": stepwise}, card_of(y)
        self.examples = [*without_values((*operands, y)), no_parts(y)]

    def _schedule(self, view: ChannelView) -> tuple[BoundKernel, int]:
        planner = planner_for(view, self.examples[0].dtype, self.card)
        tiling = planner.streamed()
        rebuild, parts = bind_sweep(_rebuild, planner, tiling, self.examples, True, **self.arguments)
        return rebuild, parts * tiling.columns

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, y: Tensor,
    ) -> Tensor:  # fmt: skip
        rebuild, programs = self.schedule(view)
        rebuild(x, residual, weight, bias, stats, y, checksum := self.scratch(programs))
        return checksum

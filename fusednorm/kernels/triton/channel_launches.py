"""The moments, and the channel norms' forward: which kernels each one runs, and on what."""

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
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.slopes import spread_factor
from fusednorm.kernels.triton import channel_plans, plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channels import normalize_kernel, rebuild_kernel
from fusednorm.kernels.triton.checksums import no_parts
from fusednorm.kernels.triton.launch import BoundKernel, Launcher, TritonLaunch
from fusednorm.kernels.triton.moments import moments_backward_kernel, moments_kernel
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.states import merge_kernel
from fusednorm.kernels.triton.sweeps import bind_sweep, norm_arguments, report_arguments

_moments, _moments_backward = Launcher(moments_kernel), Launcher(moments_backward_kernel)
_merge, _normalize, _rebuild = Launcher(merge_kernel), Launcher(normalize_kernel), Launcher(rebuild_kernel)


class _Schedule(NamedTuple):
    measure: BoundKernel | None = None  # it leaves partial states
    merge: BoundKernel | None = None
    sweep: BoundKernel | None = None  # it reports or normalises, and does whatever the others have not
    states: int = 0  # the count of the partial states' values


def _bind_merge(parts: int, slots: int, pool: int, report: Report, tensors: MomentTensors) -> BoundKernel:
    tile, arguments = plans.summing_tile(slots, parts, pool), report_arguments(report)
    build = _merge.build(plans.SUMMING_WARPS, tensors, **tile, **arguments)
    programs = plans.cdiv(slots // pool, tile["OUTPUTS"])
    return build.bind(programs, parts=parts, slots=slots, part_stride=STATE_PLANES * slots, **arguments)


def _bind_measure(view: ChannelView, tiling: Tiling, x: Tensor, stats: Any, eps: float) -> tuple[BoundKernel, int]:
    return bind_sweep(_moments, view, tiling, (x, None, None, None, stats), True, **report_arguments(Report(eps=eps)))


def _streamed_moments(view: ChannelView, tiling: Tiling, report: Report, tensors: MomentTensors) -> _Schedule:
    measure, parts = _bind_measure(view, tiling, tensors.x, tensors.stats, report.eps)
    merge = _bind_merge(parts, view.slots, view.pool, report, MomentTensors._make((tensors.stats, *tensors[1:])))
    return _Schedule(measure, merge, None, parts * STATE_PLANES * view.slots)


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

    def _schedule(self, view: ChannelView) -> _Schedule:
        (x, _, mean, spread, stats), card = self.examples, card_of(self.examples.x)
        tiling = channel_plans.moments_tiling(view, card)
        if stats is not None and (view.pool > 1 or not channel_plans.is_swept_whole(view, tiling, card)):
            return _streamed_moments(view, tiling, self.report, self.examples)
        examples = x, mean, spread, stats, None
        return _Schedule(sweep=bind_sweep(_moments, view, tiling, examples, False, **report_arguments(self.report))[0])

    def __call__(
        self, view: ChannelView, x: Tensor, batches: None, mean: Tensor | None, spread: Tensor | None,
        stats: Tensor | None,
    ) -> None:  # fmt: skip
        measure, merge, sweep, count = self.schedule(view)
        if sweep is not None:
            sweep(x, mean, spread, stats, None)
        else:
            measure(x, None, None, None, states := self.scratch(count))
            merge(states, batches, mean, spread, stats)


class MomentsBackwardLaunch(TritonLaunch):
    def __init__(self, report: Report, tensors: MomentGradientTensors) -> None:
        super().__init__(tensors.x)
        self.report, self.examples = report, MomentGradientTensors(*without_values(tensors))

    def _schedule(self, view: ChannelView) -> BoundKernel:
        report, examples, count = self.report, self.examples, view.outer * view.inner
        tiling, arguments = channel_plans.moments_tiling(view, card_of(examples.x)), report_arguments(report)
        arguments |= {"spread_factor": spread_factor(count - report.correction, report.root), "mean_factor": 1 / count}
        return bind_sweep(_moments_backward, view, tiling, examples, examples.stats is not None, **arguments)[0]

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
        self, view: ChannelView, tiling: Tiling, source: str, operands: ChannelOperands, **more: Any
    ) -> BoundKernel:
        y, stats = self.results
        examples = (*operands, y, stats, stats if source == "states" else None)
        arguments = norm_arguments(self.norm) | {"SOURCE": source, "part_stride": STATE_PLANES * view.slots} | more
        return bind_sweep(_normalize, view, tiling, examples, source != "x", **arguments)[0]

    def _schedule(self, view: ChannelView) -> _Schedule:
        norm, card, operands, (_, stats) = self.norm, self.card, self.operands, self.results
        streamed = channel_plans.streamed(view, card.rules)
        if norm.source is not Source.BATCH:
            source = "running" if norm.source is Source.RUNNING else "stats"
            return _Schedule(sweep=self._bind_sweep(view, streamed, source, operands))
        if tiling := channel_plans.owned(view, card):
            return _Schedule(sweep=self._bind_sweep(view, tiling, "x", operands))
        x, residual, weight, bias, running_mean, running_var, batches = operands
        if tiling := channel_plans.paired(view, card):
            measure, parts = _bind_measure(view, tiling, x, stats, norm.eps)
            sweep = self._bind_sweep(view, tiling, "states", operands, parts=parts)
            return _Schedule(measure, None, sweep, parts * STATE_PLANES * view.slots)
        reported = MomentTensors(x, batches, running_mean, running_var, stats)
        sweep = self._bind_sweep(view, streamed, "stats", ChannelOperands(x, residual, weight, bias), COUNTS=False)
        return _streamed_moments(view, streamed, norm.report, reported)._replace(sweep=sweep)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        (measure, merge, sweep, count), states = self.schedule(view), None
        if measure is not None:
            measure(x, None, None, None, states := self.scratch(count))
        if merge is None:
            sweep(x, residual, weight, bias, running_mean, running_var, batches, y, stats, states)
        else:
            merge(states, batches, running_mean, running_var, stats)
            sweep(x, residual, weight, bias, None, None, None, y, stats, None)


class ChannelsRebuildLaunch(TritonLaunch):
    def __init__(self, norm: ChannelNorm, stepwise: bool, operands: RebuildOperands, y: Tensor) -> None:
        super().__init__(no_parts(y))
        self.arguments, self.rules = norm_arguments(norm) | {"STEPWISE": stepwise}, card_of(y).rules
        self.examples = [*without_values((*operands, y)), no_parts(y)]

    def _schedule(self, view: ChannelView) -> tuple[BoundKernel, int]:
        tiling = channel_plans.streamed(view, self.rules)
        rebuild, parts = bind_sweep(_rebuild, view, tiling, self.examples, True, **self.arguments)
        return rebuild, parts * tiling.columns

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, y: Tensor,
    ) -> Tensor:  # fmt: skip
        rebuild, programs = self.schedule(view)
        rebuild(x, residual, weight, bias, stats, y, checksum := self.scratch(programs))
        return checksum

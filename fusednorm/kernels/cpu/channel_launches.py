"""The channel primitives: which kernels each one runs, and on what."""

from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    M2,
    NO_ACTIVATION,
    SCALE,
    STATE_PLANES,
    Activation,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    MomentGradientTensors,
    MomentTensors,
    Report,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import grad_input, grad_sums, normalize
from fusednorm.kernels.cpu.launch import BoundJob, Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.moments import copy_running, merge_states, tile_states
from fusednorm.kernels.cpu.partials import parameter_sums, statistic_sums
from fusednorm.kernels.cpu.plans import Geometry, cdiv, merging, tiling
from fusednorm.kernels.cpu.short_groups import ShortGroupsBackwardLaunch, ShortGroupsLaunch
from fusednorm.kernels.cpu.short_moments import ShortMomentsBackwardLaunch, ShortMomentsLaunch
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.launches import Launch, dtypes_of
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.slopes import spread_slope


class ChannelsForward(NamedTuple):
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    mean: Pointer
    spread: Pointer
    batches: Pointer
    y: Pointer
    stats: Pointer
    states: Pointer
    geometry: Geometry
    interleaved: Constant
    correction: float
    root: int
    blend: int
    momentum: float
    eps: float
    counts: int
    activation: Constant
    negative_slope: float
    mean_only: int
    has_residual: Constant


class ChannelsBackward(NamedTuple):
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    stats: Pointer
    dy: Pointer
    dx: Pointer
    dresidual: Pointer
    dweight: Pointer
    dbias: Pointer
    g: Pointer  # what dx is made from: dy, or with `gated`, dresidual
    partials: Pointer
    sums: Pointer
    geometry: Geometry
    interleaved: Constant
    activation: Constant
    negative_slope: float
    eps: float
    frozen: Constant
    gated: Constant
    has_residual: Constant
    terms: int
    parameters: int
    mean_only: int


_moments = Pipeline(ChannelsForward, tile_states, merge_states, together=2)
_merge = Pipeline(ChannelsForward, merge_states)
_standardize = Pipeline(ChannelsForward, tile_states, merge_states, normalize, together=3)
_normalize = Pipeline(ChannelsForward, normalize)
_normalize_by_running = Pipeline(ChannelsForward, copy_running, normalize)
_backward = Pipeline(ChannelsBackward, grad_sums, statistic_sums, grad_input, parameter_sums, together=3)
_grad_sums = Pipeline(ChannelsBackward, grad_sums, statistic_sums, parameter_sums)
_grad_input = Pipeline(ChannelsBackward, grad_input)


class _ForwardLaunch(Launch):
    """Of kernels that take a `ChannelsForward`. It is given the examples for that record's tensors."""

    def __init__(
        self, pipeline: Pipeline, report: Report, examples: ChannelOperands, y: Tensor | None, stats: Tensor,
        states: Tensor | None, activation: Activation = NO_ACTIVATION, mean_only: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(stats)
        code, has_residual = ACTIVATIONS.index(activation.name), examples.residual is not None
        self.pipeline, self.dtypes = pipeline, dtypes_of(*examples, y, stats, states)
        self.constants = {"activation": code, "has_residual": has_residual}
        self.options = (*report, code, activation.negative_slope, mean_only, has_residual)

    def _bind(self, geometry: Geometry, tasks: tuple[int, ...], elements: int, slabs: int = 0) -> BoundJob:
        interleaved = geometry.inner == 1
        job = self.pipeline.job(self.dtypes, interleaved=interleaved, **self.constants)
        return BoundJob(job, tasks, elements, (*geometry, interleaved, *self.options), slabs)


def _partial_states(view: ChannelView, geometry: Geometry) -> int | None:
    """Returns the count of their values; or None if each statistic has only one, which is merged in place."""
    return None if geometry.parts == view.pool == 1 else geometry.parts * STATE_PLANES * view.slots


def _reporting(tensors: MomentTensors) -> ChannelOperands:
    return ChannelOperands(tensors.x, running_mean=tensors.mean, running_var=tensors.spread, batches=tensors.batches)


class MomentsLaunch(_ForwardLaunch):
    def __init__(self, report: Report, tensors: MomentTensors, stats: Tensor) -> None:
        super().__init__(_moments, report, _reporting(tensors), None, stats, stats)

    def _schedule(self, view: ChannelView) -> tuple[BoundJob, int | None]:
        tiles, bundles, slabs, geometry = tiling(view)
        return self._bind(geometry, (tiles, bundles), view.numel, slabs), _partial_states(view, geometry)

    def __call__(
        self, view: ChannelView, x: Tensor, batches: None, mean: Tensor | None, spread: Tensor | None, stats: Tensor
    ) -> None:
        job, count = self.schedule(view)
        job(x, None, None, None, mean, spread, batches, None, stats, stats if count is None else self.scratch(count))


class MomentsBackwardLaunch(_ForwardLaunch):
    """dx is an affine function of x - mean, with a slope and a constant for each statistic."""

    def __init__(self, report: Report, tensors: MomentGradientTensors, stats: Tensor) -> None:
        affine = ChannelOperands(tensors.x, weight=stats, bias=None if tensors.dmean is None else stats)
        super().__init__(_normalize, report, affine, tensors.dx, stats, None, mean_only=True)
        self.report = report

    def _schedule(self, view: ChannelView) -> BoundJob:
        tiles, _, _, geometry = tiling(view)
        return self._bind(geometry, (tiles,), view.numel)

    def __call__(
        self, view: ChannelView, x: Tensor, stats: Tensor, dspread: Tensor | None, dmean: Tensor | None, dx: Tensor
    ) -> None:
        count, report = view.outer * view.inner, self.report
        constant = None if dmean is None else dmean.view(-1).to(stats.dtype) / count
        if dspread is not None:
            dspread = dspread.view(-1).to(stats.dtype)
            slope = spread_slope(dspread, stats[M2], stats[SCALE], count - report.correction, report.root)
            self.schedule(view)(x, None, slope, constant, None, None, None, dx, stats, None)
        elif constant is not None:  # x plays no part, and an inf in it must not become a NaN
            blocks = dx.as_strided((view.numel,), (1,)).view(view.samples, view.outer, view.channels, view.inner)
            blocks.copy_(constant.view(view.samples, 1, view.channels, 1))


class MergeLaunch(_ForwardLaunch):
    def __init__(self, report: Report, tensors: MomentTensors) -> None:
        assert tensors.stats is not None
        super().__init__(_merge, report, _reporting(tensors), None, tensors.stats, tensors.x)

    def _schedule(self, sizes: tuple[int, int]) -> BoundJob:
        ranks, slots = sizes
        _, bundles, _, geometry = merging(ChannelView(1, 1, slots, 1), ranks)
        return self._bind(geometry, (bundles,), ranks * STATE_PLANES * slots)

    def __call__(
        self, sizes: tuple[int, int], states: Tensor, batches: Tensor | None, mean: Tensor | None,
        spread: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(sizes)(states, None, None, None, mean, spread, batches, None, stats, states)


class ChannelsForwardLaunch(_ForwardLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelOperands, results: ChannelResults) -> None:
        pipeline = {Source.BATCH: _standardize, Source.RUNNING: _normalize_by_running, Source.STATS: _normalize}
        states = results.stats if norm.source is Source.BATCH else None
        super().__init__(pipeline[norm.source], norm.report, operands, *results, states, norm.activation)

    def _schedule(self, view: ChannelView) -> tuple[BoundJob, int | None]:
        tiles, bundles, slabs, geometry = tiling(view)
        if self.pipeline is _standardize:
            return self._bind(geometry, (tiles, bundles, tiles), view.numel, slabs), _partial_states(view, geometry)
        tasks = (tiles,) if self.pipeline is _normalize else (cdiv(view.channels, LANES), tiles)
        return self._bind(geometry, tasks, view.numel), None

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        job, count = self.schedule(view)
        states = stats if count is None else self.scratch(count)
        job(x, residual, weight, bias, running_mean, running_var, batches, y, stats, states)


class ChannelsBackwardLaunch(Launch):
    def __init__(
        self, pipeline: Pipeline, norm: ChannelNorm, operands: ChannelBackwardOperands, wanted: ChannelGradients
    ) -> None:
        super().__init__(stats := operands.stats)
        self.pipeline, self.gated = pipeline, holds_gated_gradient(norm, operands, wanted.dresidual)
        self.dtypes = dtypes_of(*operands, *wanted, wanted.dresidual if self.gated else operands.dy, stats, stats)
        activation = ACTIVATIONS.index(norm.activation.name)
        flags = {
            "frozen": norm.source is Source.RUNNING,
            "gated": self.gated,
            "has_residual": operands.residual is not None,
        }
        self.constants = {"activation": activation, **flags}
        self.options = activation, norm.activation.negative_slope, norm.eps, *flags.values()

    def _schedule(self, view: ChannelView) -> tuple[BoundJob, int]:
        """Returns the job, and the count of its partial sums."""
        (tiles, bundles, slabs, geometry), interleaved = tiling(view), view.inner == 1
        terms, vectors = geometry.parts * view.samples, cdiv(view.channels, LANES)
        job = self.pipeline.job(self.dtypes, interleaved=interleaved, **self.constants)
        numbers = (*geometry, interleaved, *self.options, terms, view.channels, False)
        if self.pipeline is _grad_input:
            return BoundJob(job, (tiles,), view.numel, numbers), 0
        if self.pipeline is _grad_sums:
            return BoundJob(job, (tiles, bundles, vectors), view.numel, numbers), 2 * terms * view.channels
        return BoundJob(job, (tiles, bundles, tiles, vectors), view.numel, numbers, slabs), 2 * terms * view.channels

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None,
        dbias: Tensor | None, sums: Tensor | None = None,
    ) -> None:  # fmt: skip
        """The sums over each statistic are given if ranks share them."""
        job, count = self.schedule(view)
        g, sums = dresidual if self.gated else dy, self.scratch(2 * view.statistics) if sums is None else sums
        job(x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias, g, self.scratch(count), sums)


class ChannelSumsLaunch(ChannelsBackwardLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelBackwardOperands, wanted: ChannelSums) -> None:
        super().__init__(_grad_sums, norm, operands, ChannelGradients(None, *wanted[1:]))

    def __call__(  # type: ignore[override]
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, sums: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        super().__call__(view, x, residual, weight, bias, stats, dy, None, dresidual, dweight, dbias, sums)


class ChannelDxLaunch(ChannelsBackwardLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelBackwardOperands, sums: Tensor, dx: Tensor) -> None:
        super().__init__(_grad_input, norm, operands, ChannelGradients(dx, None, None, None))

    def __call__(  # type: ignore[override]
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, sums: Tensor, dx: Tensor,
    ) -> None:  # fmt: skip
        super().__call__(view, x, residual, weight, bias, stats, dy, dx, None, None, None, sums)


def moments(report: Report, tensors: MomentTensors) -> Launch:
    if tensors.stats is None:
        return ShortMomentsLaunch(report, tensors)
    return MomentsLaunch(report, tensors, tensors.stats)


def moments_backward(report: Report, tensors: MomentGradientTensors) -> Launch:
    if tensors.stats is None:
        return ShortMomentsBackwardLaunch(report, tensors)
    return MomentsBackwardLaunch(report, tensors, tensors.stats)


def channels_forward(norm: ChannelNorm, operands: ChannelOperands, results: ChannelResults) -> Launch:
    return (ChannelsForwardLaunch if norm.keeps_stats else ShortGroupsLaunch)(norm, operands, results)


def channels_backward(norm: ChannelNorm, operands: ChannelBackwardOperands, wanted: ChannelGradients) -> Launch:
    if not norm.keeps_stats:
        return ShortGroupsBackwardLaunch(norm, operands, wanted)
    if not needs_gradient_sums(norm, wanted):
        return ChannelsBackwardLaunch(_grad_input, norm, operands, wanted)
    return ChannelsBackwardLaunch(_grad_sums if wanted.dx is None else _backward, norm, operands, wanted)

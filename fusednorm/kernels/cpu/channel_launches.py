"""The channel primitives: which kernels each one runs, and on what."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    M2,
    SCALE,
    STATE_PLANES,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    Launch,
    MomentGradientTensors,
    MomentTensors,
    Report,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.cpu import short_groups, short_moments
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import grad_input, grad_sums, normalize
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.moments import copy_running, merge_states, tile_states
from fusednorm.kernels.cpu.partials import parameter_sums, statistic_sums
from fusednorm.kernels.cpu.plans import Geometry, cdiv, merging, tiling
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import ChannelView, scratch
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
    activation: Constant = 0
    negative_slope: float = 0.0
    mean_only: int = False
    has_residual: Constant = False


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
    mean_only: int = False


_moments = Pipeline(ChannelsForward, tile_states, merge_states, together=2)
_merge = Pipeline(ChannelsForward, merge_states)
_standardize = Pipeline(ChannelsForward, tile_states, merge_states, normalize, together=3)
_normalize = Pipeline(ChannelsForward, normalize)
_normalize_by_running = Pipeline(ChannelsForward, copy_running, normalize)
_backward = Pipeline(ChannelsBackward, grad_sums, statistic_sums, grad_input, parameter_sums, together=3)
_grad_sums = Pipeline(ChannelsBackward, grad_sums, statistic_sums, parameter_sums)
_grad_input = Pipeline(ChannelsBackward, grad_input)


def _for_moments(tensors: MomentTensors, states: Tensor, geometry: Geometry, report: Report) -> ChannelsForward:
    x, batches, mean, spread, stats = tensors
    pointers = (x, None, None, None, mean, spread, batches, None, stats, states)
    return ChannelsForward(*pointers, geometry, geometry.inner == 1, *report)


def _states_beside(stats: Tensor, view: ChannelView, geometry: Geometry) -> Callable[[Tensor], Tensor]:
    """Makes room for the partial states. A statistic that has only one is merged in place."""
    if geometry.parts == view.pool == 1:
        return lambda stats: stats
    new = scratch(stats, geometry.parts * STATE_PLANES * view.slots)
    return lambda _: new()


def moments(view: ChannelView, report: Report, tensors: MomentTensors) -> Launch:
    if (stats := tensors.stats) is None:
        return short_moments.forward(view, report, tensors)
    tiles, bundles, slabs, geometry = tiling(view)
    arguments = _for_moments(tensors, stats, geometry, report)
    job = _moments.bind(arguments, (tiles, bundles), view.numel, slabs)
    states_for = _states_beside(stats, view, geometry)
    return lambda x, batches, mean, spread, stats: job(
        x, None, None, None, mean, spread, batches, None, stats, states_for(stats)
    )


def moments_backward(view: ChannelView, report: Report, tensors: MomentGradientTensors) -> Launch:
    """dx is an affine function of x - mean, with a slope and a constant for each statistic."""
    if tensors.stats is None:
        return short_moments.backward(view, report, tensors)
    tiles, _, _, geometry = tiling(view)
    (x, stats, _, dmean, dx), count = tensors, view.outer * view.inner
    examples = (x, None, stats, None if dmean is None else stats, None, None, None, dx, stats, None)
    arguments = ChannelsForward._make((*examples, geometry, view.inner == 1, *report, 0, 0.0, True, False))
    job = _normalize.bind(arguments, (tiles,), view.numel)

    def launch(x: Tensor, stats: Tensor, dspread: Tensor | None, dmean: Tensor | None, dx: Tensor) -> None:
        constant = None if dmean is None else dmean.view(-1).to(stats.dtype) / count
        if dspread is not None:
            dspread = dspread.view(-1).to(stats.dtype)
            slope = spread_slope(dspread, stats[M2], stats[SCALE], count - report.correction, report.root)
            job(x, None, slope, constant, None, None, None, dx, stats, None)
        elif constant is not None:  # x plays no part, and an inf in it must not become a NaN
            blocks = dx.as_strided((view.numel,), (1,)).view(view.samples, view.outer, view.channels, view.inner)
            blocks.copy_(constant.view(view.samples, 1, view.channels, 1))

    return launch


def merge(report: Report, tensors: MomentTensors) -> Launch:
    parts, _, slots = (states := tensors.x).shape
    _, bundles, _, geometry = merging(ChannelView(1, 1, slots, 1), parts)
    arguments = _for_moments(tensors, states, geometry, report)
    job = _merge.bind(arguments, (bundles,), states.numel())
    return lambda states, batches, mean, spread, stats: job(
        states, None, None, None, mean, spread, batches, None, stats, states
    )


def channels_forward(norm: ChannelNorm, given: ChannelOperands, results: ChannelResults) -> Launch:
    if not norm.keeps_stats:
        return short_groups.forward(norm, given, results)
    view, source = norm.view, norm.source
    tiles, bundles, slabs, geometry = tiling(view)
    activation = ACTIVATIONS.index(norm.activation.name)
    states = results.stats if source is Source.BATCH else None
    numbers = (geometry, view.inner == 1, *norm.report, activation, norm.activation.negative_slope, False)
    arguments = ChannelsForward._make((*given, *results, states, *numbers, given.residual is not None))
    if source is Source.BATCH:
        job = _standardize.bind(arguments, (tiles, bundles, tiles), view.numel, slabs)
        states_for = _states_beside(results.stats, view, geometry)
        return lambda *tensors: job(*tensors, states_for(tensors[-1]))
    if source is Source.RUNNING:
        job = _normalize_by_running.bind(arguments, (cdiv(view.channels, LANES), tiles), view.numel)
    else:
        job = _normalize.bind(arguments, (tiles,), view.numel)
    return lambda *tensors: job(*tensors, None)


def _bind_backward(
    pipeline: Pipeline, norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launch:
    """The launch takes the operands, the gradients, and then the sums over each statistic if they are shared."""
    view, stats, gated = norm.view, given.stats, holds_gated_gradient(norm, given, wanted.dresidual)
    tiles, bundles, slabs, geometry = tiling(view)
    terms, vectors = geometry.parts * view.samples, cdiv(view.channels, LANES)
    arguments = ChannelsBackward(
        *given,
        *wanted,
        g=wanted.dresidual if gated else given.dy,
        partials=stats,
        sums=stats,
        geometry=geometry,
        interleaved=view.inner == 1,
        activation=ACTIVATIONS.index(norm.activation.name),
        negative_slope=norm.activation.negative_slope,
        eps=norm.eps,
        frozen=norm.source is Source.RUNNING,
        gated=gated,
        has_residual=given.residual is not None,
        terms=terms,
        parameters=view.channels,
    )
    tasks = {_backward: (tiles, bundles, tiles, vectors), _grad_sums: (tiles, bundles, vectors), _grad_input: (tiles,)}
    job = pipeline.bind(arguments, tasks[pipeline], view.numel, slabs if pipeline is _backward else 0)
    new_partials = scratch(stats, 0 if pipeline is _grad_input else 2 * terms * view.channels)
    new_sums = scratch(stats, 2 * view.statistics)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
        sums: Tensor | None = None,
    ) -> None:  # fmt: skip
        g, sums = dresidual if gated else dy, new_sums() if sums is None else sums
        job(x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias, g, new_partials(), sums)

    return launch


def channels_backward(norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelGradients) -> Launch:
    if not norm.keeps_stats:
        return short_groups.backward(norm, given, wanted)
    if not needs_gradient_sums(norm, wanted):
        return _bind_backward(_grad_input, norm, given, wanted)
    return _bind_backward(_grad_sums if wanted.dx is None else _backward, norm, given, wanted)


def channel_sums(norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelSums) -> Launch:
    job = _bind_backward(_grad_sums, norm, given, ChannelGradients(None, *wanted[1:]))
    return lambda x, residual, weight, bias, stats, dy, sums, dresidual, dweight, dbias: job(
        x, residual, weight, bias, stats, dy, None, dresidual, dweight, dbias, sums
    )


def channel_dx(norm: ChannelNorm, given: ChannelBackwardOperands, sums: Tensor, dx: Tensor) -> Launch:
    job = _bind_backward(_grad_input, norm, given, ChannelGradients(dx, None, None, None))
    return lambda x, residual, weight, bias, stats, dy, sums, dx: job(
        x, residual, weight, bias, stats, dy, dx, None, None, None, sums
    )

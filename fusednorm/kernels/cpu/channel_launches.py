"""The channel primitives: which kernels each one runs, and on what."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    STATE_PLANES,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    Launch,
    MomentTensors,
    Report,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.cpu.channels import grad_input, grad_sums, normalize
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.moments import copy_running, merge_states, tile_states
from fusednorm.kernels.cpu.partials import parameter_sums, statistic_sums
from fusednorm.kernels.cpu.plans import Geometry, cdiv, merging, tiling
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import ChannelView, scratch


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
    correction: float
    root: int
    blend: int
    momentum: float
    eps: float
    activation: int = 0
    negative_slope: float = 0.0
    mean_only: int = False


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
    activation: int
    negative_slope: float
    eps: float
    frozen: int
    gated: int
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


def _states_beside(stats: Tensor, view: ChannelView, geometry: Geometry) -> Callable[[Tensor], Tensor]:
    """Makes room for the partial states. A statistic that has only one is merged in place."""
    if geometry.parts == view.pool == 1:
        return lambda stats: stats
    new = scratch(stats, geometry.parts * STATE_PLANES * view.slots)
    return lambda _: new()


def moments(view: ChannelView, report: Report, tensors: MomentTensors) -> Launch:
    tiles, bundles, slabs, geometry = tiling(view)
    x, batches, mean, spread, stats = tensors
    arguments = ChannelsForward(x, None, None, None, mean, spread, batches, None, stats, stats, geometry, *report)
    job = _moments.bind(arguments, (tiles, bundles), view.numel, slabs)
    states_for = _states_beside(stats, view, geometry)
    return lambda x, batches, mean, spread, stats: job(
        x, None, None, None, mean, spread, batches, None, stats, states_for(stats)
    )


def merge(report: Report, tensors: MomentTensors) -> Launch:
    states, batches, mean, spread, stats = tensors
    parts, _, slots = states.shape
    _, bundles, _, geometry = merging(ChannelView(1, 1, slots, 1), parts)
    arguments = ChannelsForward(states, None, None, None, mean, spread, batches, None, stats, states, geometry, *report)
    job = _merge.bind(arguments, (bundles,), states.numel())
    return lambda states, batches, mean, spread, stats: job(
        states, None, None, None, mean, spread, batches, None, stats, states
    )


def channels_forward(norm: ChannelNorm, given: ChannelOperands, results: ChannelResults) -> Launch:
    view, source = norm.view, norm.source
    tiles, bundles, slabs, geometry = tiling(view)
    activation, mean_only = ACTIVATIONS.index(norm.activation.name), source is Source.MEAN_ONLY
    states = results.stats if source is Source.BATCH else None
    numbers = (geometry, *norm.report, activation, norm.activation.negative_slope, mean_only)
    arguments = ChannelsForward._make((*given, *results, states, *numbers))
    if source is Source.BATCH:
        job = _standardize.bind(arguments, (tiles, bundles, tiles), view.numel, slabs)
        states_for = _states_beside(results.stats, view, geometry)
        return lambda *tensors: job(*tensors, states_for(tensors[-1]))
    if source is Source.RUNNING:
        job = _normalize_by_running.bind(arguments, (cdiv(view.channels, LANES), tiles), view.numel)
    else:
        job = _normalize.bind(arguments, (tiles,), view.numel)
    return lambda *tensors: job(*tensors, None)


def _in_two_calls(first: Launch, sum_over_ranks: Callable[[Tensor], None], second: Launch) -> Launch:
    def job(*tensors: Tensor) -> None:
        *_, sums = tensors
        first(*tensors)
        sum_over_ranks(sums)
        second(*tensors)

    return job


def channels_backward(
    norm: ChannelNorm,
    given: ChannelBackwardOperands,
    wanted: ChannelGradients,
    sum_over_ranks: Callable[[Tensor], None] | None,
) -> Launch:
    view, stats, gated = norm.view, given.stats, holds_gated_gradient(norm, given, wanted.dresidual)
    tiles, bundles, slabs, geometry = tiling(view)
    terms, width, size = geometry.parts * view.samples, view.channels, view.numel
    arguments = ChannelsBackward(
        *given,
        *wanted,
        g=wanted.dresidual if gated else given.dy,
        partials=stats,
        sums=stats,
        geometry=geometry,
        activation=ACTIVATIONS.index(norm.activation.name),
        negative_slope=norm.activation.negative_slope,
        eps=norm.eps,
        frozen=norm.source is Source.RUNNING,
        gated=gated,
        terms=terms,
        parameters=width,
    )
    if not needs_gradient_sums(norm, wanted):
        job = _grad_input.bind(arguments, (tiles,), size)
    elif wanted.dx is not None and sum_over_ranks is None:
        job = _backward.bind(arguments, (tiles, bundles, tiles, cdiv(width, LANES)), size, slabs)
    else:
        job = _grad_sums.bind(arguments, (tiles, bundles, cdiv(width, LANES)), size)
        if wanted.dx is not None and sum_over_ranks is not None:
            job = _in_two_calls(job, sum_over_ranks, _grad_input.bind(arguments, (tiles,), size))
    new_partials, new_sums = scratch(stats, 2 * terms * width), scratch(stats, 2 * view.statistics)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        g = dresidual if gated else dy
        job(x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias, g, new_partials(), new_sums())

    return launch

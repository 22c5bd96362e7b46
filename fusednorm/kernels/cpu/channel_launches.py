"""The channel primitives: which kernels each one runs, and on what."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels import ACTIVATIONS, NO_REPORT, ChannelNorm, Report, holds_gated_gradient
from fusednorm.kernels.cpu.channels import ONLY_CENTRE, grad_input, grad_sums, normalize
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.moments import copy_running, merge_states, tile_states
from fusednorm.kernels.cpu.pages import prefer_huge_pages
from fusednorm.kernels.cpu.partials import parameter_sums, statistic_sums
from fusednorm.kernels.cpu.plans import Geometry, cdiv, merging, tiling
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import ChannelView, accumulator


class ChannelsForward(NamedTuple):
    x: Pointer
    stats: Pointer
    states: Pointer
    mean: Pointer
    spread: Pointer
    weight: Pointer
    bias: Pointer
    residual: Pointer
    y: Pointer
    geometry: Geometry
    activation: int
    eps: float
    root: int
    blend: int
    correction: float
    momentum: float


class ChannelsBackward(NamedTuple):
    x: Pointer
    stats: Pointer
    weight: Pointer
    bias: Pointer
    residual: Pointer
    dy: Pointer
    g: Pointer  # what dx is made from: dy, or with `gated`, dresidual
    partials: Pointer
    sums: Pointer
    dx: Pointer
    dweight: Pointer
    dbias: Pointer
    dresidual: Pointer
    geometry: Geometry
    activation: int
    eps: float
    frozen: int
    gated: int
    terms: int
    width: int


_moments = Pipeline(ChannelsForward, tile_states, merge_states, together=2)
_merge = Pipeline(ChannelsForward, merge_states)
_standardize = Pipeline(ChannelsForward, tile_states, merge_states, normalize, together=3)
_normalize = Pipeline(ChannelsForward, normalize)
_normalize_by_running = Pipeline(ChannelsForward, copy_running, normalize)
_backward = Pipeline(ChannelsBackward, grad_sums, statistic_sums, grad_input, parameter_sums, together=3)
_grad_sums = Pipeline(ChannelsBackward, grad_sums, statistic_sums, parameter_sums)
_grad_input = Pipeline(ChannelsBackward, grad_input)


def _reporting(report: Report) -> tuple[float, ...]:
    _, _, correction, root, momentum, batches = report
    if batches is not None:
        momentum = 1 / float(batches)
    return root, momentum is not None, correction, momentum or 0.0


def moments(x: Tensor, view: ChannelView, report: Report) -> Tensor:
    tiles, bundles, slabs, geometry = tiling(view)
    slots = view.slots
    stats = x.new_empty(4, slots // view.pool, dtype=accumulator(x.dtype))
    tensors = (x, stats, stats.new_empty(geometry.parts, 4, slots), report.mean, report.spread, None, None, None, None)
    _moments((tiles, bundles), slabs, x.numel(), tensors, (*geometry, 0, 0.0, *_reporting(report)))
    return stats


def merge(states: Tensor, report: Report) -> Tensor:
    parts, _, slots = states.shape
    _, bundles, _, geometry = merging(ChannelView(1, 1, slots, 1), parts)
    stats = states.new_empty(4, slots)
    tensors = (states, stats, states, report.mean, report.spread, None, None, None, None)
    _merge((bundles,), 0, states.numel(), tensors, (*geometry, 0, 0.0, *_reporting(report)))
    return stats


def channels_forward(
    norm: ChannelNorm, y: Tensor, report: Report | None = None, running: tuple[Tensor, Tensor] | None = None
) -> None:
    x, view, stats, eps, weight, bias, residual, activation = norm
    tiles, bundles, slabs, geometry = tiling(view)
    tasks: tuple[int, ...]
    moment_tensors: tuple[Any, ...]
    if report is not None:
        launch, tasks = _standardize, (tiles, bundles, tiles)
        moment_tensors = (stats.new_empty(geometry.parts, 4, view.slots), report.mean, report.spread)
    elif running is not None:
        launch, tasks, moment_tensors = _normalize_by_running, (cdiv(view.channels, LANES), tiles), (None, *running)
    else:
        launch, tasks, moment_tensors = _normalize, (tiles,), (None, None, None)
    prefer_huge_pages(y)
    settings = (ACTIVATIONS.index(activation), ONLY_CENTRE if eps is None else eps, *_reporting(report or NO_REPORT))
    launch(tasks, slabs, x.numel(), (x, stats, *moment_tensors, weight, bias, residual, y), (*geometry, *settings))


def channels_backward(
    norm: ChannelNorm,
    dy: Tensor,
    gradients: tuple[Tensor | None, ...],
    frozen: bool,
    sum_over_ranks: Callable[[Tensor], None] | None,
) -> None:
    x, view, stats, eps, weight, bias, residual, activation = norm
    dx, dweight, dbias, dresidual = gradients
    tiles, bundles, slabs, geometry = tiling(view)
    terms, width, size = geometry.parts * view.samples, view.channels, x.numel()
    partials, sums = stats.new_empty(2, terms, width), stats.new_empty(2, stats.shape[1])
    gated = holds_gated_gradient(dresidual, dy, norm)
    tensors = (x, stats, weight, bias, residual, dy, dresidual if gated else dy, partials, sums, *gradients)
    numbers = (*geometry, ACTIVATIONS.index(activation), eps or 0.0, frozen, gated, terms, width)
    prefer_huge_pages(dx, dresidual)
    if frozen and dweight is None and dbias is None and dresidual is None:
        _grad_input((tiles,), 0, size, tensors, numbers)
    elif dx is not None and sum_over_ranks is None:
        _backward((tiles, bundles, tiles, cdiv(width, LANES)), slabs, size, tensors, numbers)
    else:
        _grad_sums((tiles, bundles, cdiv(width, LANES)), 0, size, tensors, numbers)
        if dx is not None and sum_over_ranks is not None:
            sum_over_ranks(sums)
            _grad_input((tiles,), 0, size, tensors, numbers)

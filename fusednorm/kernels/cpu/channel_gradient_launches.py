"""The channel norms' backward: which kernels it runs, and on what."""

from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelSums,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import grad_input, grad_sums
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.partials import parameter_sums, statistic_sums
from fusednorm.kernels.cpu.plans import Geometry, cdiv, tiling
from fusednorm.kernels.cpu.short_groups import short_groups_backward
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.description import Buffer, Launch, Launches, scratch
from fusednorm.kernels.layout import ChannelView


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


_backward = Pipeline(ChannelsBackward, grad_sums, statistic_sums, grad_input, parameter_sums, together=3)
_grad_sums = Pipeline(ChannelsBackward, grad_sums, statistic_sums, parameter_sums)
_grad_input = Pipeline(ChannelsBackward, grad_input)


def _launch(
    pipeline: Pipeline,
    norm: ChannelNorm,
    view: ChannelView,
    given: ChannelBackwardOperands,
    wanted: ChannelGradients,
    sums: Tensor | Buffer,
) -> Launch:
    tiles, bundles, slabs, geometry = tiling(view)
    tasks = {grad_sums: tiles, statistic_sums: bundles, grad_input: tiles, parameter_sums: cdiv(view.channels, LANES)}
    terms, interleaved, activation = geometry.parts * view.samples, view.inner == 1, ACTIVATIONS.index(norm.activation)
    flags = {
        "frozen": not norm.from_input,
        "gated": holds_gated_gradient(norm, given, wanted.dresidual),
        "has_residual": given.residual is not None,
    }
    partials, mean_only = scratch(given.stats, 0 if pipeline is _grad_input else 2 * terms * view.channels), False
    options = activation, norm.negative_slope, norm.eps, *flags.values()
    return pipeline.launch(
        (*given[:-1], *wanted, wanted.dresidual if flags["gated"] else given.dy, partials, sums),
        tasks=[tasks[kernel] for kernel in pipeline.kernels],
        elements=view.numel,
        numbers=(*geometry, interleaved, *options, terms, view.channels, mean_only),
        slabs=slabs if pipeline.together > 1 else 0,
        interleaved=interleaved,
        activation=activation,
        **flags,
    )


def channels_backward(
    norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launches:
    if not norm.keeps_stats:
        return [short_groups_backward(norm, view, given, wanted)]
    pipeline = _grad_input if not needs_gradient_sums(norm, wanted) else _grad_sums if wanted.dx is None else _backward
    return [_launch(pipeline, norm, view, given, wanted, scratch(given.stats, 2 * view.statistics))]


def channel_sums(norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelSums) -> Launches:
    gradients = ChannelGradients(dx=None, dresidual=wanted.dresidual, dweight=wanted.dweight, dbias=wanted.dbias)
    return [_launch(_grad_sums, norm, view, given, gradients, wanted.sums)]


def channel_dx(
    norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, sums: Tensor, dx: Buffer
) -> Launches:
    return [_launch(_grad_input, norm, view, given, ChannelGradients(dx), sums)]

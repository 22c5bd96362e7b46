"""The channel norms' backward: which kernels it runs, and on what."""

from torch import Tensor

from fusednorm.kernels.contracts import (
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelSums,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.description import Buffer, Launch, Launches, scratch
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_gradients import grad_input_kernel, grad_sums_kernel
from fusednorm.kernels.triton.channel_plans import ChannelPlanner, planner_for
from fusednorm.kernels.triton.launch import Launcher, building
from fusednorm.kernels.triton.partials import finishing
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.sweeps import norm_arguments, sweep

_grad_sums, _grad_input = Launcher(grad_sums_kernel), Launcher(grad_input_kernel)


def _planner(view: ChannelView, given: ChannelBackwardOperands) -> ChannelPlanner:
    return planner_for(view, given.x.dtype, card_of(given.x))


def _differentiating(
    norm: ChannelNorm,
    planner: ChannelPlanner,
    given: ChannelBackwardOperands,
    wanted: ChannelGradients,
    sums: Tensor | Buffer | None,
    owned: Tiling | None = None,
) -> Launch:
    """A streamed sweep reads the `sums`. An `owned` one makes its own, and writes them there if it is given any."""
    is_gated = holds_gated_gradient(norm, given, wanted.dresidual)
    if is_gated and owned is None:  # it is not read, so it should not make another build
        given = given._replace(second_dy=None)
    return sweep(
        _grad_input,
        planner,
        owned or planner.streamed(),
        (*given, *wanted, sums),
        splits=owned is None,
        SOURCE="sums" if owned is None else "x",
        GATED=is_gated,
        **norm_arguments(norm),
    ).launch


def _summing(
    norm: ChannelNorm, planner: ChannelPlanner, given: ChannelBackwardOperands, wanted: ChannelSums
) -> Launches:
    partials = scratch(given.stats)
    tensors = (*given, wanted.dresidual, partials)
    add_up, parts = sweep(_grad_sums, planner, planner.streamed(), tensors, splits=True, **norm_arguments(norm))
    finish = finishing(
        planner.view, parts, partials, dweight=wanted.dweight, dbias=wanted.dbias, weight=given.weight, sums=wanted.sums
    )
    return [add_up, finish]


def _owned(
    norm: ChannelNorm, planner: ChannelPlanner, tiling: Tiling, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launches:
    view = planner.view
    if view.samples == 1 or (wanted.dweight is None and wanted.dbias is None):
        return [_differentiating(norm, planner, given, wanted, sums=None, owned=tiling)]
    by_sample, rest = scratch(given.stats), wanted._replace(dweight=None, dbias=None)
    channels = ChannelView(1, 1, view.channels, 1)
    return [
        _differentiating(norm, planner, given, rest, sums=by_sample, owned=tiling),
        finishing(channels, view.samples, by_sample, dweight=wanted.dweight, dbias=wanted.dbias),
    ]


@building
def channels_backward(
    norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launches:
    planner = _planner(view, given)
    if norm.from_input and wanted.dx is not None and (tiling := planner.owned()):
        return _owned(norm, planner, tiling, given, wanted)
    launches, sums = [], scratch(given.stats, 2 * view.statistics)
    if needs_gradient_sums(norm, wanted):
        launches += _summing(norm, planner, given, ChannelSums(sums, wanted.dresidual, wanted.dweight, wanted.dbias))
    if wanted.dx is not None:
        rest = wanted._replace(dweight=None, dbias=None)
        launches += [_differentiating(norm, planner, given, rest, sums=sums if norm.from_input else None)]
    return launches


@building
def channel_sums(norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelSums) -> Launches:
    return _summing(norm, _planner(view, given), given, wanted)


@building
def channel_dx(
    norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, sums: Tensor, dx: Buffer
) -> Launches:
    return [_differentiating(norm, _planner(view, given), given, ChannelGradients(dx), sums)]

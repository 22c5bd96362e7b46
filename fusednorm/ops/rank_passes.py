"""The channel passes cut in two, so that ranks can exchange their statistics and their sums in between."""

from typing import NamedTuple

from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import (
    ChannelBackwardOperands,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    Reported,
)
from fusednorm.kernels.description import Buffer, Copies, Launches, dense
from fusednorm.ops import channels, checks
from fusednorm.ops.channels import ANY_LAYOUT, Wanted
from fusednorm.ops.passes import Pass


class Measured(NamedTuple):
    x: Tensor


class Gathered(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    states: Tensor  # [ranks, planes, channels]


class Summed(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    dy: Tensor
    second_dy: Tensor | None
    sums: Tensor  # over all ranks


class Updated(NamedTuple):
    x: Tensor  # the merged statistics
    running_mean: Tensor
    running_var: Tensor
    batches: Tensor | None


def _allocate_state(operands: Measured, norm: ChannelNorm) -> tuple[Buffer]:
    return (channels.allocate_forward(ChannelOperands(operands.x), norm).stats,)


def _describe_state(operands: Measured, results: tuple[Buffer], norm: ChannelNorm) -> Launches:
    x, (state,) = operands.x, results
    layout = channels.like_input(x, channels.strides_for(x, norm), x.dtype)
    copies, view, given = channels.arranged_forward(ChannelOperands(x), layout, norm)
    report = norm.report._replace(counts=False)
    return copies + kernels.load(norm.backend).moments(report, view, given.x, Reported(stats=state))


def _allocate_forward(operands: Gathered, norm: ChannelNorm) -> ChannelResults:
    results, states = channels.allocate_forward(ChannelOperands(*operands[:-1]), norm), operands.states
    checks.operands(norm.op, operands.x, (states.shape[0], *results.stats.shape), states=states)
    return results


def _describe_forward(operands: Gathered, results: ChannelResults, norm: ChannelNorm) -> Launches:
    copies, view, given = channels.arranged_forward(ChannelOperands(*operands[:-1]), results.y, norm)
    (ranks, _, slots), states = operands.states.shape, copies.contiguous(operands.states)
    reported = Reported(batches=given.batches, mean=given.running_mean, spread=given.running_var, stats=results.stats)
    backend = kernels.load(norm.backend)
    merging = backend.merge(norm.report, ranks, slots, states, reported)
    return copies + merging + backend.channels_normalize(norm, view, ChannelOperands(*given[:4]), results)


def _allocate_sums(operands: ChannelBackwardOperands, norm: ChannelNorm, wanted: Wanted) -> ChannelSums:
    _, dresidual, dweight, dbias = channels.allocate_backward(operands, norm, wanted)
    sums = dense((2, operands.x.shape[1]), operands.stats.dtype, operands.x.device)
    return ChannelSums(sums, dresidual, dweight, dbias)


def _describe_sums(operands: ChannelBackwardOperands, results: ChannelSums, norm: ChannelNorm, _: Wanted) -> Launches:
    copies, view, given = channels.arranged_backward(operands, norm)
    return copies + kernels.load(norm.backend).channel_sums(norm, view, given, results)


def _allocate_dx(operands: Summed, norm: ChannelNorm, wanted: Wanted) -> tuple[Buffer | None]:
    checks.operands(norm.op, operands.x, (2, operands.x.shape[1]), sums=operands.sums)
    return (channels.allocate_backward(ChannelBackwardOperands(*operands[:-1]), norm, wanted).dx,)


def _describe_dx(operands: Summed, results: tuple[Buffer], norm: ChannelNorm, _: Wanted) -> Launches:
    copies, view, given = channels.arranged_backward(ChannelBackwardOperands(*operands[:-1]), norm)
    sums, (dx,) = copies.contiguous(operands.sums), results
    return copies + kernels.load(norm.backend).channel_dx(norm, view, given, sums, dx)


def _allocate_update(operands: Updated, norm: ChannelNorm) -> tuple[None]:
    stats, mean, var, _ = operands
    checks.operands(norm.op, stats, stats.shape[1:], running_mean=mean, running_var=var)
    return (None,)


def _describe_update(operands: Updated, _: tuple[None], norm: ChannelNorm) -> Launches:
    """The merge of one state is that state, which it blends into the running statistics."""
    copies, (stats, mean, var, batches) = Copies(), operands
    states, unused = copies.contiguous(stats), dense(stats.shape, stats.dtype, stats.device)
    reported = Reported(batches=batches, mean=mean, spread=var, stats=unused)
    return copies + kernels.load(norm.backend).merge(norm.report, 1, stats.shape[1], states, reported)


STATE = Pass(
    "rank_state",
    operands=Measured,
    options=[ChannelNorm],
    results=1,
    allocate=_allocate_state,
    describe=_describe_state,
    tags=ANY_LAYOUT,
)
FORWARD = Pass(
    "rank_norm",
    operands=Gathered,
    options=[ChannelNorm],
    results=2,
    allocate=_allocate_forward,
    describe=_describe_forward,
    tags=ANY_LAYOUT,
)
SUMS = Pass(
    "rank_sums_backward",
    operands=ChannelBackwardOperands,
    options=[ChannelNorm, Wanted],
    results=4,
    allocate=_allocate_sums,
    describe=_describe_sums,
    tags=ANY_LAYOUT,
)
DX = Pass(
    "rank_dx_backward",
    operands=Summed,
    options=[ChannelNorm, Wanted],
    results=1,
    allocate=_allocate_dx,
    describe=_describe_dx,
    tags=ANY_LAYOUT,
)
UPDATE = Pass(
    "update_running",
    operands=Updated,
    options=[ChannelNorm],
    results=0,
    allocate=_allocate_update,
    describe=_describe_update,
    updates=("running_mean", "running_var", "batches"),
)

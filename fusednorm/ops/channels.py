"""The passes of BatchNorm and GroupNorm, with an optional residual and activation."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import (
    COUNT,
    HI,
    LO,
    M2,
    SCALE,
    STATE_PLANES,
    Activation,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    RebuildOperands,
)
from fusednorm.kernels.description import Buffer, Copies, Launches, checksum_of, dense
from fusednorm.kernels.layout import ChannelView, Strides, accumulator, has_strides, norm_view, strides_in_order
from fusednorm.ops import checks, reference
from fusednorm.ops.passes import Pass
from fusednorm.ops.replay import Replay

# Without this tag Inductor restores eager's strides, which puts a transpose on each side of the op.
ANY_LAYOUT = [torch.Tag.flexible_layout]


class Wanted(NamedTuple):
    """The dtype of each gradient that is wanted."""

    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None


def strides_for(x: Tensor, norm: ChannelNorm) -> Strides:
    """Of all the tensors of x's shape. If a compiler hands over x in another order than planned, that may be kept."""
    strides = strides_in_order(x.shape, norm.order)
    if norm.order and (norm.copies_input or has_strides(x, strides)):
        return strides
    if norm.groups and not (x.dim() > 2 and x.movedim(1, -1).is_contiguous()):
        return strides_in_order(x.shape, range(x.dim()))
    return torch.empty_like(x, device="meta").stride()


def like_input(x: Tensor, strides: Strides, dtype: torch.dtype) -> Buffer:
    return Buffer(tuple(x.shape), strides, dtype, x.device)


def stats_shape(shape: tuple[int, ...], norm: ChannelNorm) -> tuple[int, int]:
    if not norm.keeps_stats:
        return STATE_PLANES, 0
    return STATE_PLANES, shape[0] * norm.groups if norm.groups else shape[1]


def _check_channels(op: str, x: Tensor, norm: ChannelNorm, **by_channel: Tensor | None) -> None:
    if norm.groups > 0 and x.shape[1] % norm.groups:
        checks.groups(x, norm.groups)
    checks.operands(op, x, (x.shape[1],), **by_channel)


def check_forward(operands: ChannelOperands, norm: ChannelNorm) -> None:
    x, residual, weight, bias, running_mean, running_var, _ = operands
    _check_channels(norm.op, x, norm, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    checks.operands(norm.op, x, x.shape, residual=residual)


def allocate_forward(operands: ChannelOperands, norm: ChannelNorm) -> ChannelResults:
    check_forward(operands, norm)
    x = operands.x
    return ChannelResults(
        y=like_input(x, strides_for(x, norm), norm.out_dtype or x.dtype),
        stats=dense(stats_shape(x.shape, norm), accumulator(x.dtype), x.device),
    )


def arranged_forward(
    operands: ChannelOperands, y: Buffer, norm: ChannelNorm
) -> tuple[Copies, ChannelView, ChannelOperands]:
    """Returns the operands as the kernels read them, after the copies. Buffers that are updated need none."""
    copies = Copies()
    given = ChannelOperands(
        x=copies.laid_out(operands.x, y.strides),
        residual=copies.laid_out(operands.residual, y.strides),
        weight=copies.contiguous(operands.weight),
        bias=copies.contiguous(operands.bias),
        running_mean=copies.contiguous(operands.running_mean),
        running_var=copies.contiguous(operands.running_var),
        batches=operands.batches,
    )
    return copies, norm_view(y.shape, y.strides, norm.groups), given


def _describe_forward(operands: ChannelOperands, results: ChannelResults, norm: ChannelNorm) -> Launches:
    copies, view, given = arranged_forward(operands, results.y, norm)
    return copies + kernels.load(norm.backend).channels_forward(norm, view, given, results)


def check_backward(operands: ChannelBackwardOperands, norm: ChannelNorm) -> None:
    op, x = f"{norm.op}_backward", operands.x
    checks.saved(op, x, operands.dy.shape, operands.stats, stats_shape(operands.dy.shape, norm))
    _check_channels(op, x, norm, weight=operands.weight, bias=operands.bias)
    checks.operands(op, x, x.shape, residual=operands.residual, dy=operands.dy, second_dy=operands.second_dy)


def allocate_backward(operands: ChannelBackwardOperands, norm: ChannelNorm, wanted: Wanted) -> ChannelGradients:
    check_backward(operands, norm)
    x, strides = operands.x, strides_for(operands.x, norm)
    dx, dresidual = (None if dtype is None else like_input(x, strides, dtype) for dtype in wanted[:2])
    dweight, dbias = (None if dtype is None else dense(x.shape[1:2], dtype, x.device) for dtype in wanted[2:])
    return ChannelGradients(dx, dresidual, dweight, dbias)


def arranged_backward(
    operands: ChannelBackwardOperands, norm: ChannelNorm
) -> tuple[Copies, ChannelView, ChannelBackwardOperands]:
    """Returns the operands as the kernels read them, after the copies."""
    copies, strides = Copies(), strides_for(operands.x, norm)
    given = ChannelBackwardOperands(
        x=copies.laid_out(operands.x, strides),
        residual=copies.laid_out(operands.residual, strides),
        weight=copies.contiguous(operands.weight),
        bias=copies.contiguous(operands.bias),
        stats=copies.contiguous(operands.stats),
        dy=copies.laid_out(operands.dy, strides),
        second_dy=copies.laid_out(operands.second_dy, strides),
    )
    return copies, norm_view(operands.x.shape, strides, norm.groups), given


def _describe_backward(
    operands: ChannelBackwardOperands, gradients: ChannelGradients, norm: ChannelNorm, _: Wanted
) -> Launches:
    copies, view, given = arranged_backward(operands, norm)
    return copies + kernels.load(norm.backend).channels_backward(norm, view, given, gradients)


def rebuilding(norm: ChannelNorm, later_activation: Activation | None, operands: RebuildOperands) -> Replay:
    """Makes y again from the saved statistics, so that nothing is measured, updated or exchanged again.

    Given a `later_activation`, that and any residual were torch's own operators in forward. The replay returns y, and
    its checksum if the kernel takes one.
    """
    x, residual, weight, bias, stats = operands
    check_backward(ChannelBackwardOperands(x, residual, weight, bias, stats, dy=x), norm)
    if later_activation is not None:
        norm = norm._replace(activation=later_activation.name, negative_slope=later_activation.negative_slope)
    backend, name = kernels.load(norm.backend), f"{norm.op}_rebuild"
    results = allocate_forward(measured := ChannelOperands(x, residual, weight, bias), norm)
    copies, view, given = arranged_forward(measured, results.y, norm)
    if not norm.keeps_stats:
        return Replay(name, operands, copies + backend.channels_forward(norm, view, given, results), (results.y, None))
    known = RebuildOperands(given.x, given.residual, given.weight, given.bias, copies.contiguous(stats))
    launches = copies + backend.channels_rebuild(norm, view, known, results.y, stepwise=later_activation is not None)
    return Replay(name, operands, launches, (results.y, checksum_of(launches)))


FORWARD = Pass(
    "channel_norm",
    operands=ChannelOperands,
    options=[ChannelNorm],
    results=2,
    allocate=allocate_forward,
    describe=_describe_forward,
    tags=ANY_LAYOUT,
)
BACKWARD = Pass(
    "channel_norm_backward",
    operands=ChannelBackwardOperands,
    options=[ChannelNorm, Wanted],
    results=4,
    allocate=allocate_backward,
    describe=_describe_backward,
    tags=ANY_LAYOUT,
)


def moments_in(stats: Tensor) -> reference.Moments:
    variance = stats[M2] / stats[COUNT] / stats[SCALE] / stats[SCALE]
    return reference.Moments(stats[HI] + stats[LO], variance, stats[COUNT])

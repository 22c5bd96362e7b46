"""The passes of LayerNorm and RMSNorm, with an optional residual, gate and activation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import (
    RowBackwardOperands,
    RowGradients,
    RowNorm,
    RowOperands,
    RowRebuildOperands,
    RowResults,
)
from fusednorm.kernels.description import Buffer, Copies, Launches, checksum_of, dense
from fusednorm.kernels.layout import (
    ChannelView,
    RowView,
    Strides,
    accumulator,
    has_whole_rows,
    plain_rows,
    row_view,
    strides_in_order,
)
from fusednorm.ops import checks
from fusednorm.ops.passes import Pass
from fusednorm.ops.replay import Replay


class Wanted(NamedTuple):
    """The dtype of each gradient that is wanted."""

    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None
    dgate_dtype: torch.dtype | None


def varying_dims(dims: int, parameter_shape: Sequence[int], rank: int) -> list[int]:
    """Those of the input's leading dimensions along which the parameters differ."""
    return [d for d, size in enumerate(parameter_shape[:-rank], dims - len(parameter_shape)) if size != 1]


def _stats_shape(shape: Sequence[int], norm: RowNorm) -> tuple[int, int]:
    return math.prod(shape[: -norm.rank]), 3 if norm.center else 1


def _check_parameters(op: str, x: Tensor, norm: RowNorm, **parameters: Tensor | None) -> None:
    checks.trailing_shape(op, x, norm.normalized_shape)
    if norm.parameter_shape != norm.normalized_shape:
        checks.parameter_shape(op, "weight", x, norm.parameter_shape, norm.rank, broadcasts=True)
    checks.operands(op, x, norm.parameter_shape, **parameters)


def _allocate_forward(operands: RowOperands, norm: RowNorm) -> RowResults:
    x, residual, weight, bias, gate = operands
    _check_parameters(norm.op, x, norm, weight=weight, bias=bias)
    checks.operands(norm.op, x, x.shape, residual=residual, gate=gate)
    shape, strides, device = tuple(x.shape), strides_in_order(x.shape, norm.order), x.device
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return RowResults(
        y=Buffer(shape, strides, norm.out_dtype or dtype, device),
        total=None if residual is None else Buffer(shape, strides, dtype, device),
        stats=dense(_stats_shape(shape, norm), accumulator(dtype), device),
    )


def check_backward(operands: RowBackwardOperands, norm: RowNorm) -> None:
    x, weight, bias, gate, stats, dy, dtotal = operands
    op = f"{norm.op}_backward"
    checks.saved(op, x, dy.shape, stats, _stats_shape(dy.shape, norm))
    _check_parameters(op, x, norm, weight=weight, bias=bias)
    checks.operands(op, x, x.shape, gate=gate, dy=dy, dtotal=dtotal)


def _allocate_backward(operands: RowBackwardOperands, norm: RowNorm, wanted: Wanted) -> RowGradients:
    check_backward(operands, norm)
    shape, device = tuple(operands.x.shape), operands.x.device
    strides = strides_in_order(shape, norm.order)

    def like_input(dtype: torch.dtype | None) -> Buffer | None:
        return None if dtype is None else Buffer(shape, strides, dtype, device)

    def like_parameters(dtype: torch.dtype | None) -> Buffer | None:
        return None if dtype is None else dense(norm.parameter_shape, dtype, device)

    return RowGradients(
        dx=like_input(wanted.dx_dtype),
        dresidual=like_input(wanted.dresidual_dtype),
        dweight=like_parameters(wanted.dweight_dtype),
        dbias=like_parameters(wanted.dbias_dtype),
        dgate=like_input(wanted.dgate_dtype),
    )


class _Walk(NamedTuple):
    """How the kernels walk tensors of one shape."""

    view: RowView | ChannelView
    results: Strides  # and the residual, and the sum's gradient
    # These three keep their own strides if the kernels can follow them.
    x: Strides
    gate: Strides
    dy: Strides


def _walk(norm: RowNorm, x: Tensor, gate: Tensor | None, dy: Tensor | None = None) -> _Walk:
    shape, rank = tuple(x.shape), norm.rank
    results, rows = strides_in_order(shape, norm.order), math.prod(shape[:-rank])
    if not has_whole_rows(shape, results, rank):
        return _Walk(ChannelView(rows // results[-1], shape[-1], results[-1], 1), *[results] * 4)
    own = [results if t is None or not has_whole_rows(shape, t.stride(), rank) else t.stride() for t in (x, gate, dy)]
    if len(norm.parameter_shape) == rank and norm.order == tuple(range(len(shape))) and own == [results] * 3:
        return _Walk(plain_rows(rows, math.prod(shape[-rank:])), results, *own)
    for strides in own, [results] * 3:
        if view := row_view(shape, rank, varying_dims(len(shape), norm.parameter_shape, rank), [results, *strides]):
            return _Walk(view, results, *strides)
    raise RuntimeError(f"{norm.op}: parameters of shape {list(norm.parameter_shape)} do not suit the input's layout")


def _arranged_forward(operands: RowOperands, norm: RowNorm) -> tuple[Copies, RowView | ChannelView, RowOperands]:
    """Returns the operands as the kernels read them, after the copies."""
    walk, copies = _walk(norm, operands.x, operands.gate), Copies()
    given = RowOperands(
        x=copies.laid_out(operands.x, walk.x),
        residual=copies.laid_out(operands.residual, walk.results),
        weight=copies.contiguous(operands.weight),
        bias=copies.contiguous(operands.bias),
        gate=copies.laid_out(operands.gate, walk.gate),
    )
    return copies, walk.view, given


def _describe_forward(operands: RowOperands, results: RowResults, norm: RowNorm) -> Launches:
    (copies, view, given), backend = _arranged_forward(operands, norm), kernels.load(norm.backend)
    if isinstance(view, ChannelView):
        return copies + backend.columns_forward(norm, view, given, results)
    return copies + backend.rows_forward(norm, view, given, results)


def _describe_backward(operands: RowBackwardOperands, wanted: RowGradients, norm: RowNorm, _: Wanted) -> Launches:
    walk, copies, backend = _walk(norm, operands.x, operands.gate, operands.dy), Copies(), kernels.load(norm.backend)
    given = RowBackwardOperands(
        x=copies.laid_out(operands.x, walk.x),
        weight=copies.contiguous(operands.weight),
        bias=copies.contiguous(operands.bias),
        gate=copies.laid_out(operands.gate, walk.gate),
        stats=copies.contiguous(operands.stats),
        dy=copies.laid_out(operands.dy, walk.dy),
        dtotal=copies.laid_out(operands.dtotal, walk.results),
    )
    if isinstance(walk.view, ChannelView):
        return copies + backend.columns_backward(norm, walk.view, given, wanted)
    return copies + backend.rows_backward(norm, walk.view, given, wanted)


def rebuilding(norm: RowNorm, dtype: torch.dtype | None, operands: RowRebuildOperands) -> Replay:
    """Makes y again, in this dtype or in its own. The replay returns y, and its checksum if the kernel takes one."""
    x, weight, bias, gate, stats = operands
    check_backward(RowBackwardOperands(*operands, dy=x), norm)
    norm, name = norm._replace(out_dtype=dtype or norm.out_dtype), f"{norm.op}_rebuild"
    results = _allocate_forward(measured := RowOperands(x, None, weight, bias, gate), norm)
    copies, view, given = _arranged_forward(measured, norm)
    if isinstance(view, ChannelView):  # columns are measured again
        return Replay(name, operands, _describe_forward(measured, results, norm), (results.y, None))
    known = RowRebuildOperands(given.x, given.weight, given.bias, given.gate, copies.contiguous(stats))
    launches = copies + kernels.load(norm.backend).rows_rebuild(norm, view, known, results.y)
    return Replay(name, operands, launches, (results.y, checksum_of(launches)))


FORWARD = Pass(
    "row_norm",
    operands=RowOperands,
    options=[RowNorm],
    results=3,
    allocate=_allocate_forward,
    describe=_describe_forward,
)
BACKWARD = Pass(
    "row_norm_backward",
    operands=RowBackwardOperands,
    options=[RowNorm, Wanted],
    results=5,
    allocate=_allocate_backward,
    describe=_describe_backward,
)

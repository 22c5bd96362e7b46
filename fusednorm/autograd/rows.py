"""LayerNorm and RMSNorm, with an optional residual."""

import math
from typing import Any

import torch
from torch import Tensor

from fusednorm import kernels, routing
from fusednorm.autograd import given, gradient_dtypes, restored
from fusednorm.kernels import RowNorm
from fusednorm.kernels.layout import accumulator, new_like, packed
from fusednorm.ops import reference

# rank, eps, center, weight_offset, out_dtype, backend. A named tuple would add to every call's cost.
Settings = tuple[int, float, bool, float, torch.dtype, str]


def _outputs(x: Tensor, residual: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor, Tensor | None]:
    rank, _, center, _, out_dtype, _ = settings
    total = None if residual is None else new_like(x, torch.promote_types(x.dtype, residual.dtype))
    dtype = accumulator((x if total is None else total).dtype)
    return new_like(x, out_dtype), x.new_empty(math.prod(x.shape[:-rank]), 3 if center else 1, dtype=dtype), total


def _run_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor, Tensor | None]:
    """y, the statistics, and the sum if there is a residual. `x` is contiguous."""
    _, eps, center, weight_offset, _, backend = settings
    y, stats, total = outputs = _outputs(x, residual, settings)
    weight, bias, residual = packed(weight, bias, residual)
    kernels.load(backend).rows_forward(RowNorm(x, center, weight, weight_offset, stats), bias, eps, residual, total, y)
    return outputs


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    eps: float,
    center: bool,
    weight_offset: float,
    out_dtype: torch.dtype,
    backend: str,
) -> list[Tensor]:
    settings = (rank, eps, center, weight_offset, out_dtype, backend)
    return given(_run_forward(x.contiguous(), residual, weight, bias, settings))


def _gradients(x: Tensor, rank: int, dtypes: Any) -> tuple[Tensor | None, ...]:
    dx, dresidual, dweight, dbias = dtypes
    shape = x.shape[-rank:]
    return (
        dx and new_like(x, dx),
        dresidual and new_like(x, dresidual),
        dweight and x.new_empty(*shape, dtype=dweight),
        dbias and x.new_empty(*shape, dtype=dbias),
    )


def _run_backward(
    x: Tensor, weight: Tensor | None, stats: Tensor, dy: Tensor, dtotal: Tensor | None, settings: Any, dtypes: Any
) -> tuple[Tensor | None, ...]:
    rank, center, weight_offset, backend = settings
    x, weight, dy, dtotal = packed(x, weight, dy, dtotal)
    gradients = _gradients(x, rank, dtypes)
    kernels.load(backend).rows_backward(RowNorm(x, center, weight, weight_offset, stats), dy, dtotal, *gradients)
    return gradients


def _backward(
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    dy: Tensor,
    dtotal: Tensor | None,
    rank: int,
    center: bool,
    weight_offset: float,
    backend: str,
    dx_dtype: torch.dtype | None,
    dresidual_dtype: torch.dtype | None,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradients that have a dtype."""
    dtypes = (dx_dtype, dresidual_dtype, dweight_dtype, dbias_dtype)
    return given(_run_backward(x, weight, stats, dy, dtotal, (rank, center, weight_offset, backend), dtypes))


_forward_op = torch.library.custom_op("fusednorm::row_norm", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fusednorm::row_norm_backward", _backward, mutates_args=())
_forward_op.register_fake(
    lambda x, residual, weight, bias, *settings: given(_outputs(x.contiguous(), residual, settings))
)


@_backward_op.register_fake
def _(x: Tensor, weight: Any, stats: Tensor, dy: Tensor, dtotal: Any, rank: int, *rest: Any) -> list[Tensor]:
    return given(_gradients(x.contiguous(), rank, dtypes=rest[-4:]))


def _save(ctx: Any, tensors: tuple[Any, ...], settings: Any, stats: Tensor, total: Tensor | None = None) -> None:
    x, _, weight, _ = tensors
    ctx.save_for_backward(x if total is None else total, weight, stats)
    ctx.set_materialize_grads(False)
    ctx.settings = settings, gradient_dtypes(tensors)


def _differentiate(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """The gradients of x, residual, weight and bias, and none for the settings."""
    x, weight, stats = ctx.saved_tensors
    (rank, eps, center, weight_offset, _, backend), dtypes = ctx.settings
    dweight = dbias = None
    # Autograd casts each gradient to its input's dtype, so only the kernel path needs to.
    if dy is None:
        dx = dresidual = dtotal
    elif (path := routing.route_backward(dy, dtotal)) == "reference":
        dx, dweight, dbias = reference.row_norm_backward(x, weight, dy, rank, eps, center, weight_offset)
        dx = dresidual = dx if dtotal is None else dx + dtotal
    else:
        # Where input and residual can share one gradient, it is written once.
        shared = dtypes[0] is None or dtypes[0] is dtypes[1]
        written = (dtypes[1], None, *dtypes[2:]) if shared else dtypes
        operands, settings = (x, weight, stats, dy, dtotal), (rank, center, weight_offset, backend)
        if path == "op":
            dx, dresidual, dweight, dbias = restored(_backward_op(*operands, *settings, *written), written)
        else:
            dx, dresidual, dweight, dbias = _run_backward(*operands, settings, written)
        dresidual = dx if shared else dresidual
    return dtypes[0] and dx, dtypes[1] and dresidual, dtypes[2] and dweight, dtypes[3] and dbias, None


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs[:4], inputs[4:], *output[1:])


def _differentiate_op(ctx: Any, gradients: list[Any]) -> tuple[Tensor | None, ...]:
    dy, _, *dtotal = gradients
    return _differentiate(ctx, dy, *dtotal) + (None,) * 5


_forward_op.register_autograd(_differentiate_op, setup_context=_save_op)


class FusedRowNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, settings: Settings) -> Any:
        y, stats, total = _run_forward(x, residual, weight, bias, settings)
        _save(ctx, (x, residual, weight, bias), settings, stats, total)
        return y if total is None else (y, total)

    backward = staticmethod(_differentiate)


_apply = routing.direct_apply(FusedRowNorm)


def row_norm(
    as_op: bool, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    if as_op:
        output = _forward_op(x, residual, weight, bias, *settings)
    elif routing.wants_grad(x, residual, weight, bias):
        result = _apply(x.contiguous(), residual, weight, bias, settings)
        return (result, x) if residual is None else result
    else:
        output = _run_forward(x.contiguous(), residual, weight, bias, settings)
    return output[0], x if residual is None else output[2]

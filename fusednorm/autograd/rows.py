"""LayerNorm and RMSNorm, with an optional residual."""

import math
from typing import Any

import torch
from torch import Tensor

from fusednorm import kernels, reference, routing
from fusednorm.autograd import given, gradient_dtypes, restored
from fusednorm.kernels import RowNorm
from fusednorm.layout import accumulator, new_like, packed


def _outputs(
    x: Tensor, residual: Tensor | None, rank: int, center: bool, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    total = None if residual is None else new_like(x, torch.promote_types(x.dtype, residual.dtype))
    dtype = accumulator((x if total is None else total).dtype)
    return new_like(x, out_dtype), x.new_empty(math.prod(x.shape[:-rank]), 3 if center else 1, dtype=dtype), total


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
    """y and the statistics; then the sum, if there is a residual."""
    x = x.contiguous()
    y, stats, total = _outputs(x, residual, rank, center, out_dtype)
    norm = RowNorm(x, center, packed(weight), weight_offset, stats)
    kernels.load(backend).rows_forward(norm, packed(bias), eps, packed(residual), total, y)
    return [y, stats] if total is None else [y, stats, total]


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
    x = x.contiguous()
    gradients = _gradients(x, rank, dtypes)
    norm = RowNorm(x, center, packed(weight), weight_offset, stats)
    kernels.load(backend).rows_backward(norm, dy.contiguous(), packed(dtotal), *gradients)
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
    lambda x, residual, *rest: given(_outputs(x.contiguous(), residual, rest[2], rest[4], rest[6]))
)
_backward_op.register_fake(lambda x, *rest: given(_gradients(x.contiguous(), rest[4], rest[-4:])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, residual, weight, bias = inputs[:4]
    ctx.save_for_backward(x if residual is None else output[2], weight, output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[4:], gradient_dtypes(x, residual, weight, bias)


def _differentiate(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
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
    return dtypes[0] and dx, dtypes[1] and dresidual, dtypes[2] and dweight, dtypes[3] and dbias, *(None,) * 6


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _save(ctx, inputs, output)


_forward_op.register_autograd(
    lambda ctx, grads: _differentiate(ctx, grads[0], grads[2] if len(grads) > 2 else None), setup_context=_save_op
)


class FusedRowNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0] if len(output) == 2 else (output[0], output[2])

    backward = staticmethod(_differentiate)


_apply = routing.direct_apply(FusedRowNorm)


def row_norm(as_op: bool, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum. Takes `_forward`'s arguments."""
    if not as_op and routing.wants_grad(x, residual, rest[0], rest[1]):
        result = _apply(x.contiguous(), residual, *rest)
        return (result, x) if residual is None else result
    output = (_forward_op if as_op else _forward)(x, residual, *rest)
    return output[0], x if residual is None else output[2]

"""What runs in place of a match. These are functions of plain values, so that a compiler can cache their graph."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm import moments
from fusednorm.graph.grow import is_exposed
from fusednorm.graph.match import Match
from fusednorm.kernels.contracts import RowNorm, RowOperands
from fusednorm.kernels.layout import order_of
from fusednorm.ops.row_norm import modulated, moved_last
from fusednorm.ops.traced import decoded, fused_norm, in_a_graph


def fused_rows(
    options: Any, moved: int | None, scale: Any, scale_offset: float, shift: Any, *operands: Any, **for_a_compiler: Any
) -> Any:
    """The options' shape is only a rank, since sizes may differ between calls. The dimension `moved` goes last."""
    (op, rank, *others), tensors = options, RowOperands(*operands)
    call = RowNorm(op, tensors.x.shape[-rank:] if moved is None else (tensors.x.shape[moved],), *others)
    if scale is not None or shift is not None:
        call, tensors = modulated(call, tensors, scale, scale_offset, shift)
    if moved is None:
        return in_a_graph(call, tensors, **for_a_compiler)
    as_rows = RowOperands(*(moved_last(tensor, moved, tensors.x.dim()) for tensor in tensors))
    return in_a_graph(call, as_rows, **for_a_compiler).movedim(-1, moved)


def fused_frozen(
    dtype: torch.dtype,
    options: Any,
    x: Tensor,
    residual: Tensor | None,
    *by_channel: Any,
    generates_code: bool = True,
    **_: Any,
) -> Tensor:
    flat = (tensor if tensor is None or tensor.dim() == 1 else tensor.flatten() for tensor in by_channel)
    call, tensors = decoded(options, x.to(dtype) if dtype is torch.float64 else x, residual, *flat)
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    return in_a_graph(call._replace(out_dtype=dtype), tensors, generates_code=generates_code)


def _of_rows(match: Match) -> tuple[Any, ...]:
    """The result has the dtype and the layout that the forward gave it. With a residual, the sum follows it."""
    rank, result = len(match.dims), match.last.value
    moved = match.dims[0] if match.dims[0] != result.dim() - rank else None
    (weight, weight_offset), (scale, scale_offset) = (term or (None, 0.0) for term in (match.weight, match.scale))
    call = RowNorm(
        op=match.op if match.total is None else f"add_{match.op}",
        normalized_shape=cast(Any, rank),
        eps=cast(float, match.eps),
        out_dtype=match.out_dtype or result.dtype,
        weight_offset=weight_offset,
        activation=match.activation.name,
        negative_slope=match.activation.negative_slope,
        broadcasts=True,
        order=order_of(result if moved is None else result.movedim(moved, -1)),
        exposes_sum=match.total is not None and is_exposed(match.total),
        least_length=match.least_length,
    )
    return tuple(call), moved, scale, scale_offset, match.shift, match.x, match.residual, weight, match.bias, match.gate


def call_for(match: Match) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A function, with its arguments and keywords. Nodes stand for tensors."""
    if match.op in ("var", "std"):
        return getattr(moments, match.op), match.core.args, match.core.kwargs
    if match.call is None:
        return fused_rows, _of_rows(match), {}
    call = match.call._replace(
        activation=match.activation.name,
        negative_slope=match.activation.negative_slope,
        out_dtype=match.out_dtype or match.call.out_dtype,
    )
    arguments = (tuple(call), *match.channel_operands._replace(residual=match.residual))
    if match.op == "frozen_batch_norm":
        return fused_frozen, (match.core.value.dtype, *arguments), {}
    return fused_norm, arguments, {}


def _as_a_factor(text: str) -> str:
    ends_in_a_sum = " + " in text.rpartition(")")[2]
    return f"({text})" if ends_in_a_sum else text


def formula(match: Match) -> str:
    """In a few words, for `explain` and the log."""
    text = f"{match.op}(x)" if match.total is None else f"{match.op}(x + residual)"
    if match.residual is not None and not match.dims:
        text += " + residual"
    if match.dims and match.dims != (match.x.value.dim() - 1,):
        text = f"{match.op}(x, dim={', '.join(map(str, match.dims))})"
    factors = {"weight": match.weight, "scale": match.scale}
    for (name, term), addend, label in zip(factors.items(), (match.bias, match.shift), ("bias", "shift"), strict=True):
        if term is not None:
            name = "scale" if term.node.follows_input else name
            text = _as_a_factor(text)
            text += f" * ({term.offset:g} + {name})" if term.offset else f" * {name}"
        if addend is not None:
            text += f" + {'shift' if addend.follows_input else label}"
    if match.gate is not None:
        return f"{_as_a_factor(text)} * {match.activation.name}(gate)"
    return text if match.activation.name is None else f"{match.activation.name}({text})"

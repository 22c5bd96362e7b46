"""Plans LayerNorm and RMSNorm on the row passes."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import RowNorm, RowOperands
from fusednorm.kernels.layout import accumulator, in_order, memory_order, strides_in_order
from fusednorm.ops import checks, dispatch, distributed, inlined, layouts, native, reference, row_autograd, rows
from fusednorm.ops.dispatch import Path
from fusednorm.ops.keys import layout_key
from fusednorm.ops.plans import Detour, Plan, Plans, wants_grad


def modulated(
    norm: RowNorm, operands: RowOperands, scale: Tensor | None, scale_offset: float, shift: Tensor | None
) -> tuple[RowNorm, RowOperands]:
    """The norm whose weight and bias do what `(x̂ * weight + bias) * scale + shift` does, each with its offset."""

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(tensor.dtype))

    weight, offset, bias = operands.weight, norm.weight_offset, operands.bias
    if scale is not None and bias is not None:
        bias = wide(bias) * (wide(scale) + scale_offset)
    if scale is not None and weight is not None:
        weight, offset = (wide(weight) + offset) * (wide(scale) + scale_offset), 0.0
    elif scale is not None:
        weight, offset = scale, scale_offset
    if shift is not None:
        bias = shift if bias is None else wide(bias) + wide(shift)
    return norm._replace(weight_offset=offset, broadcasts=True), operands._replace(weight=weight, bias=bias)


def moved_last(tensor: Any, dim: int, dims: int) -> Any:
    """An operand that broadcasts to `dims` dimensions, with `dim` of those moved to the end."""
    if tensor is None or tensor.dim() > dims:  # a later check names it
        return tensor
    return (tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]).movedim(dim, -1)


def _by_torch(norm: RowNorm, operands: RowOperands) -> Any:
    x, residual, weight, bias, gate = operands
    total = x if residual is None else x + residual
    y = native.row_norm(norm, RowOperands(total, None, weight, bias, gate))
    y = in_order(y, norm.order) if norm.order else y
    return y if residual is None else (y, total)


def can_run_on_shards(norm: RowNorm, operands: RowOperands) -> bool:
    """Any other mix of DTensors and plain ones is for torch to accept or refuse."""
    shares_parameters = all(
        p is None or p.dim() == len(norm.normalized_shape) for p in (operands.weight, operands.bias)
    )
    are_sharded = all(tensor is None or distributed.is_dtensor(tensor) for tensor in operands)
    return are_sharded and shares_parameters and operands.gate is None and not norm.order


def _on_shards(norm: RowNorm, operands: RowOperands) -> Any:
    return distributed.on_local_rows(row_norm, norm, operands)


def _parameter_shape(op: str, operands: RowOperands, rank: int, broadcasts: bool) -> tuple[int, ...]:
    """One shape for both parameters, in which they differ along neighbouring dimensions only."""
    x, shape = operands.x, list(operands.x.shape[-rank:])
    for name, parameter in ("weight", operands.weight), ("bias", operands.bias):
        if parameter is not None:
            checks.parameter_shape(op, name, x, parameter.shape, rank, broadcasts)
            checks.operands(op, x, parameter.shape, **{name: parameter})
            if list(parameter.shape) != shape:
                shape = list(torch.broadcast_shapes(shape, parameter.shape))
    if varying := rows.varying_dims(x.dim(), shape, rank):
        for d in range(varying[0], varying[-1]):
            shape[d - x.dim()] = x.shape[d]
    return tuple(shape)


def _with_expanded_parameters(norm: RowNorm, operands: RowOperands) -> Any:
    shape = _parameter_shape(norm.op, operands, len(norm.normalized_shape), norm.broadcasts)

    def expanded(parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.shape == shape:
            return parameter
        return parameter.to(accumulator(parameter.dtype)).expand(shape)  # its gradient is summed before it is rounded

    x, residual, weight, bias, gate = operands
    return row_norm(norm._replace(broadcasts=True), RowOperands(x, residual, expanded(weight), expanded(bias), gate))


def _kernels_can_write(norm: RowNorm, operands: RowOperands) -> bool:
    """Whether they can write the result in the order that is asked for."""
    natural = tuple(range(operands.x.dim()))
    varying = rows.varying_dims(operands.x.dim(), norm.parameter_shape, norm.rank)
    if norm.order[-norm.rank :] == natural[-norm.rank :]:
        return norm.order == natural or len(varying) <= 1
    is_plain = norm.activation is None and operands.gate is None and operands.residual is None
    return is_plain and norm.rank == 1 and not varying


def _reordered(norm: RowNorm, operands: RowOperands) -> Tensor:
    y = row_norm(norm._replace(order=tuple(range(len(norm.order)))), operands)
    return y.new_empty_strided(y.shape, strides_in_order(y.shape, norm.order)).copy_(y)


def _lies_in_order(x: Tensor) -> bool:
    return x.is_contiguous() or (order := memory_order(x.shape, x.stride())) == sorted(order)


def _adding_first(norm: RowNorm, operands: RowOperands) -> tuple[Tensor, Tensor]:
    compiler = dispatch.compiler_of(operands.x)
    with compat.recomputed_by_the_partitioner() if compiler and compiler.recomputes_sum else nullcontext():
        total = operands.x + operands.residual  # type: ignore[operator]
    return row_norm(norm._replace(exposes_sum=False), operands._replace(x=total, residual=None)), total


def _by_maths(maths: Callable[..., Tensor], norm: RowNorm, operands: RowOperands) -> Any:
    x, residual, weight, bias, gate = operands
    total = x if residual is None else x + residual
    y = in_order(maths(norm, total, weight, bias, gate).to(norm.out_dtype), norm.order)
    return y if residual is None else (y, total)


def _in_plain_torch(norm: RowNorm, operands: RowOperands) -> Any:
    return _by_maths(reference.row_norm, norm, operands)


def _inlined(norm: RowNorm, operands: RowOperands) -> Any:
    return _by_maths(inlined.row_norm, norm, operands)


def _completed(norm: RowNorm, operands: RowOperands, backend: str) -> RowNorm:
    """Checks the call, and returns its record with each default filled in."""
    op, x, residual, gate = norm.op, operands.x, operands.residual, operands.gate
    normalized_shape = tuple(checks.trailing_shape(op, x, norm.normalized_shape))
    checks.operands(op, x, x.shape, residual=residual, gate=gate)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if (out_dtype := norm.out_dtype) is None:
        out_dtype = native.autocast_dtype(x, dtype) if norm.center or compat.CUDA_AUTOCASTS_RMS_NORM else dtype
        out_dtype = out_dtype if gate is None else torch.promote_types(out_dtype, gate.dtype)
    is_torchs_eps = norm.eps is None and not norm.center
    return norm._replace(
        normalized_shape=normalized_shape,
        eps=torch.finfo(accumulator(dtype)).eps if is_torchs_eps else checks.epsilon(op, norm.eps),
        out_dtype=out_dtype,
        weight_offset=checks.number(op, "weight_offset", norm.weight_offset),
        order=layouts.of_row_norm(norm, x),
        parameter_shape=_parameter_shape(op, operands, norm.rank, norm.broadcasts),
        backend=backend,
    )


def _recomputed(norm: RowNorm, operands: RowOperands) -> Any:
    with compat.recomputed_by_the_partitioner():
        return _plan_once(norm, operands)(operands)


def _plan(norm: RowNorm, operands: RowOperands) -> Plan:
    x = operands.x
    if dispatch.is_recomputed_by_a_compiler(x) and x.dim() > 0 and compat.guard_or_false(x.shape[-1] > 1):
        return Detour(_recomputed if operands.residual is None else _adding_first, norm)
    return _plan_once(norm, operands)


def _plan_once(asked: RowNorm, operands: RowOperands) -> Plan:
    checks.out_dtype(asked.op, asked.out_dtype)
    activation, x = checks.activation(asked.op, asked.activation, asked.negative_slope), operands.x
    asked = asked._replace(negative_slope=activation.negative_slope)
    path, backend, _ = dispatch.route(asked.op, operands)
    if path is Path.TORCH:
        return Detour(_on_shards if can_run_on_shards(asked, operands) else _by_torch, asked)
    norm = _completed(asked, operands, backend)
    if path in (Path.INLINED, Path.REFERENCE):
        return Detour(_inlined if path is Path.INLINED and not norm.least_length else _in_plain_torch, norm)
    if any(p is not None and p.shape != norm.parameter_shape for p in (operands.weight, operands.bias)):
        return Detour(_with_expanded_parameters, asked)
    # torch's sum follows the layout of its addends, and the kernels' is contiguous.
    if operands.residual is not None and (norm.order != tuple(range(x.dim())) or not _lies_in_order(x)):
        return Detour(_adding_first, asked)
    if not _kernels_can_write(norm, operands):
        return Detour(_reordered, asked._replace(order=norm.order))
    if norm.exposes_sum and wants_grad(x, operands.residual):
        return row_autograd.plan_exposed_sum(norm, operands) if path is Path.KERNELS else Detour(_adding_first, asked)
    return row_autograd.plan(path, norm, operands)


def _key(norm: RowNorm, operands: RowOperands) -> Hashable:
    x, residual, weight, bias, gate = operands
    shape = x.shape
    are_alike = (residual is None or residual.shape == shape) and (gate is None or gate.shape == shape)
    fits = shape[-norm.rank :] == norm.normalized_shape
    if shape[0] == 1 and len(shape) > norm.rank:
        # The plain-torch maths would broadcast it to a parameter's batch.
        fits = fits and not any(p is not None and p.dim() == len(shape) and len(p) > 1 for p in (weight, bias))
    return layout_key(x), are_alike, fits


# It takes a `RowNorm` and its operands, and returns y; with a residual, y and the sum.
row_norm = Plans(_plan, _key, is_a_norm=True).run

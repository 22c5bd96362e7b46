"""Plans LayerNorm and RMSNorm on the row passes."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, RowOperands
from fusednorm.kernels.layout import accumulator, in_order, memory_order, strides_in_order
from fusednorm.ops import checks, dispatch, distributed, inlined, layouts, native, reference, row_autograd, rows
from fusednorm.ops.calls import RowNormCall
from fusednorm.ops.dispatch import Path
from fusednorm.ops.positional_plans import Plan, Plans, layout_key, wants_grad


def modulated(
    call: RowNormCall, operands: RowOperands, scale: Tensor | None, scale_offset: float, shift: Tensor | None
) -> tuple[RowNormCall, RowOperands]:
    """The call whose weight and bias do what `(x̂ * weight + bias) * scale + shift` does, each with its offset."""

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(tensor.dtype))

    weight, offset, bias = operands.weight, call.weight_offset, operands.bias
    if scale is not None and bias is not None:
        bias = wide(bias) * (wide(scale) + scale_offset)
    if scale is not None and weight is not None:
        weight, offset = (wide(weight) + offset) * (wide(scale) + scale_offset), 0.0
    elif scale is not None:
        weight, offset = scale, scale_offset
    if shift is not None:
        bias = shift if bias is None else wide(bias) + wide(shift)
    return call._replace(weight_offset=offset, broadcasts=True), operands._replace(weight=weight, bias=bias)


def moved_last(tensor: Any, dim: int, dims: int) -> Any:
    """An operand that broadcasts to `dims` dimensions, with `dim` of those moved to the end."""
    if tensor is None or tensor.dim() > dims:  # a later check names it
        return tensor
    return (tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]).movedim(dim, -1)


def _by_torch(call: RowNormCall, activation: Activation, x: Tensor, residual: Tensor | None, *others: Any) -> Any:
    total = x if residual is None else x + residual
    y = native.row_norm(call, activation, RowOperands(total, None, *others))
    y = in_order(y, call.order) if call.order else y
    return y if residual is None else (y, total)


def can_run_on_shards(call: RowNormCall, operands: RowOperands) -> bool:
    """Any other mix of DTensors and plain ones is for torch to accept or refuse."""
    shares_parameters = all(
        p is None or p.dim() == len(call.normalized_shape) for p in (operands.weight, operands.bias)
    )
    are_sharded = all(tensor is None or distributed.is_dtensor(tensor) for tensor in operands)
    return are_sharded and shares_parameters and operands.gate is None and not call.order


def _on_shards(call: RowNormCall, *operands: Any) -> Any:
    return distributed.on_local_rows(row_norm, call, operands)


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


def _with_expanded_parameters(call: RowNormCall, *values: Any) -> Any:
    operands = RowOperands(*values)
    shape = _parameter_shape(call.op, operands, len(call.normalized_shape), call.broadcasts)

    def expanded(parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.shape == shape:
            return parameter
        return parameter.to(accumulator(parameter.dtype)).expand(shape)  # its gradient is summed before it is rounded

    x, residual, weight, bias, gate = operands
    return row_norm(call._replace(broadcasts=True), RowOperands(x, residual, expanded(weight), expanded(bias), gate))


def _kernels_can_write(spec: rows.RowSpec, operands: RowOperands) -> bool:
    """Whether they can write the result in the order that is asked for."""
    natural = tuple(range(operands.x.dim()))
    varying = rows.varying_dims(operands.x.dim(), spec.parameter_shape, spec.rank)
    if spec.order[-spec.rank :] == natural[-spec.rank :]:
        return spec.order == natural or len(varying) <= 1
    is_plain = spec.activation is None and operands.gate is None and operands.residual is None
    return is_plain and spec.rank == 1 and not varying


def _reordered(call: RowNormCall, order: tuple[int, ...], *operands: Any) -> Tensor:
    y = row_norm(call._replace(order=tuple(range(len(order)))), RowOperands(*operands))
    return y.new_empty_strided(y.shape, strides_in_order(y.shape, order)).copy_(y)


def _lies_in_order(x: Tensor) -> bool:
    return x.is_contiguous() or (order := memory_order(x.shape, x.stride())) == sorted(order)


def _adding_first(
    call: RowNormCall, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return row_norm(call._replace(exposes_sum=False), RowOperands(total, None, weight, bias, gate)), total


def _in_plain_torch(
    path: Path, spec: rows.RowSpec,
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
) -> Any:  # fmt: skip
    total = x if residual is None else x + residual
    maths = inlined if path is Path.INLINED and not spec.floor else reference
    y = in_order(maths.row_norm(total, weight, bias, gate, spec.formula).to(spec.out_dtype), spec.order)
    return y if residual is None else (y, total)


def _spec(call: RowNormCall, operands: RowOperands, activation: Activation, backend: str) -> rows.RowSpec:
    op, x, residual, gate = call.op, operands.x, operands.residual, operands.gate
    rank = len(checks.trailing_shape(op, x, call.normalized_shape))
    checks.operands(op, x, x.shape, residual=residual, gate=gate)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if (out_dtype := call.out_dtype) is None:
        out_dtype = native.autocast_dtype(x, dtype) if call.centers or compat.CUDA_AUTOCASTS_RMS_NORM else dtype
        out_dtype = out_dtype if gate is None else torch.promote_types(out_dtype, gate.dtype)
    is_torchs_eps = call.eps is None and not call.centers
    return rows.RowSpec(
        op=op,
        center=call.centers,
        rank=rank,
        parameter_shape=_parameter_shape(op, operands, rank, call.broadcasts),
        order=layouts.of_row_norm(call, x),
        eps=torch.finfo(accumulator(dtype)).eps if is_torchs_eps else checks.epsilon(op, call.eps),
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=out_dtype,
        backend=backend,
        floor=call.least_length / max(1, x.shape[-1]) ** 0.5 if call.least_length else 0.0,
    )


def _recomputed(call: RowNormCall, *operands: Any) -> Any:
    with compat.recomputed_by_the_partitioner():
        return _plan_once(call, RowOperands(*operands))(*operands)


def _plan(call: RowNormCall, operands: RowOperands) -> Plan:
    x = operands.x
    if dispatch.is_recomputed_by_a_compiler(x) and x.dim() > 0 and compat.guard_or_false(x.shape[-1] > 1):
        return partial(_recomputed if operands.residual is None else _adding_first, call)
    return _plan_once(call, operands)


def _plan_once(call: RowNormCall, operands: RowOperands) -> Plan:
    checks.out_dtype(call.op, call.out_dtype)
    activation, x = checks.activation(call.op, call.activation, call.negative_slope), operands.x
    path, backend, _ = dispatch.route(call.op, operands)
    if path is Path.TORCH:
        if can_run_on_shards(call, operands):
            return partial(_on_shards, call)
        return partial(_by_torch, call, activation)
    spec = _spec(call, operands, activation, backend)
    if path in (Path.INLINED, Path.REFERENCE):
        return partial(_in_plain_torch, path, spec)
    if any(p is not None and p.shape != spec.parameter_shape for p in (operands.weight, operands.bias)):
        return partial(_with_expanded_parameters, call)
    natural = tuple(range(x.dim()))
    # torch's sum follows the layout of its addends, and the kernels' is contiguous.
    if operands.residual is not None and (spec.order != natural or not _lies_in_order(x)):
        return partial(_adding_first, call)
    if not _kernels_can_write(spec, operands):
        return partial(_reordered, call, spec.order)
    if call.exposes_sum and wants_grad(x, operands.residual):
        return row_autograd.ExposedSumPlan(operands, spec) if path is Path.KERNELS else partial(_adding_first, call)
    return row_autograd.plan(path, operands, spec)


def _key(
    call: RowNormCall, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    gate: Tensor | None,
) -> Hashable:  # fmt: skip
    shape = x.shape
    are_alike = (residual is None or residual.shape == shape) and (gate is None or gate.shape == shape)
    fits = shape[-len(call.normalized_shape) :] == call.normalized_shape
    if shape[0] == 1 and len(shape) > len(call.normalized_shape):
        # The plain-torch maths would broadcast it to a parameter's batch.
        fits = fits and not any(p is not None and p.dim() == len(shape) and len(p) > 1 for p in (weight, bias))
    return dispatch.requested_backend(), layout_key(x, shape), are_alike, fits


_plans = Plans(_plan, _key, RowOperands, is_a_norm=True)


def row_norm(call: RowNormCall, operands: RowOperands) -> Any:
    """Returns y; with a residual, y and the sum."""
    return _plans.find(call, *operands)(*operands)

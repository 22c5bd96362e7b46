"""Plans LayerNorm and RMSNorm on the row passes."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, RowOperands
from fusednorm.kernels.layout import accumulator, in_order, memory_order, strides_in_order
from fusednorm.ops import checks, dispatch, distributed, inlined, layouts, native, reference, rows, traced
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.calls import RowNormCall
from fusednorm.ops.define import wants_grad
from fusednorm.ops.dispatch import Path


def modulated(
    call: RowNormCall, given: RowOperands, scale: Tensor | None, scale_offset: float, shift: Tensor | None
) -> tuple[RowNormCall, RowOperands]:
    """The call whose weight and bias do what `(x̂ * weight + bias) * scale + shift` does, each with its offset."""

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(tensor.dtype))

    weight, offset, bias = given.weight, call.weight_offset, given.bias
    if scale is not None and bias is not None:
        bias = wide(bias) * (wide(scale) + scale_offset)
    if scale is not None and weight is not None:
        weight, offset = (wide(weight) + offset) * (wide(scale) + scale_offset), 0.0
    elif scale is not None:
        weight, offset = scale, scale_offset
    if shift is not None:
        bias = shift if bias is None else wide(bias) + wide(shift)
    return call._replace(weight_offset=offset, broadcasts=True), given._replace(weight=weight, bias=bias)


def moved_last(tensor: Any, dim: int, dims: int) -> Any:
    """An operand that broadcasts to `dims` dimensions, with `dim` of those moved to the end."""
    if tensor is None or tensor.dim() > dims:  # a later check names it
        return tensor
    return (tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]).movedim(dim, -1)


def _by_torch(call: RowNormCall, activation: Activation, given: RowOperands) -> Any:
    total = given.x if given.residual is None else given.x + given.residual
    y = native.row_norm(call, activation, given._replace(x=total))
    y = in_order(y, call.order) if call.order else y
    return y if given.residual is None else (y, total)


def _can_run_on_shards(call: RowNormCall, given: RowOperands) -> bool:
    """Any other mix of DTensors and plain ones is for torch to accept or refuse."""
    shares_parameters = all(p is None or p.dim() == len(call.normalized_shape) for p in (given.weight, given.bias))
    are_sharded = all(tensor is None or distributed.is_dtensor(tensor) for tensor in given)
    return are_sharded and shares_parameters and given.gate is None and not call.order


def _parameter_shape(op: str, given: RowOperands, rank: int, broadcasts: bool) -> tuple[int, ...]:
    """One shape for both parameters, in which they differ along neighbouring dimensions only."""
    x, shape = given.x, list(given.x.shape[-rank:])
    for name, parameter in ("weight", given.weight), ("bias", given.bias):
        if parameter is not None:
            checks.parameter_shape(op, name, x, parameter.shape, rank, broadcasts)
            checks.operands(op, x, parameter.shape, **{name: parameter})
            if list(parameter.shape) != shape:
                shape = list(torch.broadcast_shapes(shape, parameter.shape))
    if varying := rows.varying_dims(x.dim(), shape, rank):
        for d in range(varying[0], varying[-1]):
            shape[d - x.dim()] = x.shape[d]
    return tuple(shape)


def _with_expanded_parameters(call: RowNormCall, shape: tuple[int, ...], given: RowOperands) -> Any:
    def expanded(parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.shape == shape:
            return parameter
        return parameter.to(accumulator(parameter.dtype)).expand(shape)  # its gradient is summed before it is rounded

    given = given._replace(weight=expanded(given.weight), bias=expanded(given.bias))
    return row_norm(call._replace(broadcasts=True), given)


def _kernels_can_write(spec: rows.RowSpec, given: RowOperands) -> bool:
    """Whether they can write the result in the order that is asked for."""
    natural, varying = tuple(range(given.x.dim())), rows.varying_dims(given.x.dim(), spec.parameter_shape, spec.rank)
    if spec.order[-spec.rank :] == natural[-spec.rank :]:
        return spec.order == natural or len(varying) <= 1
    return spec.rank == 1 and not varying and spec.activation is None and given.gate is None and given.residual is None


def _reordered(call: RowNormCall, order: tuple[int, ...], given: RowOperands) -> Tensor:
    y = row_norm(call._replace(order=tuple(range(len(order)))), given)
    return y.new_empty_strided(y.shape, strides_in_order(y.shape, order)).copy_(y)


def _lies_in_order(x: Tensor) -> bool:
    return x.is_contiguous() or (order := memory_order(x.shape, x.stride())) == sorted(order)


def _adding_first(call: RowNormCall, given: RowOperands) -> tuple[Tensor, Tensor]:
    total = given.x + cast(Tensor, given.residual)
    return row_norm(call._replace(exposes_sum=False), given._replace(x=total, residual=None)), total


def _in_plain_torch(path: Path, spec: rows.RowSpec, given: RowOperands) -> Any:
    total = given.x if given.residual is None else given.x + given.residual
    maths = inlined if path is Path.INLINED and not spec.floor else reference
    y = maths.row_norm(total, given.weight, given.bias, given.gate, spec.formula)
    y = in_order(y.to(spec.out_dtype), spec.order)
    return y if given.residual is None else (y, total)


def _spec(call: RowNormCall, given: RowOperands, activation: Activation, backend: str) -> rows.RowSpec:
    op, x, residual, gate = call.op, given.x, given.residual, given.gate
    rank = len(checks.trailing_shape(op, x, call.normalized_shape))
    checks.operands(op, x, x.shape, residual=residual, gate=gate)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if (out_dtype := call.out_dtype) is None:
        out_dtype = native.autocast_dtype(x, dtype) if call.centers or compat.CUDA_AUTOCASTS_RMS_NORM else dtype
        out_dtype = out_dtype if gate is None else torch.promote_types(out_dtype, gate.dtype)
    return rows.RowSpec(
        op=op,
        center=call.centers,
        rank=rank,
        parameter_shape=_parameter_shape(op, given, rank, call.broadcasts),
        order=layouts.of_row_norm(call, x),
        eps=torch.finfo(accumulator(dtype)).eps
        if call.eps is None and not call.centers
        else checks.epsilon(op, call.eps),
        weight_offset=checks.number(op, "weight_offset", call.weight_offset),
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=out_dtype,
        backend=backend,
        floor=call.least_length and call.least_length / max(1, x.shape[-1]) ** 0.5,
    )


def _recomputed(call: RowNormCall, given: RowOperands) -> Any:
    with compat.recomputed_by_the_partitioner():
        return _plan_once(call, given)(given)


def _plan(call: RowNormCall, given: RowOperands) -> Run:
    if not (dispatch.is_recomputed_by_a_compiler(given.x) and given.x.dim() and compat.surely(given.x.shape[-1] > 1)):
        return _plan_once(call, given)
    return partial(_recomputed if given.residual is None else _adding_first, call)


def _plan_once(call: RowNormCall, given: RowOperands) -> Run:
    checks.out_dtype(call.op, call.out_dtype)
    activation, x = checks.activation(call.op, call.activation, call.negative_slope), given.x
    path, backend, _ = dispatch.route(call.op, given)
    if path is Path.TORCH:
        if _can_run_on_shards(call, given):
            return partial(distributed.on_local_rows, partial(row_norm, call), len(call.normalized_shape))
        return partial(_by_torch, call, activation)
    spec = _spec(call, given, activation, backend)
    if path in (Path.INLINED, Path.REFERENCE):
        return partial(_in_plain_torch, path, spec)
    if any(p is not None and p.shape != spec.parameter_shape for p in (given.weight, given.bias)):
        return partial(_with_expanded_parameters, call, spec.parameter_shape)
    natural = tuple(range(x.dim()))
    # torch's sum follows the layout of its addends, and the kernels' is contiguous.
    if given.residual is not None and (spec.order != natural or not _lies_in_order(x)):
        return partial(_adding_first, call)
    if not _kernels_can_write(spec, given):
        return partial(_reordered, call, spec.order)
    if call.exposes_sum and wants_grad(x, given.residual):
        return rows.plan_with_exposed_sum(given, spec) if path is Path.KERNELS else partial(_adding_first, call)
    return rows.OPERATION.plan(path, given, spec)


row_norm = traced.FUNCTIONS[RowNormCall] = planned(_plan, is_a_node=True)

"""Plans LayerNorm and RMSNorm on the row passes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, RowOperands
from fusednorm.kernels.layout import accumulator, has_whole_rows, in_order
from fusednorm.ops import checks, dispatch, distributed, inlined, native, reference, rows
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.define import wants_grad
from fusednorm.ops.dispatch import Path


class Extras(NamedTuple):
    activation: str | None = None
    negative_slope: float = 0.01
    broadcasts: bool = False  # whether a parameter may have size 1 where the input does not
    order: tuple[int, ...] = ()  # of the result's dimensions in memory, if it is not to be contiguous
    exposes_sum: bool = False  # whether the gradient of x + residual must hold the norm's share too


NO_EXTRAS = Extras()
# op, normalized_shape, eps, weight_offset, out_dtype and the extras. A named tuple would slow every call.
Options = tuple[str, Sequence[int], float | None, float, torch.dtype | None, Extras]


def modulated(
    weight: Tensor | None, weight_offset: float, bias: Tensor | None,
    scale: Tensor | None, scale_offset: float, shift: Tensor | None,
) -> tuple[Tensor | None, float, Tensor | None]:  # fmt: skip
    """The weight, offset and bias that do what `(x̂ * weight + bias) * scale + shift` does, each with its offset."""

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(tensor.dtype))

    if scale is not None and bias is not None:
        bias = wide(bias) * (wide(scale) + scale_offset)
    if scale is not None and weight is not None:
        weight, weight_offset = (wide(weight) + weight_offset) * (wide(scale) + scale_offset), 0.0
    elif scale is not None:
        weight, weight_offset = scale, scale_offset
    if shift is not None:
        bias = shift if bias is None else wide(bias) + wide(shift)
    return weight, weight_offset, bias


def moved_last(tensor: Any, dim: int, dims: int) -> Any:
    """An operand that broadcasts to `dims` dimensions, with `dim` of those moved to the end."""
    if tensor is None or tensor.dim() > dims:  # a later check names it
        return tensor
    return (tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]).movedim(dim, -1)


def _centers(op: str) -> bool:
    return op.endswith("layer_norm")


def _plan_for_torch(options: Options, given: RowOperands, activation: Activation) -> Run:
    op, normalized_shape, eps, weight_offset, out_dtype, extras = options

    def by_torch(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, gate = operands
        total = x if residual is None else x + residual
        y = native.row_norm(
            total, normalized_shape, weight, bias, gate, eps, _centers(op), weight_offset, activation, out_dtype
        )
        return in_order(y, extras.order) if extras.order else y, total, None

    def by_shard(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, _ = operands
        y, total = distributed.on_local_rows(
            lambda *shards: row_norm(options, *shards, None), len(normalized_shape), x, residual, weight, bias
        )
        return y, total, None

    # Any other mix of DTensors and plain ones is for torch to accept or refuse.
    if not all(tensor is None or distributed.is_dtensor(tensor) for tensor in given) or given.gate is not None:
        return by_torch
    shares_parameters = all(p is None or p.dim() == len(normalized_shape) for p in (given.weight, given.bias))
    return by_shard if shares_parameters and not extras.order else by_torch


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


def _expanding(options: Options, shape: tuple[int, ...]) -> Run:
    def expanded(parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.shape == shape:
            return parameter
        return parameter.to(accumulator(parameter.dtype)).expand(shape)  # its gradient is summed before it is rounded

    options = (*options[:-1], Extras(*options[-1][:2], True, *options[-1][3:]))
    return lambda x, residual, weight, bias, gate: row_norm(
        options, x, residual, expanded(weight), expanded(bias), gate
    )


def _kernels_can_write(spec: rows.RowSpec, given: RowOperands) -> bool:
    """Whether they can write the result in the order that is asked for."""
    natural, varying = tuple(range(given.x.dim())), rows.varying_dims(given.x.dim(), spec.parameter_shape, spec.rank)
    if spec.order[-spec.rank :] == natural[-spec.rank :]:
        return spec.order == natural or len(varying) <= 1
    return spec.rank == 1 and not varying and spec.activation is None and given.gate is None and given.residual is None


def _reordering(options: Options) -> Run:
    activation, negative_slope, broadcasts, order, exposes_sum = options[-1]
    contiguous = (*options[:-1], Extras(activation, negative_slope, broadcasts, (), exposes_sum))

    def run(*operands: Tensor | None) -> Sequence[Any]:
        y, total, _ = row_norm(contiguous, *operands)
        return in_order(y, order), total, None

    return run


def _adding_first(options: Options) -> Run:
    def run(x: Tensor, residual: Tensor, *others: Tensor | None) -> Sequence[Any]:
        total = x + residual
        return row_norm((*options[:-1], options[-1]._replace(exposes_sum=False)), total, None, *others)[0], total, None

    return run


def _plan(
    options: Options,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
) -> Run:
    op, normalized_shape, eps, weight_offset, out_dtype, extras = options
    extras = Extras(*extras)  # a graph holds it as a plain tuple
    options = (op, normalized_shape, eps, weight_offset, out_dtype, extras)
    checks.tensors(op, x, residual=residual, weight=weight, bias=bias, gate=gate)
    checks.out_dtype(op, out_dtype)
    activation = checks.activation(op, extras.activation, extras.negative_slope)
    given = RowOperands(x, residual, weight, bias, gate)
    path, backend, _ = dispatch.route(op, *given)
    if path is Path.TORCH:
        return _plan_for_torch(options, given, activation)
    rank, center = len(checks.trailing_shape(op, x, normalized_shape)), _centers(op)
    checks.operands(op, x, x.shape, residual=residual, gate=gate)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if out_dtype is None:
        out_dtype = native.autocast_dtype(x, dtype) if center or compat.CUDA_AUTOCASTS_RMS_NORM else dtype
        out_dtype = out_dtype if gate is None else torch.promote_types(out_dtype, gate.dtype)
    spec = rows.RowSpec(
        op=op,
        center=center,
        rank=rank,
        parameter_shape=_parameter_shape(op, given, rank, extras.broadcasts),
        order=extras.order or tuple(range(x.dim())),
        eps=torch.finfo(accumulator(dtype)).eps if eps is None and not center else checks.epsilon(op, eps),
        weight_offset=checks.number(op, "weight_offset", weight_offset),
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=out_dtype,
        backend=backend,
    )

    def in_plain_torch(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, gate = operands
        total = x if residual is None else in_order(x + residual, spec.order)
        y = (inlined if path is Path.INLINED else reference).row_norm(total, weight, bias, gate, spec.formula)
        return in_order(y.to(spec.out_dtype), spec.order), total, None

    if path in (Path.INLINED, Path.REFERENCE):
        return in_plain_torch
    if any(parameter is not None and parameter.shape != spec.parameter_shape for parameter in (weight, bias)):
        return _expanding(options, spec.parameter_shape)
    if extras.order and not _kernels_can_write(spec, given):
        return _reordering(options)
    gains_from_a_copy = path is Path.KERNELS and residual is None and not extras.order and wants_grad(*given)
    if gains_from_a_copy and not has_whole_rows(x.shape, x.stride(), rank):  # both passes would make one
        return lambda x, *others: row_norm(options, x.contiguous(), *others)
    if extras.exposes_sum and wants_grad(x, residual):
        return rows.plan_with_exposed_sum(given, spec) if path is Path.KERNELS else _adding_first(options)
    return rows.OPERATION.plan(path, given, spec)


# (options, x, residual, weight, bias, gate) -> y, x + residual if there is one, and a value of no use to the caller.
row_norm = planned(_plan, node="row_norm")

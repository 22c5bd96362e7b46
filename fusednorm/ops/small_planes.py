"""Plans GroupNorm on the channel passes or, where planes are small, on the row passes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels.contracts import ChannelOperands, RowOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import channels, checks, dispatch, native, rows
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.define import wants_grad
from fusednorm.ops.dispatch import Path

OP = "group_norm"
# num_groups, eps, activation, negative_slope: as the caller gave them.
Options = tuple[int, float, str | None, float]

# The channel passes keep state for each channel of each sample, which a plane this small does not pay for.
SMALL_PLANE = {"cpu": 64, "triton": 2}
# Repeating the parameters over a plane costs a few more calls, and as much work as a sample.
FEWEST_SAMPLES, FEWEST_ELEMENTS = 16, 2**17
# A row of this many bytes is a third of its statistics. With no backward to come, a few at a time are enough.
SHORT_ROW, PIECES = 4, 4


def _suits_rows(x: Tensor, groups: int, backend: str) -> bool:
    is_large = len(x) >= FEWEST_SAMPLES and x.numel() >= FEWEST_ELEMENTS
    return is_large and groups < x.shape[1] and math.prod(x.shape[2:]) <= SMALL_PLANE[backend] and x.is_contiguous()


def _as_rows(given: ChannelOperands, spec: channels.ChannelSpec) -> Run:
    """Each group of each sample is a row, and each group has parameters of its own."""
    shape, plane = given.x.shape, math.prod(given.x.shape[2:])
    parameters = (spec.groups, shape[1] // spec.groups * plane)
    row_spec = rows.RowSpec(
        OP, True, 1, parameters, (0, 1, 2), spec.eps, 0.0, *spec.applied, spec.out_dtype, spec.backend
    )

    def repeated(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        wide = parameter.to(accumulator(parameter.dtype))  # its gradient is summed before it is rounded
        return wide.unsqueeze(1).expand(-1, plane).contiguous().view(parameters)

    def operands(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> RowOperands:
        return RowOperands(x.view(-1, *parameters), None, repeated(weight), repeated(bias), None)

    def run_in_pieces(x: Tensor, _: None, weight: Tensor | None, bias: Tensor | None) -> Sequence[Any]:
        (samples, *others), y = operands(x, weight, bias), x.new_empty(shape, dtype=spec.out_dtype)
        for piece, place in zip(samples.chunk(PIECES), y.view_as(samples).chunk(PIECES), strict=True):
            place.copy_(rows.forward_alone((row_spec,), piece, *others)[0])
        return y, None

    if not wants_grad(*given) and parameters[1] * given.x.itemsize <= SHORT_ROW:
        return run_in_pieces
    norm = rows.OPERATION.plan(Path.KERNELS, operands(given.x, given.weight, given.bias), row_spec)

    def run(x: Tensor, _: None, weight: Tensor | None, bias: Tensor | None) -> Sequence[Any]:
        return norm(*operands(x, weight, bias))[0].view(shape), None

    return run


def _plan(options: Options, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Run:
    groups, eps, name, negative_slope = options
    checks.tensors(OP, x, weight=weight, bias=bias)
    activation = checks.activation(OP, name, negative_slope)
    path, backend, _ = dispatch.route(OP, x, residual, weight, bias)
    if path is Path.TORCH:
        return lambda x, residual, weight, bias: (
            native.group_norm(x, groups, weight, bias, eps, activation, residual),
            None,
        )
    given = ChannelOperands(x, residual, weight, bias)
    checks.groups(x, groups)
    channels.check_forward(OP, given)
    dtype = native.autocast_dtype(x, x.dtype)
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    spec = channels.ChannelSpec(OP, int(groups), checks.epsilon(OP, eps), *activation, dtype, backend)
    if path in (Path.INLINED, Path.REFERENCE):
        return lambda *operands: channels.in_plain_torch(path, spec, ChannelOperands(*operands))
    if channels.gains_from_a_copy(path, given, spec.groups):
        return lambda x, *others: group_norm(options, x.contiguous(), *others)
    if path is Path.KERNELS and residual is None and _suits_rows(x, spec.groups, backend):
        return _as_rows(given, spec)
    run = channels.OPERATION.plan(path, given, spec)
    return lambda x, residual, weight, bias: run(x, residual, weight, bias, None, None, None)


# (options, x, residual, weight, bias) -> y, and a value of no use to the caller.
group_norm = planned(_plan, node=OP)

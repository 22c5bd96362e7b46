"""GroupNorm of small planes needs no statistics, or runs on the row passes."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import SHORT_GROUP, ChannelOperands, RowNorm, RowOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import row_autograd
from fusednorm.ops.channels import SMALL_PLANE, ChannelSpec
from fusednorm.ops.dispatch import Path
from fusednorm.ops.positional_plans import Plan

# Repeating the parameters over a plane costs a few more calls, and as much work as a sample.
FEWEST_SAMPLES, FEWEST_ELEMENTS = 16, 2**17
SHORT_PLANE = 32


def size_class(shape: tuple[int, ...]) -> tuple[int, bool]:
    """Returns all that the choices here take from the sizes, but for the channels."""
    plane = math.prod(shape[2:])
    if plane > SMALL_PLANE["cpu"]:
        return 0, False
    return plane, _is_large(shape)


def _is_large(shape: tuple[int, ...]) -> bool:
    return shape[0] >= FEWEST_SAMPLES and math.prod(shape) >= FEWEST_ELEMENTS


def need_no_statistics(x: Tensor, spec: ChannelSpec) -> bool:
    """A CPU measures short groups again in less time than it would take to store their statistics."""
    if spec.backend != "cpu" or not spec.groups:
        return False
    plane = math.prod(x.shape[2:])
    # Where a group's values lie side by side, the row passes overtake it sooner.
    most = SHORT_PLANE if spec.order == tuple(range(x.dim())) else SHORT_GROUP
    return all(map(compat.statically_known_true, [plane <= SHORT_PLANE, plane * (x.shape[1] // spec.groups) <= most]))


def suit_rows(operands: ChannelOperands, spec: ChannelSpec) -> bool:
    x = operands.x
    is_plain = operands.residual is None and spec.order == tuple(range(x.dim()))
    is_small = math.prod(x.shape[2:]) <= SMALL_PLANE[spec.backend]
    return is_plain and is_small and 0 < spec.groups < x.shape[1] and _is_large(x.shape)


def _as_rows(shape: tuple[int, int], x: Tensor, weight: Tensor | None, bias: Tensor | None) -> RowOperands:
    def repeated(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        wide = parameter.to(accumulator(parameter.dtype))  # its gradient is summed before it is rounded
        return wide.unsqueeze(1).expand(-1, math.prod(x.shape[2:])).contiguous().view(shape)

    return RowOperands(x.view(-1, *shape), weight=repeated(weight), bias=repeated(bias))


def _on_rows(
    norm: Plan, shape: tuple[int, int], x: Tensor, residual: None, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> Tensor:
    return norm(_as_rows(shape, x, weight, bias)).view(x.shape)


def plan(path: Path, operands: ChannelOperands, spec: ChannelSpec) -> Plan:
    """Each group of each sample is a row, and each group has parameters of its own."""
    x, _, weight, bias, *_ = operands
    shape = (spec.groups, math.prod(x.shape[1:]) // spec.groups)
    row_spec = RowNorm(
        op=spec.op,
        normalized_shape=shape[1:],
        eps=spec.eps,
        out_dtype=spec.out_dtype,
        activation=spec.activation,
        negative_slope=spec.negative_slope,
        order=(0, 1, 2),
        parameter_shape=shape,
        backend=spec.backend,
    )
    return partial(_on_rows, row_autograd.plan(path, row_spec, _as_rows(shape, x, weight, bias)), shape)

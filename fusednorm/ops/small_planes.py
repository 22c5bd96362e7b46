"""GroupNorm of small planes needs no statistics, or runs on the row passes."""

import math
from dataclasses import dataclass

from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import SHORT_GROUP, ChannelNorm, ChannelOperands, RowNorm, RowOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import row_autograd
from fusednorm.ops.dispatch import Path
from fusednorm.ops.plans import Plan

# The channel passes keep state for each channel of each sample, which a plane this small does not pay for.
SMALL_PLANE = {"cpu": 64, "triton": 2}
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


def need_no_statistics(x: Tensor, norm: ChannelNorm) -> bool:
    """A CPU measures short groups again in less time than it would take to store their statistics."""
    if norm.backend != "cpu" or not norm.groups:
        return False
    plane = math.prod(x.shape[2:])
    # Where a group's values lie side by side, the row passes overtake it sooner.
    most = SHORT_PLANE if norm.order == tuple(range(x.dim())) else SHORT_GROUP
    return all(map(compat.statically_known_true, [plane <= SHORT_PLANE, plane * (x.shape[1] // norm.groups) <= most]))


def suit_rows(operands: ChannelOperands, norm: ChannelNorm) -> bool:
    x = operands.x
    is_plain = operands.residual is None and norm.order == tuple(range(x.dim()))
    is_small = math.prod(x.shape[2:]) <= SMALL_PLANE[norm.backend]
    return is_plain and is_small and 0 < norm.groups < x.shape[1] and _is_large(x.shape)


def _as_rows(shape: tuple[int, int], x: Tensor, weight: Tensor | None, bias: Tensor | None) -> RowOperands:
    def repeated(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        wide = parameter.to(accumulator(parameter.dtype))  # its gradient is summed before it is rounded
        return wide.unsqueeze(1).expand(-1, math.prod(x.shape[2:])).contiguous().view(shape)

    return RowOperands(x.view(-1, *shape), weight=repeated(weight), bias=repeated(bias))


@dataclass
class _OnRows(Plan):
    rows: Plan
    shape: tuple[int, int]

    def __call__(self, operands: ChannelOperands) -> Tensor:
        return self.rows(_as_rows(self.shape, operands.x, operands.weight, operands.bias)).view(operands.x.shape)


def plan(path: Path, norm: ChannelNorm, operands: ChannelOperands) -> Plan:
    """Each group of each sample is a row, and each group has parameters of its own."""
    x, _, weight, bias, *_ = operands
    shape = (norm.groups, math.prod(x.shape[1:]) // norm.groups)
    of_rows = RowNorm(
        op=norm.op,
        normalized_shape=shape[1:],
        eps=norm.eps,
        out_dtype=norm.out_dtype,
        activation=norm.activation,
        negative_slope=norm.negative_slope,
        order=(0, 1, 2),
        parameter_shape=shape,
        backend=norm.backend,
    )
    return _OnRows(row_autograd.plan(path, of_rows, _as_rows(shape, x, weight, bias)), shape)

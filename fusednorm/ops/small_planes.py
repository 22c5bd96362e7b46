"""GroupNorm of small planes needs no statistics, or runs on the row passes."""

import math

from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import SHORT_GROUP, ChannelOperands, RowOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import rows
from fusednorm.ops.cache import Run
from fusednorm.ops.channels import SMALL_PLANE, ChannelSpec
from fusednorm.ops.dispatch import Path

# Repeating the parameters over a plane costs a few more calls, and as much work as a sample.
FEWEST_SAMPLES, FEWEST_ELEMENTS = 16, 2**17
SHORT_PLANE = 32


def need_no_statistics(x: Tensor, spec: ChannelSpec) -> bool:
    """A CPU measures short groups again in less time than it would take to store their statistics."""
    if spec.backend != "cpu" or not spec.groups:
        return False
    plane = math.prod(x.shape[2:])
    # Where a group's values lie side by side, the row passes overtake it sooner.
    most = SHORT_PLANE if spec.order == tuple(range(x.dim())) else SHORT_GROUP
    return all(map(compat.always, [plane <= SHORT_PLANE, plane * (x.shape[1] // spec.groups) <= most]))


def suit_rows(given: ChannelOperands, spec: ChannelSpec) -> bool:
    x = given.x
    is_large = len(x) >= FEWEST_SAMPLES and x.numel() >= FEWEST_ELEMENTS
    is_plain = given.residual is None and spec.order == tuple(range(x.dim()))
    return (
        is_large and is_plain and 0 < spec.groups < x.shape[1] and math.prod(x.shape[2:]) <= SMALL_PLANE[spec.backend]
    )


def plan(path: Path, given: ChannelOperands, spec: ChannelSpec) -> Run:
    """Each group of each sample is a row, and each group has parameters of its own."""
    shape, plane = given.x.shape, math.prod(given.x.shape[2:])
    parameters = (spec.groups, shape[1] // spec.groups * plane)
    row_spec = rows.RowSpec(
        spec.op, True, 1, parameters, (0, 1, 2), spec.eps, 0.0, *spec.applied, spec.out_dtype, spec.backend
    )

    def repeated(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        wide = parameter.to(accumulator(parameter.dtype))  # its gradient is summed before it is rounded
        return wide.unsqueeze(1).expand(-1, plane).contiguous().view(parameters)

    def as_rows(given: ChannelOperands) -> RowOperands:
        return RowOperands(given.x.view(-1, *parameters), weight=repeated(given.weight), bias=repeated(given.bias))

    norm = rows.OPERATION.plan(path, as_rows(given), row_spec)
    return lambda given: norm(as_rows(given)).view(shape)

"""Walks the rows of a view, and sums along one."""

from typing import Any

from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, present, shifted, splat
from fusednorm.kernels.cpu.plans import AHEAD, SPAN
from fusednorm.kernels.cpu.strips import Sums, along
from fusednorm.kernels.cpu.vector import Vector, across, full
from fusednorm.kernels.cpu.welford import finite_or_zero
from fusednorm.kernels.layout import Axes


@inlined
def run_at(row: int, last: int, extents: Axes) -> tuple[tuple[int, int, int], int]:
    """A row's place on the three axes, and how many rows before `last` follow on the inner one."""
    rest, inner = divmod(row, extents.inner)
    outer, middle = divmod(rest, extents.middle)
    return (outer, middle, inner), min(extents.inner - inner, last - row)


@inlined
def row_at(pointer: Pointer, place: tuple[int, int, int], strides: Axes) -> Pointer:
    outer, middle, inner = place
    return shifted(pointer, outer * strides.outer + middle * strides.middle + inner * strides.inner)


@inlined
def ahead(width: int, stride: int) -> int:
    """The distance to what is worth prefetching."""
    if width > 4 * SPAN:
        return AHEAD
    return max(width, AHEAD) if stride == width else stride * max(1, AHEAD // width)


@inlined
def gain(weight: Pointer, column: int, live: int, offset: Vector) -> Vector:
    return load(weight, column, live) + offset if present(weight) else full(offset, 1)


@inlined
def shift(bias: Pointer, column: int, live: int) -> Vector:
    return load(bias, column, live) if present(bias) else full(bias, 0)


@inlined
def saved_for(stats: Pointer, row: int, center: int) -> tuple[Vector, ...]:
    if center:
        return splat(stats, 3 * row), splat(stats, 3 * row + 1), splat(stats, 3 * row + 2)
    return splat(stats, row), full(stats, 0), full(stats, 0)


@inlined
def standardized(x: Pointer, at: int, live: int, saved: Any) -> Vector:
    rstd, hi, lo = saved
    return ((load_or(x, at, live, hi) - hi) - lo) * rstd


@inlined
def _carry(totals: Sums, errors: Sums, values: Sums) -> tuple[Sums, Sums]:
    """Kahan's addition, so that error does not grow with the number of spans in a very wide row."""
    first, second = values[0] + finite_or_zero(errors[0]), values[1] + finite_or_zero(errors[1])
    grown = totals[0] + first, totals[1] + second
    return grown, (first - (grown[0] - totals[0]), second - (grown[1] - totals[1]))


def summed_over_row(strip_sums: Any) -> Any:
    def walk(width: int, zero: Vector, *context: Any) -> Sums:
        totals = errors = (zero, zero)
        column = 0
        while True:
            sums = strip_sums(along(column, min(SPAN, width - column)), zero, *context)
            totals, errors = _carry(totals, errors, sums) if column else (sums, errors)
            column += SPAN
            if column >= width:
                return across(totals[0]), across(totals[1])

    return inlined(walk)

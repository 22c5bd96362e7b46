"""Measures many short statistics at once, so that none is stored, and no lane stands idle.

A sample is `outer` rows of `width` columns, and a statistic covers a `run` of adjacent columns. A tile is as many runs
as fit in a table on the stack. Sums go down the columns, and are then pooled, so that each lane has one statistic.
"""

from typing import NamedTuple

from fusednorm.kernels.contracts import SHORT_GROUP
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, put, shifted, splat, stack_allocator, store
from fusednorm.kernels.cpu.plans import AHEAD, cdiv, row_blocks
from fusednorm.kernels.cpu.strips import Strip, down
from fusednorm.kernels.cpu.vector import LANES, Vector, across, any_lane, fma, full, where
from fusednorm.kernels.cpu.welford import (
    centre,
    centred_sums,
    finite_or_zero,
    inverse,
    is_off_centre,
    scale_for,
    second_moment,
)
from fusednorm.kernels.layout import ChannelView

MOST_COLUMNS = SHORT_GROUP
LINE = MOST_COLUMNS + LANES  # one vector to spare, for stores that start between two
# The first four lines have a value for each statistic, and the others one for each column.
CENTRE, TOTAL, SQUARES, SCALE, CENTRES, FIRST, SECOND, SCALES, *SPARE = range(0, 14 * LINE, LINE)
new_table = stack_allocator(14 * LINE)


class Shape(NamedTuple):
    samples: int
    outer: int
    width: int
    run: int
    inner: int  # columns that share a weight
    block: int  # statistics in a tile
    task_samples: int


def shape_of(view: ChannelView) -> tuple[Shape, int, int]:
    """With the number of blocks of samples, and of tasks."""
    run = view.pool * view.inner
    blocks = cdiv(view.channels // view.pool, MOST_COLUMNS // run)
    each, sample_blocks = row_blocks(max(1, view.samples), blocks)
    samples = view.samples if view.numel else 0
    shape = Shape(samples, view.outer, view.channels * view.inner, run, view.inner, MOST_COLUMNS // run, each)
    return shape, sample_blocks, sample_blocks * blocks


@inlined
def locate(task: int, shape: Shape) -> tuple[int, int, int, int]:
    """Its first sample and the one past its last, its first statistic in a sample, and their number."""
    statistics = shape.width // shape.run
    samples, index = divmod(task, (statistics + shape.block - 1) // shape.block)
    first, start = samples * shape.task_samples, index * shape.block
    return first, min(first + shape.task_samples, shape.samples), start, min(shape.block, statistics - start)


@inlined
def strip_at(offset: int, column: int, columns: int, shape: Shape) -> Strip:
    return down(offset + column, min(LANES, columns - column), shape.outer, shape.width)


@inlined
def ahead_of(shape: Shape) -> int:
    return max(AHEAD, shape.outer * shape.width) if shape.width <= MOST_COLUMNS else MOST_COLUMNS


@subroutine
def spread(values: Pointer, count: int, run: int, columns: Pointer) -> None:
    """Repeats each value `run` times."""
    if run == 1:
        for at in range(0, count, LANES):
            store(columns, at, LANES, load(values, at, count - at))
        return
    for index in range(count):
        value, at = splat(values, index), 0
        while at < run:
            store(columns, index * run + at, LANES, value)
            at += LANES


@subroutine
def pool(columns: Pointer, count: int, run: int, values: Pointer) -> None:
    """Adds up each `run` of columns."""
    if run == 1:
        for at in range(0, count, LANES):
            store(values, at, count - at, load(columns, at, LANES))
        return
    for index in range(count):
        total, at = load(columns, index * run, run), LANES
        while at < run:
            total += load(columns, index * run + at, run - at)
            at += LANES
        put(values, index, across(total))


@subroutine
def _take_sums(x: Pointer, count: int, shape: Shape, table: Pointer, is_scaled: bool, wants_squares: bool) -> None:
    columns, zero, ahead = count * shape.run, full(table, 0), ahead_of(shape)
    spread(shifted(table, CENTRE), count, shape.run, shifted(table, CENTRES))
    if is_scaled:
        spread(shifted(table, SCALE), count, shape.run, shifted(table, SCALES))
    for at in range(0, columns, LANES):
        scale = load(table, SCALES + at, LANES) if is_scaled else full(table, 1)
        sums = centred_sums(strip_at(0, at, columns, shape), zero, x, load(table, CENTRES + at, LANES), scale, ahead)
        store(table, FIRST + at, LANES, sums[0])
        store(table, SECOND + at, LANES, sums[1])
    pool(shifted(table, FIRST), count, shape.run, shifted(table, TOTAL))
    if wants_squares:
        pool(shifted(table, SECOND), count, shape.run, shifted(table, SQUARES))


@subroutine
def measure(x: Pointer, count: int, shape: Shape, table: Pointer, eps: float) -> None:
    """Leaves the centres, and the sums around them, in the table."""
    share, one = full(table, 1 / (shape.outer * shape.run)), full(table, 1)
    for index in range(0, count, LANES if shape.run == 1 else 1):
        pivots = load(x, index, count - index) if shape.run == 1 else splat(x, index * shape.run)
        store(table, CENTRE + index, LANES, finite_or_zero(pivots))
    _take_sums(x, count, shape, table, False, False)
    for at in range(0, count, LANES):
        pivots, total = load(table, CENTRE + at, LANES), load(table, TOTAL + at, count - at)
        store(table, CENTRE + at, LANES, centre(pivots, total * share))
    _take_sums(x, count, shape, table, False, True)
    is_doubtful = False
    for at in range(0, count, LANES):
        total, squares = load(table, TOTAL + at, count - at), load_or(table, SQUARES + at, count - at, one)
        scale = scale_for(squares, share, load(table, CENTRE + at, LANES), eps)
        store(table, SCALE + at, LANES, scale)
        is_doubtful |= any_lane(scale != 1) | is_off_centre(total, squares, share)
    if is_doubtful:
        _take_sums(x, count, shape, table, True, True)
        for at in range(0, count, LANES):
            hi, total = load(table, CENTRE + at, LANES), load(table, TOTAL + at, LANES)
            moved = finite_or_zero(fma(total * share, inverse(load(table, SCALE + at, LANES)), hi))
            is_far = total * share * total * 2 > load(table, SQUARES + at, LANES)
            store(table, CENTRE + at, LANES, where(is_far, moved, hi))
        _take_sums(x, count, shape, table, True, True)


@inlined
def state_at(table: Pointer, at: int, live: int, shape: Shape) -> tuple[Vector, ...]:
    """hi, lo, m2 and scale of a vector of statistics that have been measured."""
    total, scale = load(table, TOTAL + at, live), load(table, SCALE + at, LANES)
    lo = total / (shape.outer * shape.run)
    m2 = second_moment(load_or(table, SQUARES + at, live, full(table, 1)), total, lo)
    return load(table, CENTRE + at, LANES), lo * inverse(scale), m2, scale

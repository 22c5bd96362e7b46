"""Walks a channel view tile by tile, the same way for both layouts.

A tile is read as strips. Where channels interleave, a strip is one vector of channels down a few
rows. Otherwise it is part of one channel, whose lanes are pooled afterwards. A table on the stack has
columns of coefficients, with a value for each channel, and of running sums, with a vector for each unit.
"""

from typing import NamedTuple

from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.memory import Pointer, load, put, splat, stack_allocator, store
from fusednorm.kernels.cpu.plans import AHEAD, MOST_UNITS, SLAB_ELEMENTS, Geometry
from fusednorm.kernels.cpu.strips import Strip, along, down
from fusednorm.kernels.cpu.vector import LANES, Vector, across, assume

TABLE_COLUMNS = 7
COLUMN = (MOST_UNITS + 1) * LANES  # one vector to spare, for stores that start between two
new_table = stack_allocator(TABLE_COLUMNS * COLUMN)


class Tile(NamedTuple):
    sample: int
    part: int
    channel: int  # the first of `channels`
    channels: int
    units: int
    offset: int
    rows: int
    row_stride: int
    row_step: int
    span: int
    inner: int
    following: int  # the next task's offset; negative if that simply continues this one's memory


@inlined
def _corner(task: int, geometry: Geometry) -> tuple[int, ...]:
    _, outer, channels, inner, _, rows, block, span, _, parts, _ = geometry
    blocks = (channels + block - 1) // block
    if inner == 1:  # in memory order
        task, block_index = divmod(task, blocks)
        sample, part = divmod(task, parts)
    else:  # a channel's parts together, so that they make a slab
        task, part = divmod(task, parts)
        sample, block_index = divmod(task, blocks)
    row_index, span_index = divmod(part, (inner + span - 1) // span)
    row, channel, start = row_index * rows, block_index * block, span_index * span
    return sample, part, row, channel, start, ((sample * outer + row) * channels + channel) * inner + start


@inlined
def locate(task: int, geometry: Geometry, interleaved: int) -> Tile:
    _, outer, channels, inner, _, rows, block, span, row_step, _, _ = geometry
    assume((inner == 1) == interleaved)
    inner = 1 if interleaved else inner
    sample, part, row, channel, start, offset = _corner(task, geometry)
    width = min(block, channels - channel)
    contiguous = outer == 1 or (block >= channels and span >= inner)
    return Tile(
        sample,
        part,
        channel,
        width,
        (width + LANES - 1) // LANES if inner == 1 else width,
        offset,
        min(rows, outer - row),
        channels * inner,
        row_step,
        min(span, inner - start),
        inner,
        -1 if contiguous else _corner(task + 1, geometry)[5],
    )


@inlined
def ahead_of(tile: Tile, row: int) -> int:
    """The distance from a row's strips to those read next, which are worth prefetching."""
    step = tile.row_step * tile.row_stride
    if tile.following < 0:
        return AHEAD if tile.row_step == 1 else max(AHEAD, step)
    return step if row + tile.row_step < tile.rows else tile.following - tile.offset - row * tile.row_stride


@inlined
def ahead_once_measured(tile: Tile, row: int, geometry: Geometry) -> int:
    """A small, contiguous slab is in cache by now, so memory is free to deliver the next one during the arithmetic."""
    slab = geometry.bundle * tile.inner
    is_in_cache = tile.inner != 1 and geometry.outer == 1 and slab <= 2 * SLAB_ELEMENTS
    return slab if is_in_cache else ahead_of(tile, row)


@inlined
def bundle_at(task: int, geometry: Geometry) -> tuple[int, int]:
    """The range of statistics that a task merges."""
    channels, bundle = geometry.channels, geometry.bundle
    sample, index = divmod(task, (channels + bundle - 1) // bundle)
    first = sample * channels + index * bundle
    return first // geometry.pool, min(first + bundle, (sample + 1) * channels) // geometry.pool


@inlined
def strip_at(tile: Tile, row: int, unit: int) -> Strip:
    offset = tile.offset + row * tile.row_stride
    if tile.inner != 1 and tile.row_step == 1:
        return along(offset + unit * tile.inner, tile.span)
    rows = min(tile.row_step, tile.rows - row)
    if tile.inner == 1:
        return down(offset + unit * LANES, min(LANES, tile.channels - unit * LANES), rows, tile.row_stride)
    return down(offset + unit * tile.inner, tile.span, rows, tile.row_stride)


@inlined
def read(table: Pointer, unit: int, column: int) -> Vector:
    return load(table, column * COLUMN + unit * LANES, LANES)


@inlined
def write(table: Pointer, unit: int, column: int, value: Vector) -> None:
    store(table, column * COLUMN + unit * LANES, LANES, value)


@inlined
def coefficient(table: Pointer, tile: Tile, unit: int, column: int) -> Vector:
    """A unit's lanes, from a column that holds one value for each of the tile's channels."""
    return read(table, unit, column) if tile.inner == 1 else splat(table, column * COLUMN + unit)


@inlined
def set_coefficient(table: Pointer, tile: Tile, unit: int, column: int, value: Vector) -> None:
    if tile.inner == 1:
        write(table, unit, column, value)
    else:
        put(table, column * COLUMN + unit, value)


@inlined
def pool_sums(table: Pointer, tile: Tile, column: int) -> None:
    """From a vector of sums for each unit to one sum for each channel."""
    for unit in range(0 if tile.inner == 1 else tile.units):
        put(table, column * COLUMN + unit, across(read(table, unit, column)))


@inlined
def read_channels(table: Pointer, tile: Tile, start: int, column: int) -> Vector:
    return load(table, column * COLUMN + start, tile.channels - start)


@subroutine
def fill_columns(
    table: Pointer, column: int, planes: int, values: Pointer, plane_size: int, slot: int, count: int, pool: int
) -> None:
    """A column from each plane, for `count` slots, where `pool` adjacent ones share the value at `slot // pool`."""
    at = 0
    if pool == 1:
        while at < count:
            for plane in range(planes):
                store(
                    table,
                    (column + plane) * COLUMN + at,
                    LANES,
                    load(values, plane * plane_size + slot + at, count - at),
                )
            at += LANES
        return
    index, used = divmod(slot, pool)
    while at < count:
        for plane in range(planes):
            store(table, (column + plane) * COLUMN + at, LANES, splat(values, plane * plane_size + index))
        step = min(LANES, pool - used)
        at, used = at + step, used + step
        if used == pool:
            index, used = index + 1, 0

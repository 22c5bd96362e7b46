"""Walks a channel view in memory order, the same way for both layouts.

A tile is read as strips. Where channels interleave, a strip is one vector of channels down a few
rows. Otherwise it is part of one channel, whose lanes are pooled afterwards. What a
strip needs about its channels waits in a table on the stack.
"""

from typing import Any, NamedTuple

from fusednorm.kernels.cpu.memory import Pointer, load, put, splat, stack_allocator, store
from fusednorm.kernels.cpu.plans import MOST_UNITS
from fusednorm.kernels.cpu.strips import Strip, along, down
from fusednorm.kernels.cpu.vector import LANES, Vector, across, full, inlined, lane, subroutine, with_lane

TABLE_COLUMNS = 8
new_table = stack_allocator(MOST_UNITS * TABLE_COLUMNS * LANES)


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
    ahead: int  # the distance to memory worth prefetching


@subroutine
def locate(task: int, geometry: Any) -> Tile:
    outer, channels, inner, rows, block, span, row_step = geometry
    spans = (inner + span - 1) // span
    task, span_index = divmod(task, spans)
    task, block_index = divmod(task, (channels + block - 1) // block)
    sample, row_index = divmod(task, (outer + rows - 1) // rows)
    row, channel, start = row_index * rows, block_index * block, span_index * span
    width = min(block, channels - channel)
    return Tile(
        sample,
        row_index * spans + span_index,
        channel,
        width,
        (width + LANES - 1) // LANES if inner == 1 else width,
        ((sample * outer + row) * channels + channel) * inner + start,
        min(rows, outer - row),
        channels * inner,
        row_step,
        min(span, inner - start),
        inner,
        row_step * channels * inner if row_step > 1 else 1024,
    )


@inlined
def strip_at(tile: Tile, row: int, unit: int) -> Strip:
    offset = tile.offset + row * tile.row_stride
    if tile.row_step == 1:
        return along(offset + unit * tile.inner, tile.span)
    rows = min(tile.row_step, tile.rows - row)
    if tile.inner == 1:
        return down(offset + unit * LANES, min(LANES, tile.channels - unit * LANES), rows, tile.row_stride)
    return down(offset + unit * tile.inner, tile.span, rows, tile.row_stride)


@inlined
def unit_channels(tile: Tile, unit: int) -> tuple[int, int]:
    """The first channel of a unit, and how many it has."""
    if tile.inner == 1:
        return tile.channel + unit * LANES, min(LANES, tile.channels - unit * LANES)
    return tile.channel + unit, 1


@inlined
def pooled(tile: Tile, sums: Vector) -> Vector:
    return sums if tile.inner == 1 else across(sums)


@inlined
def read(table: Pointer, unit: int, column: int) -> Vector:
    return load(table, (unit * TABLE_COLUMNS + column) * LANES, LANES)


@inlined
def write(table: Pointer, unit: int, column: int, value: Vector) -> None:
    store(table, (unit * TABLE_COLUMNS + column) * LANES, LANES, value)


@subroutine
def _load_repeated(values: Pointer, base: int, slot: int, count: int, pool: int) -> Vector:
    index, used = divmod(slot, pool)
    result = splat(values, base + index)
    for i in range(1, count):
        used += 1
        if used == pool:
            index, used = index + 1, 0
        result = with_lane(result, i, lane(splat(values, base + index), 0))
    return result


@inlined
def load_unit(values: Pointer, base: int, slot: int, count: int, pool: int) -> Vector:
    """Each lane's value, where `pool` adjacent slots share the one at `base + slot // pool`."""
    if pool > 1:
        return _load_repeated(values, base, slot, count, pool)
    return splat(values, base + slot) if count == 1 else load(values, base + slot, count)


@inlined
def store_unit(values: Pointer, index: int, count: int, value: Vector) -> None:
    if count == 1:
        put(values, index, value)
    else:
        store(values, index, count, value)


@subroutine
def _gather(values: Pointer, index: int, stride: int, count: int) -> Vector:
    result = full(values, 0)
    for i in range(min(count, LANES)):
        result = with_lane(result, i, lane(splat(values, index + i * stride), 0))
    return result


@inlined
def load_strided(values: Pointer, index: int, stride: int, count: int) -> Vector:
    return load(values, index, count) if stride == 1 else _gather(values, index, stride, count)

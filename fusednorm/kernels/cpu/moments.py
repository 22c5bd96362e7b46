"""Partial Welford states of tiles, and their merge."""

from typing import Any

from torch import Tensor

from fusednorm.kernels import COUNT, HI, LO, M2, Report
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, present, rounded, splat, store
from fusednorm.kernels.cpu.plans import SAMPLE, cdiv, tiling
from fusednorm.kernels.cpu.strips import Sums, along
from fusednorm.kernels.cpu.tiles import (
    Tile,
    load_strided,
    locate,
    new_table,
    pooled,
    read,
    store_unit,
    strip_at,
    unit_channels,
    write,
)
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full, inlined, sqrt, subroutine, where
from fusednorm.kernels.cpu.welford import centre, centred_sums, finite_or_zero, is_off_centre, second_moment
from fusednorm.layout import ChannelView, accumulator

CENTRE, SUM, SQUARES = range(3)


@subroutine
def _unit_sums(x: Pointer, tile: Tile, unit: int, rows: int, hi: Vector) -> Sums:
    total = squares = zero = full(x, 0)
    for row in range(0, rows, tile.row_step):
        sums = centred_sums(strip_at(tile, row, unit), zero, x, hi, tile.ahead)
        total, squares = total + sums[0], squares + sums[1]
    return pooled(tile, total), pooled(tile, squares)


@inlined
def _guess(x: Pointer, tile: Tile, unit: int) -> Vector:
    strip = strip_at(tile, 0, unit)
    live = unit_channels(tile, unit)[1]
    pivot = finite_or_zero(load(x, strip.offset, live) if live > 1 else splat(x, strip.offset))
    if tile.row_step == 1:
        count = min(tile.span, SAMPLE, LANES * (1 + (tile.span >> 8)))
        total = across(centred_sums(along(strip.offset, count), full(x, 0), x, pivot, tile.inner)[0])
    else:
        rows = min(tile.rows, tile.row_step * (3 if tile.span < LANES else 1))
        count, total = rows * tile.span, _unit_sums(x, tile, unit, rows, pivot)[0]
    return centre(pivot, total * (1 / count))


def _moments(first: int, last: int, arguments: Any) -> None:
    states, x, slots = arguments[0][:3]
    geometry = arguments[0][3:]
    table, zero = new_table(x), full(x, 0)
    for task in range(first, last):
        tile = locate(task, geometry)
        count = full(x, tile.rows * tile.span)
        share = 1 / count
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                if row == 0:
                    write(table, unit, CENTRE, _guess(x, tile, unit))
                    write(table, unit, SUM, zero)
                    write(table, unit, SQUARES, zero)
                sums = centred_sums(strip_at(tile, row, unit), zero, x, read(table, unit, CENTRE), tile.ahead)
                write(table, unit, SUM, read(table, unit, SUM) + sums[0])
                write(table, unit, SQUARES, read(table, unit, SQUARES) + sums[1])
        for unit in range(tile.units):
            hi = read(table, unit, CENTRE)
            total, squares = pooled(tile, read(table, unit, SUM)), pooled(tile, read(table, unit, SQUARES))
            if is_off_centre(total, squares, share):
                hi = centre(hi, total * share)
                total, squares = _unit_sums(x, tile, unit, tile.rows, hi)
            lo = total / count
            channel, live = unit_channels(tile, unit)
            at = tile.part * 4 * slots + tile.sample * geometry[1] + channel
            store_unit(states, at + COUNT * slots, live, count)
            store_unit(states, at + HI * slots, live, hi)
            store_unit(states, at + LO * slots, live, lo)
            store_unit(states, at + M2 * slots, live, second_moment(squares, total, lo))


@subroutine
def _pool(states: Pointer, parts: int, slots: int, pool: int, statistic: int, live: int) -> tuple[Vector, ...]:
    """Chan's merge of many states at once: count, a pivot, the mean's distance from it, and m2."""
    count = pivot = total = m2 = full(states, 0)
    for part in range(parts):
        for member in range(pool):
            at = part * 4 * slots + statistic * pool + member
            size = load_strided(states, at + COUNT * slots, pool, live)
            hi = load_strided(states, at + HI * slots, pool, live)
            pivot = where(count == 0, hi, pivot)
            count += size
            total = fma(size, (hi - pivot) + load_strided(states, at + LO * slots, pool, live), total)
    shift = where(count > 0, total / count, 0)
    for part in range(parts):
        for member in range(pool):
            at = part * 4 * slots + statistic * pool + member
            hi = load_strided(states, at + HI * slots, pool, live)
            delta = (hi - pivot) + (load_strided(states, at + LO * slots, pool, live) - shift)
            between = load_strided(states, at + COUNT * slots, pool, live) * delta * delta
            m2 += load_strided(states, at + M2 * slots, pool, live) + between
    return count, pivot, shift, m2


@inlined
def _report(out: Pointer, at: int, live: int, value: Vector, blend: int, momentum: float, known: Vector) -> None:
    if present(out):
        if blend:
            old = load(out, at, live)
            value = where(known > 0, old * (1 - momentum) + value * momentum, old)
        store(out, at, live, value)


def _merge(first: int, last: int, arguments: Any) -> None:
    stats, states, mean, spread, parts, slots, pool, root, blend, correction, momentum = arguments[0]
    statistics = slots // pool
    for at in range(first * LANES, last * LANES, LANES):
        live = statistics - at
        count, pivot, shift, m2 = _pool(states, parts, slots, pool, at, live)
        hi = finite_or_zero(rounded(stats, pivot + shift))
        store(stats, COUNT * statistics + at, live, count)
        store(stats, HI * statistics + at, live, hi)
        store(stats, LO * statistics + at, live, (pivot - hi) + shift)
        store(stats, M2 * statistics + at, live, m2)
        freedom = count - correction
        variance = m2 / where(freedom > 0, freedom, 0)
        _report(mean, at, live, pivot + shift, blend, momentum, freedom)
        _report(spread, at, live, sqrt(variance) if root else variance, blend, momentum, freedom)


_launch_moments = Kernel(_moments)
_launch_merge = Kernel(_merge, double=True)


def moments(x: Tensor, view: ChannelView) -> Tensor:
    tasks, parts, geometry = tiling(view)
    slots = view.slots
    states = x.new_empty(parts, 4, slots, dtype=accumulator(x.dtype))
    _launch_moments(tasks, x.numel(), (states, x), (slots, *geometry))
    return states


def merge(states: Tensor, pool: int, report: Report) -> Tensor:
    parts, _, slots = states.shape
    mean, spread, correction, root, momentum, batches = report
    if batches is not None:
        momentum = 1 / float(batches)
    stats = states.new_empty(4, slots // pool)
    _launch_merge(
        cdiv(slots // pool, LANES),
        4 * parts * slots,
        (stats, states, mean, spread),
        (parts, slots, pool, root, momentum is not None),
        (correction, momentum or 0.0),
    )
    return stats

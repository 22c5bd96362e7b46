"""Partial Welford states of tiles, and their merge."""

from typing import Any

from torch import Tensor

from fusednorm.kernels import COUNT, HI, LO, M2, Report
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, present, rounded, splat, store
from fusednorm.kernels.cpu.plans import cdiv, tiling
from fusednorm.kernels.cpu.tiles import (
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
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, inlined, sqrt, subroutine, where
from fusednorm.kernels.cpu.welford import centre, centred_sums, finite_or_zero, second_moment, shifted_sum
from fusednorm.layout import ChannelView, accumulator

CENTRE, SUM, SQUARES = range(3)


def _moments(first: int, last: int, arguments: Any) -> None:
    states, x, slots = arguments[0][:3]
    geometry = arguments[0][3:]
    table, zero = new_table(x), full(x, 0)
    for task in range(first, last):
        tile = locate(task, geometry)
        count = full(x, tile.rows * tile.span)
        share = 1 / count
        for unit in range(tile.units):
            strip = strip_at(tile, 0, unit)
            pivot = load(x, strip.offset, strip.live) if tile.inner == 1 else splat(x, strip.offset)
            write(table, unit, CENTRE, finite_or_zero(pivot))
            write(table, unit, SUM, zero)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                total = shifted_sum(x, strip_at(tile, row, unit), read(table, unit, CENTRE))
                write(table, unit, SUM, read(table, unit, SUM) + total)
        for unit in range(tile.units):
            write(table, unit, CENTRE, centre(read(table, unit, CENTRE), pooled(tile, read(table, unit, SUM)) * share))
            write(table, unit, SUM, zero)
            write(table, unit, SQUARES, zero)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                total, squares = centred_sums(x, strip_at(tile, row, unit), read(table, unit, CENTRE))
                write(table, unit, SUM, read(table, unit, SUM) + total)
                write(table, unit, SQUARES, read(table, unit, SQUARES) + squares)
        for unit in range(tile.units):
            total, squares = pooled(tile, read(table, unit, SUM)), pooled(tile, read(table, unit, SQUARES))
            lo = total / count
            channel, live = unit_channels(tile, unit)
            at = tile.part * 4 * slots + tile.sample * geometry[1] + channel
            store_unit(states, at + COUNT * slots, live, count)
            store_unit(states, at + HI * slots, live, read(table, unit, CENTRE))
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
    states = x.new_empty((parts, 4, slots), dtype=accumulator(x.dtype))
    _launch_moments(tasks, x.numel(), (states, x), (slots, *geometry))
    return states


def merge(states: Tensor, pool: int, report: Report) -> Tensor:
    parts, _, slots = states.shape
    mean, spread, correction, root, momentum, batches = report
    if batches is not None:
        momentum = 1 / float(batches)
    stats = states.new_empty((4, slots // pool))
    _launch_merge(
        cdiv(slots // pool, LANES),
        4 * parts * slots,
        (stats, states, mean, spread),
        (parts, slots, pool, root, momentum is not None),
        (correction, momentum or 0.0),
    )
    return stats

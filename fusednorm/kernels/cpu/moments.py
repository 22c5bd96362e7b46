"""Partial Welford states of tiles, and their merge."""

from typing import Any

from fusednorm.kernels.contracts import COUNT, HI, LO, M2, SCALE, STATE_PLANES
from fusednorm.kernels.cpu.build import in_double
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, present, rounded, splat, store
from fusednorm.kernels.cpu.plans import SAMPLE, Geometry
from fusednorm.kernels.cpu.strips import Sums, along
from fusednorm.kernels.cpu.tiles import (
    COLUMN,
    Tile,
    ahead_of,
    bundle_at,
    coefficient,
    locate,
    new_table,
    pool_sums,
    read,
    read_channels,
    set_coefficient,
    strip_at,
    write,
)
from fusednorm.kernels.cpu.vector import LANES, Vector, across, any_lane, copysign, fma, full, sqrt, where
from fusednorm.kernels.cpu.welford import (
    at_most,
    centre,
    centred_sums,
    finite_or_zero,
    inverse,
    is_off_centre,
    scale_for,
    second_moment,
)

CENTRE, SUM, SQUARES, SCALES = range(4)


@subroutine
def _unit_sums(x: Pointer, tile: Tile, unit: int, rows: int, hi: Vector, scale: Vector) -> Sums:
    total = squares = zero = full(x, 0)
    for row in range(0, rows, tile.row_step):
        sums = centred_sums(strip_at(tile, row, unit), zero, x, hi, scale, ahead_of(tile, row))
        total, squares = total + sums[0], squares + sums[1]
    return (total, squares) if tile.inner == 1 else (across(total), across(squares))


@inlined
def _guess(x: Pointer, tile: Tile, unit: int) -> Vector:
    strip = strip_at(tile, 0, unit)
    live = tile.channels - unit * LANES
    pivot = finite_or_zero(load(x, strip.offset, live) if tile.inner == 1 else splat(x, strip.offset))
    if tile.inner != 1 and tile.row_step == 1:
        count = min(tile.span, SAMPLE, LANES + (tile.span >> 9) * LANES)
        next_tile = tile.units * tile.span if tile.following < 0 else tile.following - tile.offset
        total = across(centred_sums(along(strip.offset, count), full(x, 0), x, pivot, full(x, 1), next_tile)[0])
    else:
        rows = min(tile.rows, tile.row_step * (5 if tile.inner == 1 else 3 if tile.span < LANES else 1))
        count, total = rows * tile.span, _unit_sums(x, tile, unit, rows, pivot, full(x, 1))[0]
    return centre(pivot, total * (1 / count))


@subroutine
def _revise(x: Pointer, tile: Tile, table: Pointer, share: Vector, eps: float) -> None:
    """Take again those sums that left the range, or whose centre was far from the mean."""
    for unit in range(tile.units):
        hi, total = coefficient(table, tile, unit, CENTRE), coefficient(table, tile, unit, SUM)
        squares = coefficient(table, tile, unit, SQUARES)
        scale = scale_for(squares, share, hi, eps)
        is_scaled = any_lane(scale != 1)
        if is_scaled:
            total, squares = _unit_sums(x, tile, unit, tile.rows, hi, scale)
        if is_off_centre(total, squares, share):
            hi = finite_or_zero(fma(total * share, inverse(scale), hi)) if is_scaled else centre(hi, total * share)
            total, squares = _unit_sums(x, tile, unit, tile.rows, hi, scale)
        for column, value in (CENTRE, hi), (SUM, total), (SQUARES, squares), (SCALES, scale):
            set_coefficient(table, tile, unit, column, value)


def tile_states(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    x, states, geometry = call.x, call.states, call.geometry
    slots = geometry.samples * geometry.channels
    table, zero, one = new_table(x), full(x, 0), full(x, 1)
    for task in range(first, last):
        tile = locate(task, geometry, call.interleaved)
        count = full(x, tile.rows * tile.span)
        share = 1 / count
        # Short loops over the units, one for each step: a short row's steps would otherwise wait on each other.
        for unit in range(tile.units):
            set_coefficient(table, tile, unit, CENTRE, _guess(x, tile, unit))
            write(table, unit, SUM, zero)
            write(table, unit, SQUARES, zero)
            write(table, unit, SCALES, one)
        for row in range(0, tile.rows, tile.row_step):
            ahead = ahead_of(tile, row)
            for unit in range(tile.units):
                sums = centred_sums(
                    strip_at(tile, row, unit), zero, x, coefficient(table, tile, unit, CENTRE), one, ahead
                )
                write(table, unit, SUM, read(table, unit, SUM) + sums[0])
                write(table, unit, SQUARES, read(table, unit, SQUARES) + sums[1])
        pool_sums(table, tile, SUM)
        pool_sums(table, tile, SQUARES)
        for start in range(0, tile.channels, LANES):
            squares = load_or(table, SQUARES * COLUMN + start, tile.channels - start, one)
            scale = scale_for(squares, share, read_channels(table, tile, start, CENTRE), call.eps)
            if any_lane(scale != 1) or is_off_centre(read_channels(table, tile, start, SUM), squares, share):
                _revise(x, tile, table, share, call.eps)
                break
        for start in range(0, tile.channels, LANES):
            total = read_channels(table, tile, start, SUM)
            lo, live = total / count, tile.channels - start
            at = tile.part * STATE_PLANES * slots + tile.sample * geometry.channels + tile.channel + start
            store(states, at + COUNT * slots, live, count)
            store(states, at + HI * slots, live, read_channels(table, tile, start, CENTRE))
            scale = read_channels(table, tile, start, SCALES)
            store(states, at + LO * slots, live, lo * inverse(scale))
            store(states, at + SCALE * slots, live, scale)
            store(states, at + M2 * slots, live, second_moment(read_channels(table, tile, start, SQUARES), total, lo))


@inlined
def _pool(states: Pointer, geometry: Geometry, statistic: int, live: int) -> tuple[Vector, ...]:
    """Chan's merge of many states at once: count, a pivot, the mean's distance from it, and m2.

    Lanes are `live` statistics; or the channels of one group, which are then added up.
    """
    slots, pool = geometry.samples * geometry.channels, geometry.pool
    width, grouped = max(pool, live), pool > 1
    count = pivot = total = m2 = full(states, 0)
    for part in range(geometry.parts):
        for member in range(0, pool, LANES):
            at, lanes = part * STATE_PLANES * slots + statistic * pool + member, width - member
            size, hi = load(states, at + COUNT * slots, lanes), load(states, at + HI * slots, lanes)
            pivot = splat(states, statistic * pool + HI * slots) if grouped else where(count == 0, hi, pivot)
            count += size
            total = fma(size, (hi - pivot) + load(states, at + LO * slots, lanes), total)
    if grouped:
        count, total = across(count), across(total)
    shift = where(count > 0, total / count, 0)
    for part in range(geometry.parts):
        for member in range(0, pool, LANES):
            at, lanes = part * STATE_PLANES * slots + statistic * pool + member, width - member
            delta = (load(states, at + HI * slots, lanes) - pivot) + (load(states, at + LO * slots, lanes) - shift)
            unit = inverse(load(states, at + SCALE * slots, lanes))
            m2 += (
                load(states, at + M2 * slots, lanes) * unit * unit
                + load(states, at + COUNT * slots, lanes) * delta * delta
            )
    return count, pivot, shift, across(m2) if grouped else m2


@inlined
def _report(out: Pointer, at: int, live: int, value: Vector, blend: int, rate: Vector, known: Vector) -> None:
    if present(out):
        if blend:
            old = load(out, at, live)
            value = where(known > 0, old * (1 - rate) + value * rate, old)
        store(out, at, live, value)


@in_double
def merge_states(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    stats, geometry = call.stats, call.geometry
    statistics = geometry.samples * geometry.channels // geometry.pool
    step = LANES if geometry.pool == 1 else 1
    is_cumulative = present(call.batches) and not call.counts
    rate = 1 / splat(call.batches, 0) if is_cumulative else full(stats, call.momentum)
    for task in range(first, last):
        if task == 0 and present(call.batches) and call.counts:
            store(call.batches, 0, 1, splat(call.batches, 0) + 1)
        at, end = bundle_at(task, geometry)
        while at < end:
            live = min(step, end - at)
            count, pivot, shift, m2 = _pool(call.states, geometry, at, live)
            # As in `centre`, bits far below the spread would bias every x - hi, and with them the weight's gradient.
            grid = rounded(stats, copysign(finite_or_zero(at_most(sqrt(m2 / count), 1e35)) * 256, pivot + shift))
            hi = finite_or_zero(rounded(stats, rounded(stats, (pivot + shift) - grid) + grid))
            store(stats, COUNT * statistics + at, live, count)
            store(stats, HI * statistics + at, live, hi)
            store(stats, LO * statistics + at, live, (pivot - hi) + shift)
            scale = scale_for(m2, 1 / count, hi, call.eps)
            store(stats, M2 * statistics + at, live, m2 * scale * scale)
            store(stats, SCALE * statistics + at, live, scale)
            freedom = count - call.correction
            variance = m2 / where(freedom > 0, freedom, 0)
            _report(call.mean, at, live, pivot + shift, call.blend, rate, freedom)
            _report(call.spread, at, live, sqrt(variance) if call.root else variance, call.blend, rate, freedom)
            at += step


def copy_running(first: int, last: int, arguments: Any) -> None:
    """Make a merged state of a running mean and variance."""
    call = arguments[0]
    stats, channels = call.stats, call.geometry.channels
    for at in range(first * LANES, last * LANES, LANES):
        live = channels - at
        store(stats, COUNT * channels + at, live, full(stats, 1))
        store(stats, SCALE * channels + at, live, full(stats, 1))
        store(stats, HI * channels + at, live, load(call.mean, at, live))
        store(stats, LO * channels + at, live, full(stats, 0))
        store(stats, M2 * channels + at, live, load(call.spread, at, live))

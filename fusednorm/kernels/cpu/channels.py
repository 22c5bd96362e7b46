"""Kernels that normalise by channel statistics, forward and backward."""

from typing import Any

from fusednorm.kernels.contracts import COUNT, HI, LO, M2, SCALE, STATE_PLANES
from fusednorm.kernels.cpu.activations import NONE, RELU, activate, through_activation
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, null, only_if, prefetch, present, store
from fusednorm.kernels.cpu.plans import Geometry
from fusednorm.kernels.cpu.strips import Sums, over_strip, summed_over_strip
from fusednorm.kernels.cpu.tiles import (
    Tile,
    ahead_of,
    ahead_once_measured,
    coefficient,
    fill_columns,
    locate,
    new_table,
    pool_sums,
    read,
    read_channels,
    strip_at,
    write,
)
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, sqrt

# The table starts with the planes of the state, and four of them give way to what is made from them.
MEAN_HI, OFFSET, RSTD, GAIN, BIAS, SUM, PRODUCTS = HI, LO, M2, COUNT, SCALE, STATE_PLANES, STATE_PLANES + 1


@subroutine
def fill_table(table: Pointer, tile: Tile, geometry: Geometry, norm: Any, sums: Pointer) -> None:
    """The coefficients of the tile's channels. Given `sums`, also the terms that they add to dx."""
    stats, weight, bias, eps, mean_only = norm
    count, pool = tile.channels, geometry.pool
    slot, statistics = tile.sample * geometry.channels + tile.channel, geometry.samples * geometry.channels // pool
    fill_columns(table, 0, STATE_PLANES, stats, statistics, slot, count, pool)
    if present(sums):
        fill_columns(table, SUM, 2, sums, statistics, slot, count, pool)
    for index in range((count + LANES - 1) // LANES):
        at, live = (slot if mean_only else tile.channel) + index * LANES, count - index * LANES
        population, scale = read(table, index, COUNT), read(table, index, SCALE)
        variance = read(table, index, M2) / population + scale * eps * scale
        rstd = full(stats, 1) if mean_only else scale / sqrt(variance)
        gain, lo = rstd * load(weight, at, live) if present(weight) else rstd, read(table, index, LO) * -1
        write(table, index, RSTD, rstd)
        write(table, index, GAIN, gain)
        # `lo` is well within a standard deviation, so it may join the bias.
        write(table, index, BIAS, fma(lo, gain, load(bias, at, live) if present(bias) else full(stats, 0)))
        write(table, index, OFFSET, lo * rstd)
        if present(sums):
            share = -1 / population
            write(table, index, SUM, read(table, index, SUM) * share * rstd)
            write(table, index, PRODUCTS, read(table, index, PRODUCTS) * share * rstd)


@inlined
def coefficients_of(table: Pointer, tile: Tile, unit: int) -> tuple[Vector, ...]:
    return (
        coefficient(table, tile, unit, MEAN_HI),
        coefficient(table, tile, unit, OFFSET),
        coefficient(table, tile, unit, GAIN),
        coefficient(table, tile, unit, BIAS),
        coefficient(table, tile, unit, RSTD),
    )


@inlined
def centred(at: int, live: int, source: Any, coefficients: Any) -> tuple[Vector, Vector]:
    """x̂, and the activation's argument."""
    x, residual, _, ahead = source
    hi, offset, gain, shift, rstd = coefficients
    prefetch(x, at + ahead)
    d = load_or(x, at, live, hi) - hi
    z = fma(d, gain, shift)
    if present(residual):
        prefetch(residual, at + ahead)
        z += load(residual, at, live)
    return fma(d, rstd, offset), z


@inlined
def _behind_activation(at: int, live: int, source: Any, coefficients: Any, dy: Pointer) -> tuple[Vector, Vector]:
    """x̂, and the gradient of the activation's argument."""
    xhat, z = centred(at, live, source, coefficients)
    if present(source[1]) and source[2][0] == RELU:
        z = load(source[1], at, live)  # the saved result
    prefetch(dy, at + source[3])
    return xhat, through_activation(load(dy, at, live), z, source[2])


@over_strip
def normalize_strip(at: int, live: int, source: Any, coefficients: Any, y: Pointer) -> None:
    prefetch(y, at + source[3])
    store(y, at, live, activate(centred(at, live, source, coefficients)[1], source[2]))


@summed_over_strip
def sum_strip(sums: Sums, at: int, live: int, source: Any, coefficients: Any, dy: Pointer, dresidual: Pointer) -> Sums:
    xhat, g = _behind_activation(at, live, source, coefficients, dy)
    if present(source[1]) and present(dresidual):
        prefetch(dresidual, at + source[3])
        store(dresidual, at, live, g)
    return sums[0] + g, fma(g, xhat, sums[1])


@over_strip
def grad_strip(at: int, live: int, source: Any, coefficients: Any, dy: Pointer, dx: Pointer, terms: Any) -> None:
    xhat, g = _behind_activation(at, live, source, coefficients, dy)
    constant, slope = terms
    prefetch(dx, at + source[3])
    store(dx, at, live, fma(g, coefficients[2], fma(xhat, slope, constant)))


@over_strip
def _frozen_grad_strip(at: int, live: int, source: Any, coefficients: Any, dy: Pointer, dx: Pointer) -> None:
    """x̂ plays no part, and an inf in it must not become a NaN."""
    prefetch(dx, at + source[3])
    store(dx, at, live, _behind_activation(at, live, source, coefficients, dy)[1] * coefficients[2])


def normalize(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    table, residual = new_table(call.x), only_if(call.has_residual, call.residual)
    for task in range(first, last):
        tile = locate(task, call.geometry, call.interleaved)
        fill_table(
            table, tile, call.geometry, (call.stats, call.weight, call.bias, call.eps, call.mean_only), null(call.stats)
        )
        for row in range(0, tile.rows, tile.row_step):
            ahead = ahead_once_measured(tile, row, call.geometry)
            source = (call.x, residual, (call.activation, call.negative_slope), ahead)
            for unit in range(tile.units):
                normalize_strip(strip_at(tile, row, unit), source, coefficients_of(table, tile, unit), call.y)


def grad_sums(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    geometry, partials = call.geometry, call.partials
    slots = geometry.samples * geometry.channels
    table, zero, residual = new_table(call.x), full(call.x, 0), only_if(call.has_residual, call.residual)
    for task in range(first, last):
        tile = locate(task, geometry, call.interleaved)
        fill_table(
            table, tile, geometry, (call.stats, call.weight, call.bias, call.eps, call.mean_only), null(call.stats)
        )
        for unit in range(tile.units):
            write(table, unit, SUM, zero)
            write(table, unit, PRODUCTS, zero)
        for row in range(0, tile.rows, tile.row_step):
            source = (call.x, residual, (call.activation, call.negative_slope), ahead_of(tile, row))
            for unit in range(tile.units):
                strip, coefficients = strip_at(tile, row, unit), coefficients_of(table, tile, unit)
                sums = sum_strip(strip, zero, source, coefficients, call.dy, call.dresidual)
                write(table, unit, SUM, read(table, unit, SUM) + sums[0])
                write(table, unit, PRODUCTS, read(table, unit, PRODUCTS) + sums[1])
        pool_sums(table, tile, SUM)
        pool_sums(table, tile, PRODUCTS)
        for start in range(0, tile.channels, LANES):
            at, live = tile.part * slots + tile.sample * geometry.channels + tile.channel + start, tile.channels - start
            store(partials, at, live, read_channels(table, tile, start, SUM))
            store(partials, geometry.parts * slots + at, live, read_channels(table, tile, start, PRODUCTS))


def grad_input(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    sums = null(call.sums) if call.frozen else call.sums
    residual = only_if(call.has_residual and not call.gated, call.residual)
    activation = NONE if call.gated else call.activation
    table = new_table(call.x)
    for task in range(first, last):
        tile = locate(task, call.geometry, call.interleaved)
        fill_table(table, tile, call.geometry, (call.stats, call.weight, call.bias, call.eps, call.mean_only), sums)
        for row in range(0, tile.rows, tile.row_step):
            source = (call.x, residual, (activation, call.negative_slope), ahead_of(tile, row))
            for unit in range(tile.units):
                strip, coefficients = strip_at(tile, row, unit), coefficients_of(table, tile, unit)
                terms = coefficient(table, tile, unit, SUM), coefficient(table, tile, unit, PRODUCTS)
                if not call.frozen:
                    grad_strip(strip, source, coefficients, call.g, call.dx, terms)
                else:
                    _frozen_grad_strip(strip, source, coefficients, call.g, call.dx)

"""Normalisation by channel statistics, forward and backward."""

from typing import Any

from torch import Tensor

from fusednorm.kernels import ACTIVATIONS, COUNT, HI, LO, M2, ChannelNorm
from fusednorm.kernels.cpu.activations import NONE, activate, through_activation
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, prefetch, present, store
from fusednorm.kernels.cpu.partials import finish
from fusednorm.kernels.cpu.plans import RUN, tiling
from fusednorm.kernels.cpu.tiles import (
    Tile,
    load_unit,
    locate,
    new_table,
    pooled,
    read,
    store_unit,
    strip_at,
    unit_channels,
    write,
)
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, inlined, sqrt, subroutine

MEAN_HI, MEAN_LO, RSTD, SCALE, BIAS, SUM, PRODUCTS = range(7)
ONLY_CENTRE = -1.0  # in place of eps


@subroutine
def _fill(table: Pointer, tile: Tile, stats: Pointer, weight: Pointer, bias: Pointer, sizes: Any, eps: float) -> None:
    statistics, channels, pool = sizes
    for unit in range(tile.units):
        channel, live = unit_channels(tile, unit)
        slot = tile.sample * channels + channel
        if eps == ONLY_CENTRE:
            rstd, channel = full(stats, 1), slot
        else:
            count = load_unit(stats, COUNT * statistics, slot, live, pool)
            rstd = 1 / sqrt(load_unit(stats, M2 * statistics, slot, live, pool) / count + eps)
        write(table, unit, MEAN_HI, load_unit(stats, HI * statistics, slot, live, pool))
        write(table, unit, MEAN_LO, load_unit(stats, LO * statistics, slot, live, pool))
        write(table, unit, RSTD, rstd)
        write(table, unit, SCALE, rstd * load_unit(weight, 0, channel, live, 1) if present(weight) else rstd)
        write(table, unit, BIAS, load_unit(bias, 0, channel, live, 1) if present(bias) else full(stats, 0))


@inlined
def _coefficients(table: Pointer, unit: int) -> tuple[Vector, ...]:
    return read(table, unit, MEAN_HI), read(table, unit, MEAN_LO), read(table, unit, SCALE), read(table, unit, BIAS)


@inlined
def _affine(d: Vector, scale: Vector, bias: Vector, residual: Pointer, at: int, live: int, ahead: int) -> Vector:
    z = fma(d, scale, bias)
    if present(residual):
        prefetch(residual, at + ahead)
        z += load(residual, at, live)
    return z


def _record(first: int, last: int, arguments: Any) -> None:
    stats, mean, variance, channels = arguments[0]
    for at in range(0, channels, LANES):
        live = channels - at
        store(stats, COUNT * channels + at, live, full(stats, 1))
        store(stats, HI * channels + at, live, load(mean, at, live))
        store(stats, LO * channels + at, live, full(stats, 0))
        store(stats, M2 * channels + at, live, load(variance, at, live))


def _normalize(first: int, last: int, arguments: Any) -> None:
    x, stats, weight, bias, residual, y, activation = arguments[0][:7]
    sizes, geometry, eps = arguments[0][7:10], arguments[0][10:16], arguments[0][16]
    table = new_table(x)
    for task in range(first, last):
        tile = locate(task, geometry)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                strip = strip_at(tile, row, unit)
                hi, lo, scale, shift = _coefficients(table, unit)
                for i in range(strip.steps):
                    at, live = strip.offset + i * strip.stride, strip.live - i * strip.shrink
                    prefetch(x, at + strip.ahead)
                    prefetch(y, at + strip.ahead)
                    z = _affine((load(x, at, live) - hi) - lo, scale, shift, residual, at, live, strip.ahead)
                    store(y, at, live, activate(z, activation))


def _grad_sums(first: int, last: int, arguments: Any) -> None:
    x, stats, weight, bias, residual, dy, dresidual, partials, plane, activation = arguments[0][:10]
    sizes, geometry, eps = arguments[0][10:13], arguments[0][13:19], arguments[0][19]
    statistics, channels, pool = sizes
    table, zero = new_table(x), full(x, 0)
    for task in range(first, last):
        tile = locate(task, geometry)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for unit in range(tile.units):
            write(table, unit, SUM, zero)
            write(table, unit, PRODUCTS, zero)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                strip = strip_at(tile, row, unit)
                hi, lo, scale, shift = _coefficients(table, unit)
                for run in range(0, strip.steps, RUN):
                    total = products = zero
                    for i in range(run, min(run + RUN, strip.steps)):
                        at, live = strip.offset + i * strip.stride, strip.live - i * strip.shrink
                        prefetch(x, at + strip.ahead)
                        prefetch(dy, at + strip.ahead)
                        d, g = (load_or(x, at, live, hi) - hi) - lo, load(dy, at, live)
                        if activation != NONE:
                            z = _affine(d, scale, shift, residual, at, live, strip.ahead)
                            g = through_activation(g, z, activation)
                            if present(dresidual):
                                prefetch(dresidual, at + strip.ahead)
                                store(dresidual, at, live, g)
                        total += g
                        products = fma(g, d, products)
                    write(table, unit, SUM, read(table, unit, SUM) + total)
                    write(table, unit, PRODUCTS, read(table, unit, PRODUCTS) + products)
        for unit in range(tile.units):
            channel, live = unit_channels(tile, unit)
            at = tile.part * statistics * pool + tile.sample * channels + channel
            store_unit(partials, at, live, pooled(tile, read(table, unit, SUM)))
            store_unit(partials, plane + at, live, pooled(tile, read(table, unit, PRODUCTS)) * read(table, unit, RSTD))


def _grad_input(first: int, last: int, arguments: Any) -> None:
    x, stats, weight, bias, residual, dy, dx, sums, batch_terms, activation = arguments[0][:10]
    sizes, geometry, eps = arguments[0][10:13], arguments[0][13:19], arguments[0][19]
    statistics, channels, pool = sizes
    table = new_table(x)
    for task in range(first, last):
        tile = locate(task, geometry)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for unit in range(tile.units if batch_terms else 0):
            channel, live = unit_channels(tile, unit)
            slot, rstd = tile.sample * channels + channel, read(table, unit, RSTD)
            share = -1 / load_unit(stats, COUNT * statistics, slot, live, pool)
            write(table, unit, SUM, load_unit(sums, 0, slot, live, pool) * share * rstd)
            write(table, unit, PRODUCTS, load_unit(sums, statistics, slot, live, pool) * share * rstd)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                strip = strip_at(tile, row, unit)
                hi, lo, scale, shift = _coefficients(table, unit)
                rstd, constant, slope = read(table, unit, RSTD), read(table, unit, SUM), read(table, unit, PRODUCTS)
                for i in range(strip.steps):
                    at, live = strip.offset + i * strip.stride, strip.live - i * strip.shrink
                    prefetch(x, at + strip.ahead)
                    prefetch(dy, at + strip.ahead)
                    prefetch(dx, at + strip.ahead)
                    d, g = (load(x, at, live) - hi) - lo, load(dy, at, live)
                    if activation != NONE:
                        g = through_activation(g, _affine(d, scale, shift, residual, at, live, strip.ahead), activation)
                    store(dx, at, live, fma(g, scale, fma(d * rstd, slope, constant)) if batch_terms else g * scale)


_launch_record, _launch_normalize = Kernel(_record), Kernel(_normalize)
_launch_grad_sums, _launch_grad_input = Kernel(_grad_sums), Kernel(_grad_input)


def _launch(kernel: Kernel, norm: ChannelNorm, tensors: tuple[Tensor | None, ...], *integers: int) -> None:
    x, view, stats, eps, weight, bias, residual, activation = norm
    tasks, _, geometry = tiling(view)
    kernel(
        tasks,
        x.numel(),
        (x, stats, weight, bias, residual, *tensors),
        (*integers, ACTIVATIONS.index(activation), view.slots // view.pool, view.channels, view.pool, *geometry),
        (ONLY_CENTRE if eps is None else eps,),
    )


def normalize(norm: ChannelNorm, y: Tensor, running: tuple[Tensor, Tensor] | None = None) -> None:
    if running is not None:
        _launch_record(1, 0, (norm.stats, *running), (norm.view.channels,))
    _launch(_launch_normalize, norm, (y,))


def grad_sums(
    norm: ChannelNorm, dy: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None
) -> Tensor:
    view = norm.view
    parts = tiling(view).parts
    partials = norm.stats.new_empty((2, parts, view.samples, view.channels))
    sums = norm.stats.new_empty((2, view.slots // view.pool))
    _launch(_launch_grad_sums, norm, (dy, dresidual, partials), parts * view.slots)
    finish(partials, dweight, dbias, norm.weight, sums, view.pool)
    return sums


def grad_input(norm: ChannelNorm, dy: Tensor, sums: Tensor | None, dx: Tensor) -> None:
    _launch(_launch_grad_input, norm, (dy, dx, norm.stats if sums is None else sums), sums is not None)

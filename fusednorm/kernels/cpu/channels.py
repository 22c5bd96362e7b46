"""Normalisation by channel statistics, forward and backward."""

from typing import Any

from torch import Tensor

from fusednorm.kernels import ACTIVATIONS, COUNT, HI, LO, M2, ChannelNorm
from fusednorm.kernels.cpu.activations import activate, through_activation
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, prefetch, present, store
from fusednorm.kernels.cpu.pages import prefer_huge_pages
from fusednorm.kernels.cpu.partials import finish
from fusednorm.kernels.cpu.plans import tiling
from fusednorm.kernels.cpu.strips import Sums, over_strip, summed_over_strip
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
def _centred(at: int, live: int, source: Any, coefficients: Any) -> tuple[Vector, Vector]:
    """x less its mean, and the activation's argument."""
    x, residual, _, ahead = source
    hi, lo, scale, shift = coefficients
    prefetch(x, at + ahead)
    d = (load_or(x, at, live, hi) - hi) - lo
    z = fma(d, scale, shift)
    if present(residual):
        prefetch(residual, at + ahead)
        z += load(residual, at, live)
    return d, z


@inlined
def _behind_activation(at: int, live: int, source: Any, coefficients: Any, dy: Pointer) -> tuple[Vector, Vector]:
    """x less its mean, and the gradient of the activation's argument."""
    d, z = _centred(at, live, source, coefficients)
    prefetch(dy, at + source[3])
    return d, through_activation(load(dy, at, live), z, source[2])


@over_strip
def _normalize_strip(at: int, live: int, source: Any, coefficients: Any, y: Pointer) -> None:
    prefetch(y, at + source[3])
    store(y, at, live, activate(_centred(at, live, source, coefficients)[1], source[2]))


@summed_over_strip
def _sum_strip(sums: Sums, at: int, live: int, source: Any, coefficients: Any, dy: Pointer, dresidual: Pointer) -> Sums:
    d, g = _behind_activation(at, live, source, coefficients, dy)
    if present(dresidual):
        prefetch(dresidual, at + source[3])
        store(dresidual, at, live, g)
    return sums[0] + g, fma(g, d, sums[1])


@over_strip
def _grad_strip(
    at: int, live: int, source: Any, coefficients: Any, dy: Pointer, dx: Pointer, sums: Pointer, terms: Any
) -> None:
    d, g = _behind_activation(at, live, source, coefficients, dy)
    rstd, constant, slope = terms
    prefetch(dx, at + source[3])
    store(
        dx, at, live, fma(g, coefficients[2], fma(d * rstd, slope, constant)) if present(sums) else g * coefficients[2]
    )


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
    sizes, geometry, eps = arguments[0][7:10], arguments[0][10:17], arguments[0][17]
    table = new_table(x)
    for task in range(first, last):
        tile = locate(task, geometry)
        source = (x, residual, activation, tile.ahead)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                _normalize_strip(strip_at(tile, row, unit), source, _coefficients(table, unit), y)


def _grad_sums(first: int, last: int, arguments: Any) -> None:
    x, stats, weight, bias, residual, dy, dresidual, partials, activation, plane = arguments[0][:10]
    sizes, geometry, eps = arguments[0][10:13], arguments[0][13:20], arguments[0][20]
    statistics, channels, pool = sizes
    table, zero = new_table(x), full(x, 0)
    for task in range(first, last):
        tile = locate(task, geometry)
        source = (x, residual, activation, tile.ahead)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for unit in range(tile.units):
            write(table, unit, SUM, zero)
            write(table, unit, PRODUCTS, zero)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                sums = _sum_strip(strip_at(tile, row, unit), zero, source, _coefficients(table, unit), dy, dresidual)
                write(table, unit, SUM, read(table, unit, SUM) + sums[0])
                write(table, unit, PRODUCTS, read(table, unit, PRODUCTS) + sums[1])
        for unit in range(tile.units):
            channel, live = unit_channels(tile, unit)
            at = tile.part * statistics * pool + tile.sample * channels + channel
            store_unit(partials, at, live, pooled(tile, read(table, unit, SUM)))
            store_unit(partials, plane + at, live, pooled(tile, read(table, unit, PRODUCTS)) * read(table, unit, RSTD))


def _grad_input(first: int, last: int, arguments: Any) -> None:
    x, stats, weight, bias, residual, dy, dx, sums, activation = arguments[0][:9]
    sizes, geometry, eps = arguments[0][9:12], arguments[0][12:19], arguments[0][19]
    statistics, channels, pool = sizes
    table = new_table(x)
    for task in range(first, last):
        tile = locate(task, geometry)
        source = (x, residual, activation, tile.ahead)
        _fill(table, tile, stats, weight, bias, sizes, eps)
        for unit in range(tile.units if present(sums) else 0):
            channel, live = unit_channels(tile, unit)
            slot, rstd = tile.sample * channels + channel, read(table, unit, RSTD)
            share = -1 / load_unit(stats, COUNT * statistics, slot, live, pool)
            write(table, unit, SUM, load_unit(sums, 0, slot, live, pool) * share * rstd)
            write(table, unit, PRODUCTS, load_unit(sums, statistics, slot, live, pool) * share * rstd)
        for row in range(0, tile.rows, tile.row_step):
            for unit in range(tile.units):
                terms = read(table, unit, RSTD), read(table, unit, SUM), read(table, unit, PRODUCTS)
                _grad_strip(strip_at(tile, row, unit), source, _coefficients(table, unit), dy, dx, sums, terms)


_launch_record, _launch_normalize = Kernel(_record), Kernel(_normalize)
_launch_grad_sums, _launch_grad_input = Kernel(_grad_sums), Kernel(_grad_input)


def _launch(kernel: Kernel, norm: ChannelNorm, tensors: tuple[Tensor | None, ...], *integers: int) -> None:
    x, view, stats, eps, weight, bias, residual, activation = norm
    tasks, _, geometry = tiling(view)
    kernel(
        tasks,
        x.numel(),
        (x, stats, weight, bias, residual, *tensors),
        (ACTIVATIONS.index(activation), *integers, view.slots // view.pool, view.channels, view.pool, *geometry),
        (ONLY_CENTRE if eps is None else eps,),
    )


def normalize(norm: ChannelNorm, y: Tensor, running: tuple[Tensor, Tensor] | None = None) -> None:
    if running is not None:
        _launch_record(1, 0, (norm.stats, *running), (norm.view.channels,))
    prefer_huge_pages(y)
    _launch(_launch_normalize, norm, (y,))


def grad_sums(
    norm: ChannelNorm, dy: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None
) -> Tensor:
    view = norm.view
    parts = tiling(view).parts
    partials = norm.stats.new_empty(2, parts, view.samples, view.channels)
    sums = norm.stats.new_empty(2, view.slots // view.pool)
    prefer_huge_pages(dresidual)
    _launch(_launch_grad_sums, norm, (dy, dresidual, partials), parts * view.slots)
    finish(partials, dweight, dbias, norm.weight, sums, view.pool)
    return sums


def grad_input(norm: ChannelNorm, dy: Tensor, sums: Tensor | None, dx: Tensor) -> None:
    prefer_huge_pages(dx)
    _launch(_launch_grad_input, norm, (dy, dx, sums))

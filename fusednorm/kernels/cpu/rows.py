"""LayerNorm and RMSNorm over contiguous rows. A row is read again from cache, not from memory."""

import math
from typing import Any

from torch import Tensor

from fusednorm.kernels import RowNorm
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, prefetch, present, put, splat, store
from fusednorm.kernels.cpu.pages import prefer_huge_pages
from fusednorm.kernels.cpu.partials import finish
from fusednorm.kernels.cpu.plans import SPAN, cdiv, rows_per_block, sums_by_columns
from fusednorm.kernels.cpu.strips import Sums, along, over_strip, summed_over_strip
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full, inlined, lane
from fusednorm.kernels.cpu.welford import centre, centred_sums, finite_or_zero, is_off_centre, second_moment

COLUMN_BLOCK = 512


@inlined
def _gain(weight: Pointer, column: int, live: int, offset: Vector) -> Vector:
    return load(weight, column, live) + offset if present(weight) else full(offset, 1)


@inlined
def _saved(stats: Pointer, row: int, center: int) -> tuple[Vector, ...]:
    if center:
        return splat(stats, 3 * row), splat(stats, 3 * row + 1), splat(stats, 3 * row + 2)
    return splat(stats, row), full(stats, 0), full(stats, 0)


@inlined
def _standardized(x: Pointer, at: int, live: int, saved: Any) -> Vector:
    rstd, hi, lo = saved
    return ((load_or(x, at, live, hi) - hi) - lo) * rstd


@inlined
def _ahead(width: int) -> int:
    return max(width, 1024) if width <= 4 * SPAN else 1024


@inlined
def _carry(totals: Sums, errors: Sums, values: Sums) -> tuple[Sums, Sums]:
    """Kahan's addition, so that error does not grow with the number of spans in a very wide row."""
    first, second = values[0] + finite_or_zero(errors[0]), values[1] + finite_or_zero(errors[1])
    grown = totals[0] + first, totals[1] + second
    return grown, (first - (grown[0] - totals[0]), second - (grown[1] - totals[1]))


def _summed_over_row(strip_sums: Any) -> Any:
    def walk(start: int, width: int, zero: Vector, *context: Any) -> Sums:
        totals = errors = (zero, zero)
        column = 0
        while True:
            sums = strip_sums(along(start + column, min(SPAN, width - column)), zero, *context)
            totals, errors = _carry(totals, errors, sums) if column else (sums, errors)
            column += SPAN
            if column >= width:
                return across(totals[0]), across(totals[1])

    return inlined(walk)


_centred_row = _summed_over_row(centred_sums)


@over_strip
def _add(at: int, live: int, x: Pointer, residual: Pointer, total: Pointer) -> None:
    prefetch(x, at + 1024)
    prefetch(residual, at + 1024)
    store(total, at, live, load(x, at, live) + load(residual, at, live))


@over_strip
def _write_row(at: int, live: int, start: int, x: Pointer, saved: Any, affine: Any, y: Pointer, ahead: int) -> None:
    weight, offset, bias = affine
    prefetch(x, at + ahead)
    prefetch(y, at + ahead)
    shift = load(bias, at - start, live) if present(bias) else full(x, 0)
    store(y, at, live, fma(_standardized(x, at, live, saved), _gain(weight, at - start, live, offset), shift))


def _forward(first: int, last: int, arguments: Any) -> None:
    source, x, residual, weight, bias, y, stats, center, width, eps, weight_offset = arguments[0]
    zero, share, offset = full(stats, 0), full(stats, 1 / width), full(stats, weight_offset)
    sample = min(width, LANES)
    for row in range(first, last):
        start, hi = row * width, zero
        if present(residual):
            _add(along(start, width), x, residual, source)
        if center:
            pivot = finite_or_zero(splat(source, start))
            hi = centre(pivot, across(load_or(source, start, sample, pivot) - pivot) * (1 / sample))
        for attempt in range(2):
            total, squares = _centred_row(start, width, zero, source, hi, 1024)
            if attempt or not (center and is_off_centre(total, squares, share)):
                break
            hi = centre(hi, total * share)
        total = total if center else zero
        lo = total * share
        variance = lane(fma(second_moment(squares, total, lo), share, eps), 0)
        rstd = full(stats, lane(full(stats, 1), 0) / math.sqrt(variance))
        put(stats, 3 * row if center else row, rstd)
        if center:
            put(stats, 3 * row + 1, hi)
            put(stats, 3 * row + 2, lo)
        _write_row(along(start, width), start, source, (rstd, hi, lo), (weight, offset, bias), y, _ahead(width))


@inlined
def _accumulate(partials: Pointer, at: int, plane: int, live: int, g: Vector, xhat: Vector) -> None:
    store(partials, at, live, load(partials, at, live) + g)
    store(partials, plane + at, live, fma(g, xhat, load(partials, plane + at, live)))


@over_strip
def _clear(at: int, live: int, partials: Pointer, plane: int) -> None:
    store(partials, at, live, full(partials, 0))
    store(partials, plane + at, live, full(partials, 0))


@summed_over_strip
def _gradient_sums(sums: Sums, at: int, live: int, row: Any, partials: Pointer, own: int, plane: int) -> Sums:
    x, dy, weight, offset, start, saved, ahead = row
    prefetch(x, at + ahead)
    xhat, g = _standardized(x, at, live, saved), load(dy, at, live)
    if present(partials):
        _accumulate(partials, own + at - start, plane, live, g, xhat)
    g *= _gain(weight, at - start, live, offset)
    return sums[0] + g, fma(g, xhat, sums[1])


_gradient_row = _summed_over_row(_gradient_sums)


@over_strip
def _write_gradient(
    at: int, live: int, row: Any, terms: Sums, dtotal: Pointer, dx: Pointer, dresidual: Pointer
) -> None:
    x, dy, weight, offset, start, saved, ahead = row
    prefetch(dy, at + ahead)
    prefetch(dx, at + ahead)
    g = load(dy, at, live) * _gain(weight, at - start, live, offset) + terms[0]
    result = fma(_standardized(x, at, live, saved), terms[1], g) * saved[0]
    if present(dtotal):
        prefetch(dtotal, at + ahead)
        result += load(dtotal, at, live)
    store(dx, at, live, result)
    if present(dresidual):
        store(dresidual, at, live, result)


def _backward(first: int, last: int, arguments: Any) -> None:
    x, dy, dtotal, weight, dx, dresidual, stats, partials = arguments[0][:8]
    center, rows, width, block_rows, plane, weight_offset = arguments[0][8:]
    zero, share, offset = full(stats, 0), full(stats, -1 / width), full(stats, weight_offset)
    for block in range(first, last):
        if present(partials):
            _clear(along(block * width, width), partials, plane)
        for index in range(block * block_rows, min(rows, (block + 1) * block_rows)):
            row = (x, dy, weight, offset, index * width, _saved(stats, index, center), _ahead(width))
            total, products = _gradient_row(index * width, width, zero, row, partials, block * width, plane)
            if present(dx):
                terms = total * share if center else zero, products * share
                _write_gradient(along(index * width, width), row, terms, dtotal, dx, dresidual)


@over_strip
def _add_row(
    column: int, live: int, start: int, width: int, x: Pointer, dy: Pointer, saved: Any, sums: Pointer
) -> None:
    at = start + column
    prefetch(x, at + width)
    prefetch(dy, at + width)
    _accumulate(sums, column, width, live, load(dy, at, live), _standardized(x, at, live, saved))


def _column_sums(first: int, last: int, arguments: Any) -> None:
    x, dy, stats, partials, center, rows, width = arguments[0]
    for block in range(first, last):
        columns = along(block * COLUMN_BLOCK, min(COLUMN_BLOCK, width - block * COLUMN_BLOCK))
        _clear(columns, partials, width)
        for row in range(rows):
            _add_row(columns, row * width, width, x, dy, _saved(stats, row, center), partials)


_launch_forward, _launch_backward, _launch_column_sums = Kernel(_forward), Kernel(_backward), Kernel(_column_sums)


def rows_forward(
    norm: RowNorm, bias: Tensor | None, eps: float, residual: Tensor | None, total: Tensor | None, y: Tensor
) -> None:
    x, center, weight, weight_offset, stats = norm
    rows = stats.shape[0]
    width = x.numel() // rows
    tensors = (x if total is None else total, x, residual, weight, bias, y, stats)
    prefer_huge_pages(y, total)
    _launch_forward(rows, rows * width, tensors, (center, width), (eps, weight_offset))


def rows_backward(
    norm: RowNorm,
    dy: Tensor,
    dtotal: Tensor | None,
    dx: Tensor | None,
    dresidual: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    x, center, weight, weight_offset, stats = norm
    rows = stats.shape[0]
    width = x.numel() // rows
    size = rows * width
    wants_sums = dweight is not None or dbias is not None
    sums_here = wants_sums and not sums_by_columns(rows, width)
    block_rows = rows_per_block(rows) if sums_here else 1
    blocks = cdiv(rows, block_rows)
    partials = stats.new_empty(2, blocks if sums_here else 1, 1, width) if wants_sums else stats
    if sums_here or dx is not None:
        prefer_huge_pages(dx, dresidual)
        tensors = (x, dy, dtotal, weight, dx, dresidual, stats, partials if sums_here else None)
        integers = (center, rows, width, block_rows, blocks * width)
        _launch_backward(blocks, size, tensors, integers, (weight_offset,))
    if wants_sums:
        if not sums_here:
            _launch_column_sums(cdiv(width, COLUMN_BLOCK), size, (x, dy, stats, partials), (center, rows, width))
        finish(partials, dweight, dbias)

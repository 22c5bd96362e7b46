"""LayerNorm and RMSNorm over contiguous rows. A row is read again from cache, not from memory."""

import math
from typing import Any

from fusednorm.kernels.contracts import LEAST_VARIANCE
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, null, prefetch, present, put, splat, store
from fusednorm.kernels.cpu.plans import AHEAD, SPAN
from fusednorm.kernels.cpu.strips import Sums, along, over_strip, summed_over_strip
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full, inlined, lane, sqrt, subroutine
from fusednorm.kernels.cpu.welford import (
    centre,
    centred_sums,
    finite_or_zero,
    inverse,
    is_off_centre,
    scale_for,
    second_moment,
)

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
    return max(width, AHEAD) if width <= 4 * SPAN else AHEAD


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
    prefetch(x, at + AHEAD)
    prefetch(residual, at + AHEAD)
    store(total, at, live, load(x, at, live) + load(residual, at, live))


@over_strip
def _write_row(at: int, live: int, start: int, x: Pointer, saved: Any, affine: Any, y: Pointer, ahead: int) -> None:
    weight, offset, bias = affine
    prefetch(x, at + ahead)
    prefetch(y, at + ahead)
    shift = load(bias, at - start, live) if present(bias) else full(x, 0)
    store(y, at, live, fma(_standardized(x, at, live, saved), _gain(weight, at - start, live, offset), shift))


@subroutine
def _measure_scaled(
    x: Pointer, stats: Pointer, row: int, width: int, center: int, eps: float, hi: Vector, squares: Vector
) -> None:
    """The statistics of a row whose `squares` about `hi` left the range."""
    zero, share = full(stats, 0), full(stats, 1 / width)
    scale, total = scale_for(squares, share, hi, eps), zero
    for _ in range(2 if center else 1):
        hi = finite_or_zero(fma(total * share, inverse(scale), hi))
        total, squares = _centred_row(row * width, width, zero, x, hi, scale, AHEAD)
    total = total if center else zero
    variance = fma(second_moment(squares, total, total * share), share, scale * eps * scale)
    put(stats, 3 * row if center else row, scale / sqrt(variance))
    if center:
        put(stats, 3 * row + 1, hi)
        put(stats, 3 * row + 2, total * share * inverse(scale))


def normalize_rows(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    source, stats, center, width = call.source, call.stats, call.center, call.width
    zero, share, offset = full(stats, 0), full(stats, 1 / width), full(stats, call.weight_offset)
    sample, batch = min(width, LANES), max(1, AHEAD // width)
    affine = (call.weight, offset, call.bias)
    # Narrow rows take each step in batches, as one row's steps would wait on each other.
    for start in range(first, last, batch):
        end = min(start + batch, last)
        if present(call.residual):
            _add(along(start * width, (end - start) * width), call.x, call.residual, source)
        for row in range(start, end if center else start):
            pivot = finite_or_zero(splat(source, row * width))
            shift = across(load_or(source, row * width, sample, pivot) - pivot) * (1 / sample)
            put(stats, 3 * row + 1, centre(pivot, shift))
        for row in range(start, end):
            hi = splat(stats, 3 * row + 1) if center else zero
            for attempt in range(2):
                total, squares = _centred_row(row * width, width, zero, source, hi, full(stats, 1), AHEAD)
                if attempt or not (center and is_off_centre(total, squares, share)):
                    break
                hi = centre(hi, total * share)
            total = total if center else zero
            lo = total * share
            variance = lane(fma(second_moment(squares, total, lo), share, call.eps), 0)
            put(stats, 3 * row if center else row, full(stats, lane(full(stats, 1), 0) / math.sqrt(variance)))
            if center:
                put(stats, 3 * row + 1, hi)
                put(stats, 3 * row + 2, lo)
            if not LEAST_VARIANCE <= variance < math.inf:
                _measure_scaled(source, stats, row, width, center, call.eps, hi, squares)
        for row in range(start, end):
            saved = _saved(stats, row, center)
            _write_row(along(row * width, width), row * width, source, saved, affine, call.y, _ahead(width))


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


def row_gradients(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    stats, center, width, block_rows = call.stats, call.center, call.width, call.block_rows
    partials, plane = call.partials if call.by_blocks else null(call.partials), call.terms * width
    zero, share, offset = full(stats, 0), full(stats, -1 / width), full(stats, call.weight_offset)
    for block in range(first, last):
        if present(partials):
            _clear(along(block * width, width), partials, plane)
        for index in range(block * block_rows, min(call.rows, (block + 1) * block_rows)):
            row = (call.x, call.dy, call.weight, offset, index * width, _saved(stats, index, center), _ahead(width))
            total, products = _gradient_row(index * width, width, zero, row, partials, block * width, plane)
            if present(call.dx):
                terms = total * share if center else zero, products * share
                _write_gradient(along(index * width, width), row, terms, call.dtotal, call.dx, call.dresidual)


@over_strip
def _add_row(
    column: int, live: int, start: int, width: int, x: Pointer, dy: Pointer, saved: Any, sums: Pointer
) -> None:
    at = start + column
    prefetch(x, at + width)
    prefetch(dy, at + width)
    _accumulate(sums, column, width, live, load(dy, at, live), _standardized(x, at, live, saved))


def column_sums(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    partials, width = call.partials, call.width
    for block in range(first, last):
        columns = along(block * COLUMN_BLOCK, min(COLUMN_BLOCK, width - block * COLUMN_BLOCK))
        _clear(columns, partials, width)
        for row in range(call.rows):
            _add_row(columns, row * width, width, call.x, call.dy, _saved(call.stats, row, call.center), partials)

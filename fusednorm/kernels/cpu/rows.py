"""LayerNorm and RMSNorm over contiguous rows. A row is read again from cache, not from memory."""

from typing import Any

from torch import Tensor

from fusednorm.kernels import RowNorm
from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, prefetch, present, put, splat, store
from fusednorm.kernels.cpu.partials import finish
from fusednorm.kernels.cpu.plans import SPAN, cdiv, rows_per_block, sums_by_columns
from fusednorm.kernels.cpu.tiles import contiguous_strip
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full, inlined, sqrt
from fusednorm.kernels.cpu.welford import centre, centred_sums, finite_or_zero, second_moment, shifted_sum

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
def _carry(total: Vector, error: Vector, value: Vector) -> tuple[Vector, Vector]:
    """Kahan's addition, so that error does not grow with the number of spans in a very wide row."""
    value = value + finite_or_zero(error)
    grown = total + value
    return grown, value - (grown - total)


def _forward(first: int, last: int, arguments: Any) -> None:
    source, x, residual, weight, bias, y, stats, width, center, eps, weight_offset = arguments[0]
    zero, share, offset = full(stats, 0), full(stats, 1 / width), full(stats, weight_offset)
    ahead = max(width, 512) if width <= 4 * SPAN else 1024
    for row in range(first, last):
        start = row * width
        if present(residual):
            for column in range(0, width, LANES):
                at, live = start + column, width - column
                store(source, at, live, load(x, at, live) + load(residual, at, live))
        hi = total = squares = total_error = squares_error = zero
        if center:
            pivot = finite_or_zero(splat(source, start))
            for column in range(0, width, SPAN):
                total += shifted_sum(source, contiguous_strip(start + column, min(SPAN, width - column)), pivot)
            hi, total = centre(pivot, across(total) * share), zero
        for column in range(0, width, SPAN):
            sums = centred_sums(source, contiguous_strip(start + column, min(SPAN, width - column)), hi)
            total, total_error = _carry(total, total_error, sums[0])
            squares, squares_error = _carry(squares, squares_error, sums[1])
        total = across(total) if center else zero
        lo = total * share
        rstd = 1 / sqrt(fma(second_moment(across(squares), total, lo), share, eps))
        put(stats, 3 * row if center else row, rstd)
        if center:
            put(stats, 3 * row + 1, hi)
            put(stats, 3 * row + 2, lo)
        for column in range(0, width, LANES):
            at, live = start + column, width - column
            prefetch(x, at + ahead)
            prefetch(y, at + ahead)
            if present(residual):
                prefetch(residual, at + ahead)
                prefetch(source, at + ahead)
            xhat = ((load(source, at, live) - hi) - lo) * rstd
            shift = load(bias, column, live) if present(bias) else zero
            store(y, at, live, fma(xhat, _gain(weight, column, live, offset), shift))


@inlined
def _accumulate(sums: Pointer, at: int, live: int, value: Vector, fresh: bool) -> None:
    store(sums, at, live, value if fresh else load(sums, at, live) + value)


def _backward(first: int, last: int, arguments: Any) -> None:
    x, dy, dtotal, weight, dx, dresidual, stats, partials = arguments[0][:8]
    rows, width, block_rows, plane, center, weight_offset = arguments[0][8:]
    zero, share, offset = full(stats, 0), full(stats, -1 / width), full(stats, weight_offset)
    ahead = max(width, 512) if width <= 4 * SPAN else 1024
    for block in range(first, last):
        for row in range(block * block_rows, min(rows, (block + 1) * block_rows)):
            start, fresh = row * width, row == block * block_rows
            rstd, hi, lo = _saved(stats, row, center)
            total = products = total_error = products_error = zero
            for span in range(0, width, SPAN):
                span_total = span_products = zero
                for column in range(span, min(width, span + SPAN), LANES):
                    at, live = start + column, width - column
                    prefetch(x, at + ahead)
                    xhat, g = ((load_or(x, at, live, hi) - hi) - lo) * rstd, load(dy, at, live)
                    if plane:
                        _accumulate(partials, block * width + column, live, g, fresh)
                        _accumulate(partials, plane + block * width + column, live, g * xhat, fresh)
                    g *= _gain(weight, column, live, offset)
                    span_total += g
                    span_products = fma(g, xhat, span_products)
                total, total_error = _carry(total, total_error, span_total)
                products, products_error = _carry(products, products_error, span_products)
            constant, slope = across(total) * share if center else zero, across(products) * share
            for column in range(0, width if present(dx) else 0, LANES):
                at, live = start + column, width - column
                prefetch(dy, at + ahead)
                prefetch(dx, at + ahead)
                xhat = ((load(x, at, live) - hi) - lo) * rstd
                result = fma(xhat, slope, load(dy, at, live) * _gain(weight, column, live, offset) + constant) * rstd
                if present(dtotal):
                    prefetch(dtotal, at + ahead)
                    result += load(dtotal, at, live)
                store(dx, at, live, result)
                if present(dresidual):
                    store(dresidual, at, live, result)


def _column_sums(first: int, last: int, arguments: Any) -> None:
    x, dy, stats, partials, rows, width, center = arguments[0]
    for block in range(first, last):
        for row in range(rows):
            rstd, hi, lo = _saved(stats, row, center)
            for column in range(block * COLUMN_BLOCK, min(width, (block + 1) * COLUMN_BLOCK), LANES):
                at, live = row * width + column, width - column
                prefetch(x, at + width)
                prefetch(dy, at + width)
                g = load(dy, at, live)
                _accumulate(partials, column, live, g, row == 0)
                _accumulate(partials, width + column, live, g * (((load(x, at, live) - hi) - lo) * rstd), row == 0)


_launch_forward, _launch_backward, _launch_column_sums = Kernel(_forward), Kernel(_backward), Kernel(_column_sums)


def rows_forward(
    norm: RowNorm, bias: Tensor | None, eps: float, residual: Tensor | None, total: Tensor | None, y: Tensor
) -> None:
    x, width, center, weight, weight_offset, stats = norm
    size = x.numel()
    tensors = (x if total is None else total, x, residual, weight, bias, y, stats)
    _launch_forward(size // width, size, tensors, (width, center), (eps, weight_offset))


def rows_backward(
    norm: RowNorm,
    dy: Tensor,
    dtotal: Tensor | None,
    dx: Tensor | None,
    dresidual: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    x, width, center, weight, weight_offset, stats = norm
    size = x.numel()
    rows = size // width
    wants_sums = dweight is not None or dbias is not None
    sums_here = wants_sums and not sums_by_columns(rows, width)
    block_rows = rows_per_block(rows) if sums_here else 1
    blocks = cdiv(rows, block_rows)
    partials = stats.new_empty((2, blocks if sums_here else 1, 1, width)) if wants_sums else stats
    if sums_here or dx is not None:
        tensors = (x, dy, dtotal, weight, dx, dresidual, stats, partials)
        integers = (rows, width, block_rows, blocks * width * sums_here, center)
        _launch_backward(blocks, size, tensors, integers, (weight_offset,))
    if wants_sums:
        if not sums_here:
            _launch_column_sums(cdiv(width, COLUMN_BLOCK), size, (x, dy, stats, partials), (rows, width, center))
        finish(partials, dweight, dbias)

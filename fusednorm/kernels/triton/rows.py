"""LayerNorm and RMSNorm over contiguous rows: in registers where they fit, else streamed."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import aligned, load, narrow, store, widen
from fusednorm.kernels.triton.welford import (
    centre,
    inverse,
    inverse_std,
    pool_lanes,
    row_sum,
    scale_for,
    second_moment,
    update_lanes,
)


@triton.jit
def _load_sum(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, at: tl.tensor, mask: tl.tensor, ACC: tl.constexpr
) -> tl.tensor:
    """x + residual, rounded as `total` holds it, so that backward sees what forward normalised."""
    value = load(x + at, mask, ACC)
    if residual is not None:
        value = narrow(value + load(residual + at, mask, ACC), total.dtype.element_ty).to(ACC)
    return value


@triton.jit
def _gain(weight: tl.tensor, column: tl.tensor, mask: tl.tensor, offset: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if weight is None:
        return tl.full((), 1.0, ACC)
    else:
        return load(weight + column, mask, ACC) + tl.full((), offset, ACC)


@triton.jit
def _shift(bias: tl.tensor, column: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if bias is None:
        return tl.full((), -0.0, ACC)  # adding this changes no value, so the compiler drops it
    else:
        return load(bias + column, mask, ACC)


@triton.jit
def _load_stats(stats: tl.tensor, row: tl.tensor, live: tl.tensor, CENTER: tl.constexpr) -> tl.tuple:
    rstd = tl.load(stats + row * (3 if CENTER else 1), mask=live, other=0.0)
    if CENTER:
        hi, lo = tl.load(stats + row * 3 + 1, mask=live, other=0.0), tl.load(stats + row * 3 + 2, mask=live, other=0.0)
    else:
        hi, lo = tl.zeros_like(rstd), tl.zeros_like(rstd)
    return rstd, hi, lo


@triton.jit
def _moments(
    first: tl.tensor, scale: tl.tensor, x: tl.tensor, residual: tl.tensor, total: tl.tensor,
    start: tl.tensor, width: tl.tensor, hi: tl.tensor, STREAM: tl.constexpr, CENTER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """lo and m2 of scaled deviations from `hi`. `first` holds those of the first tile, unscaled."""
    ACC: tl.constexpr = first.dtype
    BLOCK: tl.constexpr = first.shape[1]
    d, count, lo = first * scale, width.to(ACC), tl.zeros_like(hi)
    if STREAM:
        lane_m2 = tl.zeros_like(d) if CENTER else d * d
        for step in range(1, tl.cdiv(width, BLOCK)):
            at = step * BLOCK + tl.arange(0, BLOCK)[None, :]
            value = (_load_sum(x, residual, total, start + at, at < width, ACC) - hi) * scale
            if CENTER:
                d, lane_m2 = update_lanes(d, lane_m2, value, at < width, tl.cast(step, ACC))
            else:
                lane_m2 += value * value
        if CENTER:
            lo, m2 = pool_lanes(d, lane_m2, width, count)
        else:
            m2 = row_sum(lane_m2)
    elif CENTER:
        deviation = row_sum(d)
        lo = deviation / count
        m2 = second_moment(row_sum(d * d), deviation, lo)
    else:
        m2 = row_sum(d * d)
    return lo, m2


@kernel
def rows_forward_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    y: tl.tensor, total: tl.tensor, stats: tl.tensor,
    rows: tl.int64, width: tl.int64, eps: tl.float64, weight_offset: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, STREAM: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    width = aligned(tl.cast(width, tl.int64 if STREAM else tl.int32), ALIGN)
    count = width.to(ACC)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live, start = row < rows, row * width
    mask = live & (column < width)
    d = _load_sum(x, residual, total, start + column, mask, ACC)
    if CENTER:
        pivot = _load_sum(x, residual, total, start, live, ACC)
    if not STREAM:
        # No load may follow a reduction: the compiler does not move one across the barrier.
        gain = _gain(weight, column, column < width, weight_offset, ACC)
        shift = _shift(bias, column, column < width, ACC)
        if residual is not None:
            store(total + start + column, d, mask)
    if CENTER:
        hi = centre(d, mask, pivot, tl.minimum(count, BLOCK))
        d = tl.where(mask, d - hi, 0.0)
    else:
        hi = tl.zeros((ROWS, 1), ACC)

    lo, m2 = _moments(d, 1.0, x, residual, total, start, width, hi, STREAM, CENTER)
    scale, is_out_of_range = scale_for(m2, count, eps, live)
    if is_out_of_range:
        lo, m2 = _moments(d, scale, x, residual, total, start, width, hi, STREAM, CENTER)
        lo *= inverse(scale)
    rstd = inverse_std(m2 / count, scale, eps)
    tl.store(stats + row * (3 if CENTER else 1), rstd, mask=live)
    if CENTER:
        tl.store(stats + row * 3 + 1, hi, mask=live)
        tl.store(stats + row * 3 + 2, lo, mask=live)

    if STREAM:
        steps = tl.cdiv(width, BLOCK)
        for step in range(steps):
            at = (steps - 1 - step) * BLOCK + column  # backwards: the row's end is still in the L2 cache
            value = _load_sum(x, residual, total, start + at, at < width, ACC)
            if residual is not None:
                store(total + start + at, value, at < width)
            if CENTER:
                value = (value - hi) - lo
            value = value * rstd * _gain(weight, at, at < width, weight_offset, ACC)
            store(y + start + at, value + _shift(bias, at, at < width, ACC), at < width)
    else:
        if CENTER:
            d -= lo
        store(y + start + column, d * rstd * gain + shift, mask)


@kernel
def row_sums_kernel(
    x: tl.tensor, weight: tl.tensor, stats: tl.tensor, dy: tl.tensor, row_sums: tl.tensor,
    width: tl.int64, weight_offset: tl.float64,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    """The two sums that dx needs, for rows too wide for one program to hold."""
    ACC: tl.constexpr = stats.dtype.element_ty
    width = aligned(tl.cast(width, tl.int64), ALIGN)
    row = tl.program_id(0).to(tl.int64)
    rstd, hi, lo = _load_stats(stats, row, row >= 0, CENTER)
    totals, products = tl.zeros((BLOCK,), ACC), tl.zeros((BLOCK,), ACC)
    for step in range(tl.cdiv(width, BLOCK)):
        column = step * BLOCK + tl.arange(0, BLOCK)
        at, mask = row * width + column, column < width
        g = load(dy + at, mask, ACC) * _gain(weight, column, mask, weight_offset, ACC)
        totals += g
        products += g * tl.where(mask, ((load(x + at, mask, ACC) - hi) - lo) * rstd, 0.0)
    tl.store(row_sums + 2 * row, tl.sum(totals))
    tl.store(row_sums + 2 * row + 1, tl.sum(products))


@kernel
def rows_backward_kernel(
    x: tl.tensor, weight: tl.tensor, stats: tl.tensor, dy: tl.tensor, dtotal: tl.tensor,
    dx: tl.tensor, dresidual: tl.tensor, row_sums: tl.tensor, partials: tl.tensor,
    rows: tl.int64, width: tl.int64, parts: tl.int64, weight_offset: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, STAGES: tl.constexpr,
    CENTER: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every `parts`-th tile of rows, and keeps its sums for weight and bias in registers."""
    ACC: tl.constexpr = stats.dtype.element_ty
    width, parts = aligned(tl.cast(width, tl.int64), ALIGN), tl.cast(parts, tl.int32)
    blocks = tl.num_programs(0) // parts
    part = (tl.program_id(0) // blocks).to(tl.int64)
    left = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < aligned(tl.minimum(width - left, BLOCK).to(tl.int32), ALIGN)
    gain = _gain(weight, left + column, inside, weight_offset, ACC)
    share = 1.0 / width.to(ACC)
    dweight, dbias = tl.zeros((ROWS, BLOCK), ACC), tl.zeros((ROWS, BLOCK), ACC)
    tiles = tl.cdiv(tl.cast(rows, tl.int64), ROWS)
    for tile in tl.range(part, tiles, parts, num_stages=STAGES):
        # Backwards: `row_sums_kernel` leaves the last rows in the L2 cache.
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        live = row < rows
        at, mask = row * width + left + column, live & inside
        rstd, hi, lo = _load_stats(stats, row, live, CENTER)
        xhat = tl.where(mask, ((load(x + at, mask, ACC) - hi) - lo) * rstd, 0.0)
        g = load(dy + at, mask, ACC)
        if dtotal is not None and dx is not None:
            passed_on = tl.load(dtotal + at, mask=mask, other=0.0)  # widened later: a half waits in half a register
        if DWEIGHT:
            dweight += g * xhat
        if DBIAS:
            dbias += g
        if dx is not None:
            g *= gain
            if row_sums is None:
                deviation, products = row_sum(g), row_sum(g * xhat)
            else:
                deviation, products = load(row_sums + 2 * row, live, ACC), load(row_sums + 2 * row + 1, live, ACC)
            if CENTER:
                g -= deviation * share
                rstd = tl.where(width > 1, rstd, 0.0)  # one feature has no gradient, not a rounding residue
            g = (g - xhat * (products * share)) * rstd
            if dtotal is not None:
                g += widen(passed_on, ACC)
            store(dx + at, g, mask)
            if dresidual is not None:
                store(dresidual + at, g, mask)
    if DBIAS:
        tl.store(partials + part * width + left + column, tl.sum(dbias, axis=0, keep_dims=True), mask=inside)
    if DWEIGHT:
        tl.store(partials + (parts + part) * width + left + column, tl.sum(dweight, 0, keep_dims=True), mask=inside)

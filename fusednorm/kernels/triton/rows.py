"""LayerNorm and RMSNorm over rows, forward: in registers where they fit, else streamed."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.activations import activate
from fusednorm.kernels.triton.checksums import checksum_terms, store_part
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import aligned, load, narrow, store
from fusednorm.kernels.triton.row_walk import (
    affine,
    load_gain,
    load_or_zero,
    load_stats,
    locate_columns,
    row_start,
    store_stats,
)
from fusednorm.kernels.triton.welford import (
    capped,
    centre,
    inverse,
    inverse_std,
    pool_lanes,
    row_sum,
    scale_for,
    second_moment,
    sum_of_squares,
    update_lanes,
)


@triton.jit
def _load_sum(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, starts: tl.tuple, column: tl.tensor, mask: tl.tensor,
    ACC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x + residual, rounded as `total` holds it, so that backward sees what forward normalised."""
    x_start, start = starts
    value = load(x + x_start + column, mask, ACC)
    if residual is not None:
        value = narrow(value + load(residual + start + column, mask, ACC), total.dtype.element_ty).to(ACC)
    return value


@triton.jit
def _activated(
    z: tl.tensor, gate: tl.tensor, opening: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if gate is None:
        return activate(z, negative_slope, ACTIVATION)
    else:
        return z * activate(opening, negative_slope, ACTIVATION)


@triton.jit
def _moments(
    first: tl.tensor, scale: tl.tensor, x: tl.tensor, residual: tl.tensor, total: tl.tensor,
    starts: tl.tuple, width: tl.tensor, hi: tl.tensor, STREAM: tl.constexpr, CENTER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """lo and m2 of scaled deviations from `hi`. `first` holds those of the first tile, unscaled."""
    ACC: tl.constexpr = first.dtype
    BLOCK: tl.constexpr = first.shape[1]
    d, count, lo = first * scale, width.to(ACC), tl.zeros_like(hi)
    if STREAM:
        lane_m2 = tl.zeros_like(d) if CENTER else d * d
        for step in range(1, tl.cdiv(width, BLOCK)):
            at = step * BLOCK + tl.arange(0, BLOCK)[None, :]
            value = (_load_sum(x, residual, total, starts, at, at < width, ACC) - hi) * scale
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
        m2 = second_moment(sum_of_squares(d, width), deviation, lo)
    else:
        m2 = sum_of_squares(d, width)
    return lo, m2


@triton.jit
def measure_rows(
    first: tl.tensor, pivot: tl.tensor, x: tl.tensor, residual: tl.tensor, total: tl.tensor, starts: tl.tuple,
    width: tl.tensor, live: tl.tensor, mask: tl.tensor, eps: tl.tensor, STREAM: tl.constexpr, CENTER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Takes the rows' first tile. Returns its deviations from hi; hi; lo and m2; and the scale that all but hi have."""
    count = width.to(first.dtype)
    if CENTER:
        hi = centre(first, mask, pivot, tl.minimum(count, first.shape[1]))
        d = tl.where(mask, first - hi, 0.0)
    else:
        hi, d = tl.zeros(live.shape, first.dtype), first
    lo, m2 = _moments(d, 1.0, x, residual, total, starts, width, hi, STREAM, CENTER)
    scale, is_out_of_range = scale_for(m2, count, eps, live)
    if is_out_of_range:
        lo, m2 = _moments(d, scale, x, residual, total, starts, width, hi, STREAM, CENTER)
        lo = lo * inverse(scale) * scale  # as the statistics will hold it, for a rebuild to get the same bits
        d *= scale  # keeping the unscaled ones too would take a register for each
    return d, hi, lo, m2, scale


@kernel
def rows_forward_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor,
    y: tl.tensor, total: tl.tensor, stats: tl.tensor,
    group_rows: tl.int64, group_tiles: tl.int64, width: tl.int64, middle: tl.int64, inner: tl.int64,
    dense_outer: tl.int64, dense_middle: tl.int64, dense_inner: tl.int64,
    x_outer: tl.int64, x_middle: tl.int64, x_inner: tl.int64,
    gate_outer: tl.int64, gate_middle: tl.int64, gate_inner: tl.int64,
    eps: tl.float64, weight_offset: tl.float64, negative_slope: tl.float64, largest_rstd: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, STREAM: tl.constexpr,
    STRIDED: tl.constexpr, GROUPED: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr, LATE: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    width = aligned(tl.cast(width, tl.int64 if STREAM else tl.int32), ALIGN)
    count, sizes = width.to(ACC), (width, middle, inner)
    # A tile's rows all belong to one group, so they share one division and one load of the parameters.
    group, tile = 0, tl.program_id(0)
    if GROUPED:
        group_tiles = tl.cast(group_tiles, tl.uint32)
        group, tile = (tile.to(tl.uint32) // group_tiles).to(tl.int64), tile.to(tl.uint32) % group_tiles
    member, column = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    row, live, own = group * group_rows + member, member < group_rows, group * width
    start = row_start(row, sizes, (dense_outer, dense_middle, dense_inner), ALIGN, STRIDED)
    starts = (row_start(row, sizes, (x_outer, x_middle, x_inner), ALIGN, STRIDED), start)
    gate_start = row_start(row, sizes, (gate_outer, gate_middle, gate_inner), ALIGN, STRIDED)
    mask = live & (column < width)
    d = _load_sum(x, residual, total, starts, column, mask, ACC)
    pivot = _load_sum(x, residual, total, starts, 0, live, ACC) if CENTER else None
    if not STREAM:
        # A load after a reduction waits for it: the compiler does not move one across the barrier.
        if not LATE:
            gain = load_gain(weight, own + column, column < width, weight_offset, ACC)
            shift = load_or_zero(bias, own + column, column < width, ACC)
        opening = load_or_zero(gate, gate_start + column, mask, ACC)
        if residual is not None:
            store(total + start + column, d, mask)
    d, hi, lo, m2, scale = measure_rows(d, pivot, x, residual, total, starts, width, live, mask, eps, STREAM, CENTER)
    rstd, unscale = capped(inverse_std(m2 / count, scale, eps), largest_rstd), inverse(scale)
    store_stats(stats + row * (3 if CENTER else 1), 1, live, (rstd, hi, lo * unscale), CENTER)

    if STREAM:
        steps = tl.cdiv(width, BLOCK)
        for step in range(steps):
            at = (steps - 1 - step) * BLOCK + column  # backwards: the row's end is still in the L2 cache
            inside = at < width
            value = _load_sum(x, residual, total, starts, at, inside, ACC)
            if residual is not None:
                store(total + start + at, value, inside)
            if CENTER:
                value = (value - hi) - lo * unscale
            gains = load_gain(weight, own + at, inside, weight_offset, ACC)
            value = affine(value * rstd, gains, load_or_zero(bias, own + at, inside, ACC))
            openings = load_or_zero(gate, gate_start + at, inside, ACC)
            store(y + start + at, _activated(value, gate, openings, negative_slope, ACTIVATION), inside)
    else:
        if CENTER:
            d -= lo
        if LATE:
            gain = load_gain(weight, own + column, column < width, weight_offset, ACC)
            shift = load_or_zero(bias, own + column, column < width, ACC)
        z = affine(d * (rstd * unscale), gain, shift)
        store(y + start + column, _activated(z, gate, opening, negative_slope, ACTIVATION), mask)


@kernel
def rows_rebuild_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor, stats: tl.tensor,
    y: tl.tensor, checksum: tl.tensor,
    groups: tl.int64, group_rows: tl.int64, width: tl.int64, middle: tl.int64, inner: tl.int64, parts: tl.int64,
    dense_outer: tl.int64, dense_middle: tl.int64, dense_inner: tl.int64,
    x_outer: tl.int64, x_middle: tl.int64, x_inner: tl.int64,
    gate_outer: tl.int64, gate_middle: tl.int64, gate_inner: tl.int64,
    weight_offset: tl.float64, negative_slope: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, STAGES: tl.constexpr, STRIDED: tl.constexpr,
    GROUPED: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """It must give the bits of `rows_forward_kernel`, so both take the same steps from the same statistics.

    Only in a row that has deviations both over 1e18 and under 1e-11 may the bits differ, which the checksum shows.
    """
    ACC: tl.constexpr = stats.dtype.element_ty
    width, parts = aligned(tl.cast(width, tl.int64), ALIGN), tl.cast(parts, tl.int32)
    groups, sizes = tl.cast(groups, tl.int32) if GROUPED else 1, (width, middle, inner)
    part, group, column, inside = locate_columns(width, groups, parts, BLOCK, ALIGN)
    gain = load_gain(weight, group * width + column, inside, weight_offset, ACC)
    shift = load_or_zero(bias, group * width + column, inside, ACC)
    terms = tl.zeros((ROWS, BLOCK), tl.uint32)
    for tile in tl.range(part, tl.cdiv(tl.cast(group_rows, tl.int64), ROWS), parts, num_stages=STAGES):
        member = tile * ROWS + tl.arange(0, ROWS)[:, None]
        row, live = group * group_rows + member, member < group_rows
        at = row_start(row, sizes, (dense_outer, dense_middle, dense_inner), ALIGN, STRIDED) + column
        x_at = row_start(row, sizes, (x_outer, x_middle, x_inner), ALIGN, STRIDED) + column
        gate_at = row_start(row, sizes, (gate_outer, gate_middle, gate_inner), ALIGN, STRIDED) + column
        rstd, hi, lo = load_stats(stats + row * (3 if CENTER else 1), 1, live, CENTER)
        mask = live & inside
        z = affine(((load(x + x_at, mask, ACC) - hi) - lo) * rstd, gain, shift)
        result = _activated(z, gate, load_or_zero(gate, gate_at, mask, ACC), negative_slope, ACTIVATION)
        result = narrow(result, y.dtype.element_ty)
        tl.store(y + at, result, mask=mask)
        terms += checksum_terms(result, at, mask)
    store_part(checksum, terms)

"""LayerNorm and RMSNorm over rows, backward."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.activations import activate, through_activation
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import aligned, load, store, widen
from fusednorm.kernels.triton.row_walk import affine, load_gain, load_or_zero, load_stats, locate_columns, row_start
from fusednorm.kernels.triton.welford import row_sum, slope_unless_capped


@triton.jit
def _behind_activation(
    g: tl.tensor, z: tl.tensor, gate: tl.tensor, opening: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if gate is None:
        return through_activation(g, z, negative_slope, ACTIVATION)
    else:
        return g * activate(opening, negative_slope, ACTIVATION)


@kernel
def row_sums_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor, stats: tl.tensor, dy: tl.tensor,
    row_sums: tl.tensor,
    group_rows: tl.int64, width: tl.int64, middle: tl.int64, inner: tl.int64,
    x_outer: tl.int64, x_middle: tl.int64, x_inner: tl.int64,
    gate_outer: tl.int64, gate_middle: tl.int64, gate_inner: tl.int64,
    dy_outer: tl.int64, dy_middle: tl.int64, dy_inner: tl.int64,
    weight_offset: tl.float64, negative_slope: tl.float64,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, STRIDED: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """The two sums that dx needs, for rows too wide for one program to hold."""
    ACC: tl.constexpr = stats.dtype.element_ty
    width = aligned(tl.cast(width, tl.int64), ALIGN)
    row, sizes = tl.program_id(0).to(tl.int64), (width, middle, inner)
    x += row_start(row, sizes, (x_outer, x_middle, x_inner), ALIGN, STRIDED)
    dy += row_start(row, sizes, (dy_outer, dy_middle, dy_inner), ALIGN, STRIDED)
    gate_start = row_start(row, sizes, (gate_outer, gate_middle, gate_inner), ALIGN, STRIDED)
    own = row // group_rows * width
    rstd, hi, lo = load_stats(stats + row * (3 if CENTER else 1), 1, row >= 0, CENTER)
    totals, products = tl.zeros((BLOCK,), ACC), tl.zeros((BLOCK,), ACC)
    for step in range(tl.cdiv(width, BLOCK)):
        column = step * BLOCK + tl.arange(0, BLOCK)
        mask = column < width
        xhat = tl.where(mask, ((load(x + column, mask, ACC) - hi) - lo) * rstd, 0.0)
        gain = load_gain(weight, own + column, mask, weight_offset, ACC)
        z = affine(xhat, gain, load_or_zero(bias, own + column, mask, ACC))
        opening = load_or_zero(gate, gate_start + column, mask, ACC)
        g = _behind_activation(load(dy + column, mask, ACC), z, gate, opening, negative_slope, ACTIVATION) * gain
        totals += g
        products += g * xhat
    tl.store(row_sums + 2 * row, tl.sum(totals))
    tl.store(row_sums + 2 * row + 1, tl.sum(products))


@kernel
def rows_backward_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor, stats: tl.tensor, dy: tl.tensor,
    dtotal: tl.tensor, dx: tl.tensor, dresidual: tl.tensor, dgate: tl.tensor, row_sums: tl.tensor, partials: tl.tensor,
    groups: tl.int64, group_rows: tl.int64, width: tl.int64, middle: tl.int64, inner: tl.int64, parts: tl.int64,
    dense_outer: tl.int64, dense_middle: tl.int64, dense_inner: tl.int64,
    x_outer: tl.int64, x_middle: tl.int64, x_inner: tl.int64,
    gate_outer: tl.int64, gate_middle: tl.int64, gate_inner: tl.int64,
    dy_outer: tl.int64, dy_middle: tl.int64, dy_inner: tl.int64,
    weight_offset: tl.float64, negative_slope: tl.float64, largest_rstd: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, STAGES: tl.constexpr, STRIDED: tl.constexpr,
    GROUPED: tl.constexpr, CENTER: tl.constexpr, ACTIVATION: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every `parts`-th tile of a group's rows, and sums for weight and bias in registers."""
    ACC: tl.constexpr = stats.dtype.element_ty
    width, parts = aligned(tl.cast(width, tl.int64), ALIGN), tl.cast(parts, tl.int32)
    groups = tl.cast(groups, tl.int32) if GROUPED else 1
    part, group, column, inside = locate_columns(width, groups, parts, BLOCK, ALIGN)
    gain = load_gain(weight, group * width + column, inside, weight_offset, ACC)
    shift = load_or_zero(bias, group * width + column, inside, ACC)
    share, sizes = 1.0 / width.to(ACC), (width, middle, inner)
    dweight, dbias = tl.zeros((ROWS, BLOCK), ACC), tl.zeros((ROWS, BLOCK), ACC)
    tiles = tl.cdiv(tl.cast(group_rows, tl.int64), ROWS)
    for tile in tl.range(part, tiles, parts, num_stages=STAGES):
        # Backwards: `row_sums_kernel` leaves the last rows in the L2 cache.
        member = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        row, live = group * group_rows + member, member < group_rows
        at, mask = (
            row_start(row, sizes, (dense_outer, dense_middle, dense_inner), ALIGN, STRIDED) + column,
            live & inside,
        )
        x_at = row_start(row, sizes, (x_outer, x_middle, x_inner), ALIGN, STRIDED) + column
        dy_at = row_start(row, sizes, (dy_outer, dy_middle, dy_inner), ALIGN, STRIDED) + column
        gate_at = row_start(row, sizes, (gate_outer, gate_middle, gate_inner), ALIGN, STRIDED) + column
        rstd, hi, lo = load_stats(stats + row * (3 if CENTER else 1), 1, live, CENTER)
        xhat = tl.where(mask, ((load(x + x_at, mask, ACC) - hi) - lo) * rstd, 0.0)
        g, opening = load(dy + dy_at, mask, ACC), load_or_zero(gate, gate_at, mask, ACC)
        if dtotal is not None and dx is not None:
            passed_on = tl.load(dtotal + at, mask=mask, other=0.0)  # widened later: a half waits in half a register
        z = affine(xhat, gain, shift)
        if dgate is not None:
            store(dgate + at, through_activation(g * z, opening, negative_slope, ACTIVATION), mask)
        g = _behind_activation(g, z, gate, opening, negative_slope, ACTIVATION)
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
            g = (g - xhat * slope_unless_capped(products * share, rstd, largest_rstd)) * rstd
            if dtotal is not None:
                g += widen(passed_on, ACC)
            store(dx + at, g, mask)
            if dresidual is not None:
                store(dresidual + at, g, mask)
    if DBIAS:
        tl.store(partials + (part * groups + group) * width + column, tl.sum(dbias, 0, keep_dims=True), mask=inside)
    if DWEIGHT:
        own = partials + ((parts + part) * groups + group) * width + column
        tl.store(own, tl.sum(dweight, 0, keep_dims=True), mask=inside)

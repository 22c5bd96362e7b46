"""The moments of contiguous rows, on the tile of the row norms."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import aligned, load, store
from fusednorm.kernels.triton.moments import slope_of_spread
from fusednorm.kernels.triton.row_walk import load_or_zero
from fusednorm.kernels.triton.rows import measure_rows
from fusednorm.kernels.triton.states import load_state, report
from fusednorm.kernels.triton.welford import inverse


@triton.jit
def _locate(
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """This program's rows and their mask, the width, the rows' starts, and the tile's offsets and mask."""
    width = aligned(tl.cast(width, tl.int32), ALIGN)
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    live, start = row < rows, row * width
    return row, live, width, start, start + column, live & (column < width)


@triton.jit
def _state(
    x: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
) -> tl.tuple:
    pivot = load(x + start, live, values.dtype)
    _, hi, lo, m2, scale = measure_rows(
        values, pivot, x, None, None, (start, start), width, live, mask, eps, False, True
    )
    return width.to(values.dtype), hi, lo * inverse(scale), m2, scale


@kernel
def row_moments_kernel(
    x: tl.tensor, mean: tl.tensor, spread: tl.tensor, stats: tl.tensor,
    rows: tl.int64, width: tl.int64, correction: tl.float64, eps: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, ROOT: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    row, live, width, start, offsets, mask = _locate(rows, width, ROWS, BLOCK, ALIGN)
    state = _state(x, load(x + offsets, mask, ACC), start, width, live, mask, eps)
    report(state, None, mean, spread, stats, row, rows, live, correction, 0.0, ROOT, False, False)


@kernel
def row_moments_backward_kernel(
    x: tl.tensor, stats: tl.tensor, dspread: tl.tensor, dmean: tl.tensor, dx: tl.tensor,
    rows: tl.int64, width: tl.int64, spread_factor: tl.float64, mean_factor: tl.float64, eps: tl.float64,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, ROOT: tl.constexpr,
) -> None:  # fmt: skip
    """With no `stats`, it measures the rows again."""
    ACC: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    row, live, width, start, offsets, mask = _locate(rows, width, ROWS, BLOCK, ALIGN)
    constant = load_or_zero(dmean, row, live, ACC) * tl.full((), mean_factor, ACC)
    if dspread is None:  # x plays no part, and an inf in it must not become a NaN
        store(dx + offsets, constant, mask)
    else:
        values, slope = load(x + offsets, mask, ACC), load(dspread + row, live, ACC)
        if stats is None:
            _, hi, lo, m2, scale = _state(x, values, start, width, live, mask, eps)
        else:
            _, hi, lo, m2, scale = load_state(stats + row, rows, live)
        slope = slope_of_spread(slope, spread_factor, m2, scale, ROOT)
        store(dx + offsets, ((values - hi) - lo) * slope + constant, mask)

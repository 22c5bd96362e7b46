"""Welford's algorithm around a two-float mean. Tiles are [statistics, values].

After a reduction several threads hold its result, and all must hold the same bits. So no thread's share of a statistic
may be a bare product: each thread would fuse its own into the first addition, and round the other's.
"""

import triton
import triton.language as tl

from fusednorm.kernels import contracts

SHRINK, GROW = tl.constexpr(contracts.SHRINK), tl.constexpr(contracts.GROW)
MOST_SQUARES, LEAST_VARIANCE = tl.constexpr(contracts.MOST_SQUARES), tl.constexpr(contracts.LEAST_VARIANCE)
MOST_SPREAD = tl.constexpr(2.0**116)  # that `coarsened` can multiply without an overflow
MOST_ROW_THREADS = tl.constexpr(512)  # a longer row gives each thread several values


@triton.jit
def finite_or_zero(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded; `/` in float32 is not."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def root(value: tl.tensor) -> tl.tensor:
    """Correctly rounded; `tl.sqrt` in float32 is not."""
    if value.dtype == tl.float32:
        return tl.sqrt_rn(value)
    else:
        return tl.sqrt(value)


@triton.jit
def inverse_std(variance: tl.tensor, scale: tl.tensor, eps: tl.tensor) -> tl.tensor:
    shifted = variance + scale * tl.full((), eps, variance.dtype) * scale
    if variance.dtype == tl.float32:
        return scale * tl.rsqrt(shifted)
    else:
        return scale / tl.sqrt(shifted)


@triton.jit
def capped(rstd: tl.tensor, largest_rstd: tl.tensor) -> tl.tensor:
    """It keeps a NaN."""
    most = tl.full((), largest_rstd, rstd.dtype)
    return tl.where(rstd > most, most, rstd)


@triton.jit
def slope_unless_capped(slope: tl.tensor, rstd: tl.tensor, largest_rstd: tl.tensor) -> tl.tensor:
    return tl.where(rstd == tl.full((), largest_rstd, rstd.dtype), 0.0, slope)


@triton.jit
def scale_for(m2: tl.tensor, count: tl.tensor, eps: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The scale at which to take an unscaled m2 again, and whether any in the tile needs that."""
    is_tiny = m2 / count + tl.full((), eps, m2.dtype) < LEAST_VARIANCE
    scale = tl.where(live, tl.where(m2 < MOST_SQUARES, tl.where(is_tiny, GROW, 1.0), SHRINK), 1.0).to(m2.dtype)
    return scale, tl.sum(tl.where(scale != 1, 1.0, 0.0)) > 0


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    """Exact, which a division in float32 is not."""
    return tl.where(scale < 1, GROW, tl.where(scale > 1, SHRINK, 1.0)).to(scale.dtype)


@triton.jit
def row_sum(values: tl.tensor, sharers: tl.tensor = None) -> tl.tensor:
    """The sum of each row; or, given the mask `sharers`, of all the rows that share its statistic."""
    sums = tl.sum(values, axis=1, keep_dims=True)
    if sharers is not None:
        by_statistic = tl.sum(tl.where(sharers, sums, 0.0), axis=0, keep_dims=True)
        sums = tl.sum(tl.where(sharers, by_statistic, 0.0), axis=1, keep_dims=True)
    return sums


@triton.jit
def sum_of_squares(d: tl.tensor, width: tl.tensor) -> tl.tensor:
    squares = d * d
    if d.shape[1] <= MOST_ROW_THREADS:  # the selection changes no value, but makes each thread round its squares
        squares = tl.where(tl.arange(0, d.shape[1])[None, :] < width, squares, 0.0)
    return row_sum(squares)


@triton.jit
def coarsened(mean: tl.tensor, spread: tl.tensor) -> tl.tensor:
    """Drops bits far below the spread: `x - hi` would round them the same way for most x, and so bias its sums."""
    grid = tl.where(spread < MOST_SPREAD, spread, MOST_SPREAD) * tl.where(mean < 0, -256.0, 256.0)
    return finite_or_zero((mean - grid) + grid)


@triton.jit
def centre(x: tl.tensor, mask: tl.tensor, pivot: tl.tensor, count: tl.tensor, sharers: tl.tensor = None) -> tl.tensor:
    """A finite float near the tile's mean, to serve as `hi`. The pivot keeps large values from overflowing."""
    # A power of two scales exactly, and this one is small enough that the sum cannot overflow.
    TERMS: tl.constexpr = x.shape[1] if sharers is None else x.numel
    pivot = finite_or_zero(pivot)
    shift = row_sum(tl.where(mask, x * (1.0 / TERMS) - pivot * (1.0 / TERMS), 0.0), sharers) * (TERMS / count)
    return coarsened(pivot + shift, tl.abs(shift))


@triton.jit
def second_moment(squares: tl.tensor, total: tl.tensor, lo: tl.tensor) -> tl.tensor:
    """Squares about hi, moved to hi + lo. An overflow stays inf; an infinite mean gives NaN."""
    m2 = squares - tl.where(squares == float("inf"), lo - lo, total * lo)
    return tl.where(m2 < 0, 0.0, m2)


@triton.jit
def update_lanes(total: tl.tensor, m2: tl.tensor, d: tl.tensor, mask: tl.tensor, seen: tl.tensor) -> tl.tuple:
    """Welford's step in every lane, after `seen` values, with no exchange between threads.

    A lane keeps its sum and not its mean, so that an infinity stays one.
    """
    delta = tl.where(mask, d - total * (1.0 / seen), 0.0)
    return total + tl.where(mask, d, 0.0), m2 + delta * delta * (seen / (seen + 1.0))


@triton.jit
def pool_lanes(
    total: tl.tensor, m2: tl.tensor, count: tl.tensor, population: tl.tensor, sharers: tl.tensor = None
) -> tl.tuple:
    """Chan's merge of the lanes, over which each row's `count` values were dealt in turn: lo and m2."""
    LANES: tl.constexpr = total.shape[1]
    rounds = (count // LANES).to(total.dtype)
    has_extra = tl.arange(0, LANES)[None, :] < count % LANES
    share = tl.where(has_extra, 1.0 / (rounds + 1.0), 1.0 / tl.maximum(rounds, 1.0))
    size = tl.where(has_extra, rounds + 1.0, rounds)
    lo = row_sum(total, sharers) / population
    delta = total * share - lo
    return lo, row_sum(m2 + size * delta * delta, sharers)

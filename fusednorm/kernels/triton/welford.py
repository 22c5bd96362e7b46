"""Welford's algorithm around a two-float mean. Tiles are [statistics, values]."""

import triton
import triton.language as tl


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
def inverse_std(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    shifted = variance + tl.full((), eps, variance.dtype)
    if variance.dtype == tl.float32:
        return tl.rsqrt(shifted)
    else:
        return 1.0 / tl.sqrt(shifted)


@triton.jit
def row_sum(values: tl.tensor, planes: tl.tensor = None) -> tl.tensor:
    """The sum of each row; or, given `planes`, of all the rows that share its plane."""
    sums = tl.sum(values, axis=1, keep_dims=True)
    if planes is not None:
        by_plane = tl.sum(tl.where(planes, sums, 0.0), axis=0, keep_dims=True)
        sums = tl.sum(tl.where(planes, by_plane, 0.0), axis=1, keep_dims=True)
    return sums


@triton.jit
def centre(x: tl.tensor, mask: tl.tensor, pivot: tl.tensor, count: tl.tensor, planes: tl.tensor = None) -> tl.tensor:
    """A finite float near the tile's mean, to serve as `hi`. The pivot keeps large values from overflowing.

    Bits far below the data's spread are dropped: `x - hi` would round them the same way for
    most x, and bias a mean that is close to zero.
    """
    pivot = finite_or_zero(pivot)
    shift = row_sum(tl.where(mask, x - pivot, 0.0), planes) / count
    mean = pivot + shift
    grid = tl.abs(shift) * tl.where(mean < 0, -256.0, 256.0)
    return finite_or_zero((mean - grid) + grid)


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
    total: tl.tensor, m2: tl.tensor, count: tl.tensor, population: tl.tensor, planes: tl.tensor = None
) -> tl.tuple:
    """Chan's merge of the lanes, over which each row's `count` values were dealt in turn: lo and m2."""
    LANES: tl.constexpr = total.shape[1]
    rounds = (count // LANES).to(total.dtype)
    has_extra = tl.arange(0, LANES)[None, :] < count % LANES
    share = tl.where(has_extra, 1.0 / (rounds + 1.0), 1.0 / tl.maximum(rounds, 1.0))
    size = tl.where(has_extra, rounds + 1.0, rounds)
    lo = row_sum(total, planes) / population
    delta = total * share - lo
    return lo, row_sum(m2 + size * delta * delta, planes)

"""Measures the Welford states of tiles, and differentiates them."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, store, widen
from fusednorm.kernels.triton.row_walk import load_or_zero
from fusednorm.kernels.triton.states import STATE_PLANES, load_state, report, store_state
from fusednorm.kernels.triton.tiles import leading, locate, offsets_at, place_among_sharers, sharing, tile_at
from fusednorm.kernels.triton.welford import centre, inverse, inverse_std, pool_lanes, scale_for, update_lanes


@triton.jit
def _request(
    x: tl.tensor, walk: tl.tuple, step: tl.tensor, BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """A tile as stored. Each is requested a step before its use, so that memory is busy during the arithmetic."""
    offsets, mask = tile_at(walk, step, BLOCK_R, INTERLEAVED)
    return tl.load(x + offsets, mask=mask, other=0.0)


@triton.jit
def _lane_sums(
    x: tl.tensor, first: tl.tensor, upcoming: tl.tensor, hi: tl.tensor, scale: tl.tensor, walk: tl.tuple,
    steps: tl.tensor, BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each lane's sum and m2 of scaled deviations from `hi`, given the first two tiles."""
    _offsets, mask = tile_at(walk, 0, BLOCK_R, INTERLEAVED)
    total = tl.where(mask, (widen(first, hi.dtype) - hi) * scale, 0.0)
    m2 = tl.zeros_like(total)
    for step in range(1, steps):
        d = (widen(upcoming, hi.dtype) - hi) * scale
        upcoming = _request(x, walk, step + 1, BLOCK_R, INTERLEAVED)
        _offsets, mask = tile_at(walk, step, BLOCK_R, INTERLEAVED)
        total, m2 = update_lanes(total, m2, d, mask, tl.cast(step, hi.dtype))
    return total, m2


@triton.jit
def _pooled(
    total: tl.tensor, m2: tl.tensor, count: tl.tensor, population: tl.tensor, sharers: tl.tensor, CENTER: tl.constexpr
) -> tl.tuple:
    lo, squares = pool_lanes(total, m2, count, population, sharers)
    if CENTER:
        return lo, squares
    else:
        return tl.zeros_like(lo), squares + population * lo * lo


@triton.jit
def measure(
    x: tl.tensor, walk: tl.tuple, eps: tl.tensor, ACC: tl.constexpr,
    BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr, SHARED: tl.constexpr, CENTER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The state of each lane's statistic, over this program's part. Without CENTER, squares are taken about 0."""
    _origin, live, _first, count, _stride, inner, lanes = walk
    sharers, lanes = sharing(walk, SHARED) if SHARED else None, lanes.to(ACC) if SHARED else 1.0
    first, second = _request(x, walk, 0, BLOCK_R, INTERLEAVED), _request(x, walk, 1, BLOCK_R, INTERLEAVED)
    if CENTER:
        to_leader = place_among_sharers(walk, SHARED) * (1 if INTERLEAVED else inner)
        pivot = load(x + offsets_at(walk, 0, INTERLEAVED) - to_leader, live, ACC)
        _offsets, mask = tile_at(walk, 0, BLOCK_R, INTERLEAVED)
        hi = centre(widen(first, ACC), mask, pivot, tl.minimum(count, BLOCK_R).to(ACC) * lanes, sharers)
    else:
        hi = tl.zeros(live.shape, ACC)
    steps, population = tl.cdiv(count, BLOCK_R), count.to(ACC) * lanes
    total, m2 = _lane_sums(x, first, second, hi, 1.0, walk, steps, BLOCK_R, INTERLEAVED)
    lo, squares = _pooled(total, m2, count, population, sharers, CENTER)
    scale, is_out_of_range = scale_for(squares, population, eps, live)
    if is_out_of_range:
        first, second = _request(x, walk, 0, BLOCK_R, INTERLEAVED), _request(x, walk, 1, BLOCK_R, INTERLEAVED)
        total, m2 = _lane_sums(x, first, second, hi, scale, walk, steps, BLOCK_R, INTERLEAVED)
        lo, squares = _pooled(total, m2, count, population, sharers, CENTER)
        lo *= inverse(scale)
    return tl.broadcast_to(population, hi.shape), hi, lo, squares, scale


@kernel
def moments_kernel(
    x: tl.tensor, mean: tl.tensor, spread: tl.tensor, stats: tl.tensor, states: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    correction: tl.float64, eps: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, ROOT: tl.constexpr,
) -> None:  # fmt: skip
    """With no room for partial `states`, each program owns its statistics, and reports them itself."""
    ACC: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    part, _, slot, _, _, walk = locate(
        (samples, outer, channels, inner, 1, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, 0, HUGE, False
    )
    state = measure(x, walk, eps, ACC, BLOCK_R, INTERLEAVED, PLANES, True)
    slots, leads = tl.cast(samples, tl.int64) * tl.cast(channels, tl.int64), leading(walk, PLANES)
    if states is None:
        report(state, None, mean, spread, stats, slot, slots, leads, correction, 0.0, ROOT, False, False)
    else:
        store_state(states + part * STATE_PLANES * slots + slot, slots, leads, state)


@triton.jit
def slope_of_spread(
    dspread: tl.tensor, spread_factor: tl.tensor, m2: tl.tensor, scale: tl.tensor, ROOT: tl.constexpr
) -> tl.tensor:
    """What multiplies x - mean in the gradient."""
    factor = tl.full((), spread_factor, dspread.dtype)
    slope = dspread * factor
    if ROOT:  # as in torch, a deviation of 0 has a slope of 0, unless it has no degrees of freedom
        slope = tl.where(m2 == 0, 0.0 * factor, slope * inverse_std(m2, 1.0, 0.0) * scale)
    return slope


@kernel
def moments_backward_kernel(
    x: tl.tensor, stats: tl.tensor, dspread: tl.tensor, dmean: tl.tensor, dx: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    spread_factor: tl.float64, mean_factor: tl.float64, eps: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, ROOT: tl.constexpr,
) -> None:  # fmt: skip
    """With no `stats`, each program owns its statistics, and measures them again."""
    ACC: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    _, _, slot, live, count, walk = locate(
        (samples, outer, channels, inner, 1, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, 0, HUGE, True
    )
    constant = load_or_zero(dmean, slot, live, ACC) * tl.full((), mean_factor, ACC)
    if dspread is not None:
        slope = load(dspread + slot, live, ACC)
        if stats is None:
            _, hi, lo, m2, scale = measure(x, walk, eps, ACC, BLOCK_R, INTERLEAVED, PLANES, True)
        else:
            _, hi, lo, m2, scale = load_state(stats + slot, tl.cast(samples, tl.int64) * channels, live)
        slope = slope_of_spread(slope, spread_factor, m2, scale, ROOT)
    steps = tl.cdiv(count, BLOCK_R)
    for step in range(steps):
        offsets, mask = tile_at(walk, steps - 1 - step, BLOCK_R, INTERLEAVED)
        if dspread is None:  # x plays no part, and an inf in it must not become a NaN
            store(dx + offsets, constant, mask)
        else:
            store(dx + offsets, ((load(x + offsets, mask, ACC) - hi) - lo) * slope + constant, mask)

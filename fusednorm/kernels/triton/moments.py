"""Partial Welford states of tiles, and their merge."""

import triton
import triton.language as tl

from fusednorm.kernels import contracts
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, store, widen
from fusednorm.kernels.triton.terms import outputs_of, term_count, term_max, term_sum, terms_at
from fusednorm.kernels.triton.tiles import locate, offsets_at, place_in_plane, planes_of, tile_at
from fusednorm.kernels.triton.welford import (
    centre,
    divide,
    finite_or_zero,
    inverse,
    pool_lanes,
    root,
    scale_for,
    second_moment,
    update_lanes,
)

STATE_PLANES = tl.constexpr(contracts.STATE_PLANES)


@triton.jit
def store_state(state: tl.tensor, plane: tl.tensor, live: tl.tensor, values: tl.tuple) -> None:
    for index in tl.static_range(STATE_PLANES):
        tl.store(state + index * plane, values[index], mask=live)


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
    total: tl.tensor, m2: tl.tensor, count: tl.tensor, population: tl.tensor, planes: tl.tensor, CENTER: tl.constexpr
) -> tl.tuple:
    lo, squares = pool_lanes(total, m2, count, population, planes)
    if CENTER:
        return lo, squares
    else:
        return tl.zeros_like(lo), squares + population * lo * lo


@triton.jit
def measure(
    x: tl.tensor, walk: tl.tuple, eps: tl.tensor, ACC: tl.constexpr,
    BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr, PLANES: tl.constexpr, CENTER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The state of each channel, over this program's part. Without CENTER, squares are taken about 0."""
    _origin, live, _first, count, _stride, inner = walk
    planes = planes_of(walk, PLANES) if PLANES > 1 else None
    lanes = inner.to(ACC) if PLANES > 1 else 1.0  # of one channel
    first, second = _request(x, walk, 0, BLOCK_R, INTERLEAVED), _request(x, walk, 1, BLOCK_R, INTERLEAVED)
    if CENTER:
        pivot = load(x + offsets_at(walk, 0, INTERLEAVED) - place_in_plane(walk, PLANES), live, ACC)
        _offsets, mask = tile_at(walk, 0, BLOCK_R, INTERLEAVED)
        hi = centre(widen(first, ACC), mask, pivot, tl.minimum(count, BLOCK_R).to(ACC) * lanes, planes)
    else:
        hi = tl.zeros(live.shape, ACC)
    steps, population = tl.cdiv(count, BLOCK_R), count.to(ACC) * lanes
    total, m2 = _lane_sums(x, first, second, hi, 1.0, walk, steps, BLOCK_R, INTERLEAVED)
    lo, squares = _pooled(total, m2, count, population, planes, CENTER)
    scale, is_out_of_range = scale_for(squares, population, eps, live)
    if is_out_of_range:
        first, second = _request(x, walk, 0, BLOCK_R, INTERLEAVED), _request(x, walk, 1, BLOCK_R, INTERLEAVED)
        total, m2 = _lane_sums(x, first, second, hi, scale, walk, steps, BLOCK_R, INTERLEAVED)
        lo, squares = _pooled(total, m2, count, population, planes, CENTER)
        lo *= inverse(scale)
    return population, hi, lo, squares, scale


@kernel
def moments_kernel(
    x: tl.tensor, states: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64, eps: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr,
) -> None:  # fmt: skip
    part, _, slot, live, _, walk = locate(
        (samples, outer, channels, inner, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE, False
    )
    state = measure(x, walk, eps, states.dtype.element_ty, BLOCK_R, INTERLEAVED, PLANES, True)
    slots = tl.cast(samples, tl.int64) * tl.cast(channels, tl.int64)
    store_state(states + part * STATE_PLANES * slots + slot, slots, live & (place_in_plane(walk, PLANES) == 0), state)


@triton.jit
def _load_states(
    states: tl.tensor, slots: tl.tensor, start: tl.tensor, walk: tl.tuple,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    offsets, _, mask = terms_at(start, walk, POOL, MEMBERS, TERMS)
    at = states + offsets
    count = tl.load(at, mask=mask, other=0.0)
    hi, lo = tl.load(at + slots, mask=mask, other=0.0), tl.load(at + 2 * slots, mask=mask, other=0.0)
    return count, hi, lo, tl.load(at + 3 * slots, mask=mask, other=0.0), tl.load(at + 4 * slots, mask=mask, other=1.0)


@triton.jit
def _pooled_sums(
    states: tl.tensor, slots: tl.tensor, terms: tl.tensor, walk: tl.tuple, hi: tl.tensor, scale: tl.tensor,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sum of all scaled deviations from `hi`, and of their squares."""
    totals = tl.zeros((TERMS, hi.shape[1], MEMBERS), hi.dtype)
    squares = totals
    for start in range(0, terms, TERMS):
        n, part_hi, part_lo, part_m2, part_scale = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        delta, change = tl.where(n > 0, (part_hi - hi) + part_lo, 0.0) * scale, inverse(part_scale) * scale
        totals += n * delta
        squares += part_m2 * change * change + n * delta * delta
    return term_sum(totals), term_sum(squares)


@triton.jit
def _report(out: tl.tensor, value: tl.tensor, live: tl.tensor, momentum: tl.tensor, BLEND: tl.constexpr) -> None:
    if BLEND:
        value = load(out, live, value.dtype) * (1.0 - momentum) + value * momentum
        # Several threads hold each value: all must have read the old one before any writes.
        tl.debug_barrier()
    store(out, value, live)


@kernel
def merge_kernel(
    states: tl.tensor, batches: tl.tensor, mean: tl.tensor, spread: tl.tensor, stats: tl.tensor,
    parts: tl.int64, slots: tl.int64, part_stride: tl.int64, correction: tl.float64, momentum: tl.float64,
    eps: tl.float64,
    POOL: tl.constexpr, TERMS: tl.constexpr, OUTPUTS: tl.constexpr, MEMBERS: tl.constexpr,
    ROOT: tl.constexpr, BLEND: tl.constexpr,
) -> None:  # fmt: skip
    """Chan's merge of many states at once, by the same centred sums as the values in a tile."""
    ACC: tl.constexpr = states.dtype.element_ty
    slots = tl.cast(slots, tl.int64)
    statistics, terms = slots // POOL, term_count(parts, POOL, MEMBERS)
    statistic = outputs_of(tl.program_id(0), OUTPUTS)
    live = statistic < statistics
    walk, zeros = (statistic, live, parts, part_stride), tl.zeros((TERMS, OUTPUTS, MEMBERS), ACC)

    counts, highest = zeros, zeros - float("inf")
    for start in range(0, terms, TERMS):
        n, part_hi, _, _, _ = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        counts += n
        highest = tl.where(n > 0, tl.maximum(highest, part_hi), highest)
    count, pivot = term_sum(counts), finite_or_zero(term_max(highest))
    divisor = tl.maximum(count, 1.0)

    totals = zeros
    for start in range(0, terms, TERMS):
        n, part_hi, part_lo, _, _ = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        totals += n * (1.0 / divisor) * ((part_hi - pivot) + part_lo)
    hi = finite_or_zero(pivot + term_sum(totals))

    total, squares = _pooled_sums(states, slots, terms, walk, hi, 1.0, POOL, MEMBERS, TERMS)
    scale, is_out_of_range = scale_for(squares, divisor, eps, live)
    if is_out_of_range:
        total, squares = _pooled_sums(states, slots, terms, walk, hi, scale, POOL, MEMBERS, TERMS)
    lo = divide(total, divisor)
    m2 = second_moment(squares, total, lo)
    lo *= inverse(scale)
    store_state(stats + statistic, statistics, live, (count, hi, lo, m2, scale))

    freedom = tl.maximum(count.to(tl.float64) - tl.full((), correction, tl.float64), 0.0).to(ACC)
    rate = tl.full((), momentum, ACC) if batches is None else 1.0 / tl.load(batches).to(ACC)
    if BLEND:
        live = live & (freedom > 0)
    if mean is not None:
        _report(mean + statistic, hi + lo, live, rate, BLEND)
    if spread is not None:
        variance, unit = divide(m2, freedom), inverse(scale)
        _report(spread + statistic, (root(variance) if ROOT else variance * unit) * unit, live, rate, BLEND)

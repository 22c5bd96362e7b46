"""Partial Welford states of tiles, and their merge."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.terms import outputs_of, term_count, term_max, term_sum, terms_at
from fusednorm.kernels.triton.tiles import locate, offsets_at, place_in_plane, planes_of, tile_at
from fusednorm.kernels.triton.welford import (
    centre,
    divide,
    finite_or_zero,
    pool_lanes,
    root,
    second_moment,
    update_lanes,
)


@triton.jit
def store_state(state: tl.tensor, plane: tl.tensor, live: tl.tensor, values: tl.tuple) -> None:
    for index in tl.static_range(4):
        tl.store(state + index * plane, values[index], mask=live)


@kernel
def moments_kernel(
    x: tl.tensor, states: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = states.dtype.element_ty
    part, _, slot, live, count, walk = locate(
        (samples, outer, channels, inner, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE, False
    )
    place, planes = place_in_plane(walk, PLANES), planes_of(walk, PLANES) if PLANES > 1 else None
    lanes = tl.cast(inner, ACC) if PLANES > 1 else 1.0  # of one channel
    offsets, mask = tile_at(walk, 0, BLOCK_R, INTERLEAVED)
    first = load(x + offsets, mask, ACC)
    pivot = load(x + offsets_at(walk, 0, INTERLEAVED) - place, live, ACC)
    # Each tile is requested a step before its use, so that memory is busy during the arithmetic.
    offsets, next_mask = tile_at(walk, 1, BLOCK_R, INTERLEAVED)
    upcoming = tl.load(x + offsets, mask=next_mask, other=0.0)
    hi = centre(first, mask, pivot, tl.minimum(count, BLOCK_R).to(ACC) * lanes, planes)
    total = tl.where(mask, first - hi, 0.0)
    m2 = tl.zeros_like(total)
    for step in range(1, tl.cdiv(count, BLOCK_R)):
        d = upcoming.to(ACC) - hi
        offsets, next_mask = tile_at(walk, step + 1, BLOCK_R, INTERLEAVED)
        upcoming = tl.load(x + offsets, mask=next_mask, other=0.0)
        total, m2 = update_lanes(total, m2, d, tile_at(walk, step, BLOCK_R, INTERLEAVED)[1], tl.cast(step, ACC))
    population = count.to(ACC) * lanes
    lo, squares = pool_lanes(total, m2, count, population, planes)
    slots = tl.cast(samples, tl.int64) * tl.cast(channels, tl.int64)
    store_state(states + part * 4 * slots + slot, slots, live & (place == 0), (population, hi, lo, squares))


@triton.jit
def _load_states(
    states: tl.tensor, slots: tl.tensor, start: tl.tensor, walk: tl.tuple,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    offsets, _, mask = terms_at(start, walk, POOL, MEMBERS, TERMS)
    at = states + offsets
    count = tl.load(at, mask=mask, other=0.0)
    hi, lo = tl.load(at + slots, mask=mask, other=0.0), tl.load(at + 2 * slots, mask=mask, other=0.0)
    return count, hi, lo, tl.load(at + 3 * slots, mask=mask, other=0.0)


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
        n, part_hi, _, _ = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        counts += n
        highest = tl.where(n > 0, tl.maximum(highest, part_hi), highest)
    count, pivot = term_sum(counts), finite_or_zero(term_max(highest))
    divisor = tl.maximum(count, 1.0)

    totals = zeros
    for start in range(0, terms, TERMS):
        n, part_hi, part_lo, _ = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        totals += n * ((part_hi - pivot) + part_lo)
    hi = finite_or_zero(pivot + term_sum(totals) / divisor)

    totals, squares = zeros, zeros
    for start in range(0, terms, TERMS):
        n, part_hi, part_lo, part_m2 = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        delta = (part_hi - hi) + part_lo
        totals += n * delta
        squares += part_m2 + n * delta * delta
    total = term_sum(totals)
    lo = divide(total, divisor)
    m2 = second_moment(term_sum(squares), total, lo)
    store_state(stats + statistic, statistics, live, (count, hi, lo, m2))

    freedom = tl.maximum(count.to(tl.float64) - tl.full((), correction, tl.float64), 0.0).to(ACC)
    rate = tl.full((), momentum, ACC) if batches is None else 1.0 / tl.load(batches).to(ACC)
    if BLEND:
        live = live & (freedom > 0)
    if mean is not None:
        _report(mean + statistic, hi + lo, live, rate, BLEND)
    if spread is not None:
        variance = divide(m2, freedom)
        _report(spread + statistic, root(variance) if ROOT else variance, live, rate, BLEND)

"""Welford states in memory: storing, merging and reporting them."""

import triton
import triton.language as tl

from fusednorm.kernels import contracts
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.terms import outputs_of, term_count, term_max, term_sum, terms_at
from fusednorm.kernels.triton.welford import coarsened, divide, finite_or_zero, inverse, root, scale_for, second_moment

STATE_PLANES = tl.constexpr(contracts.STATE_PLANES)


@triton.jit
def store_state(state: tl.tensor, plane: tl.tensor, live: tl.tensor, values: tl.tuple) -> None:
    for index in tl.static_range(STATE_PLANES):
        tl.store(state + index * plane, values[index], mask=live)


@triton.jit
def load_state(at: tl.tensor, plane: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A lane that is not live gets the state of no values."""
    plane = tl.cast(plane, tl.int64)
    count = tl.load(at, mask=live, other=0.0)
    hi, lo = tl.load(at + plane, mask=live, other=0.0), tl.load(at + 2 * plane, mask=live, other=0.0)
    return count, hi, lo, tl.load(at + 3 * plane, mask=live, other=0.0), tl.load(at + 4 * plane, mask=live, other=1.0)


@triton.jit
def _load_states(
    states: tl.tensor, slots: tl.tensor, start: tl.tensor, walk: tl.tuple,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    offsets, _, mask = terms_at(start, walk, POOL, MEMBERS, TERMS)
    return load_state(states + offsets, slots, mask)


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
def _merged(
    states: tl.tensor, slots: tl.tensor, walk: tl.tuple, eps: tl.tensor,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Chan's merge of many states at once, by the same centred sums as the values in a tile."""
    statistic, live, parts, _ = walk
    terms, zeros = (
        term_count(parts, POOL, MEMBERS),
        tl.zeros((TERMS, statistic.shape[1], MEMBERS), states.dtype.element_ty),
    )

    counts, highest = zeros, zeros - float("inf")
    for start in range(0, terms, TERMS):
        n, part_hi, _lo, _m2, _scale = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        counts += n
        highest = tl.where(n > 0, tl.maximum(highest, part_hi), highest)
    count, pivot = term_sum(counts), finite_or_zero(term_max(highest))
    divisor = tl.maximum(count, 1.0)

    totals = zeros
    for start in range(0, terms, TERMS):
        n, part_hi, part_lo, _m2, _scale = _load_states(states, slots, start, walk, POOL, MEMBERS, TERMS)
        totals += n * (1.0 / divisor) * ((part_hi - pivot) + part_lo)
    hi = finite_or_zero(pivot + term_sum(totals))

    total, squares = _pooled_sums(states, slots, terms, walk, hi, 1.0, POOL, MEMBERS, TERMS)
    scale, is_out_of_range = scale_for(squares, divisor, eps, live)
    if is_out_of_range:
        total, squares = _pooled_sums(states, slots, terms, walk, hi, scale, POOL, MEMBERS, TERMS)
    lo = divide(total, divisor)
    m2 = second_moment(squares, total, lo)
    coarse = coarsened(hi, finite_or_zero(tl.sqrt(m2 / divisor) * inverse(scale)))
    return count, coarse, (hi - coarse) + lo * inverse(scale), m2, scale


@triton.jit
def _write(out: tl.tensor, value: tl.tensor, live: tl.tensor, rate: tl.tensor, BLEND: tl.constexpr) -> None:
    if BLEND:
        value = load(out, live, value.dtype) * (1.0 - rate) + value * rate
        # Several threads hold each value: all must have read the old one before any writes.
        tl.debug_barrier()
    store(out, value, live)


@triton.jit
def freedom_of(count: tl.tensor, correction: tl.tensor) -> tl.tensor:
    return tl.maximum(count.to(tl.float64) - tl.full((), correction, tl.float64), 0.0).to(count.dtype)


@triton.jit
def report(
    state: tl.tuple, batches: tl.tensor, mean: tl.tensor, spread: tl.tensor, stats: tl.tensor,
    statistic: tl.tensor, statistics: tl.tensor, live: tl.tensor, correction: tl.tensor, momentum: tl.tensor,
    ROOT: tl.constexpr, BLEND: tl.constexpr, COUNTS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes all that follows from the state of a whole statistic."""
    count, hi, lo, m2, scale = state
    if stats is not None:
        store_state(stats + statistic, tl.cast(statistics, tl.int64), live, state)
    freedom = freedom_of(count, correction)
    rate = tl.full((), momentum, hi.dtype) if batches is None or COUNTS else 1.0 / tl.load(batches).to(hi.dtype)
    if BLEND:
        live = live & (freedom > 0)
    if mean is not None:
        _write(mean + statistic, hi + lo, live, rate, BLEND)
    if spread is not None:
        variance, unit = divide(m2, freedom), inverse(scale)
        _write(spread + statistic, (root(variance) if ROOT else variance * unit) * unit, live, rate, BLEND)
    if COUNTS:
        is_first = tl.program_id(0) == 0
        counted = tl.load(batches, mask=is_first) + 1
        tl.debug_barrier()
        tl.store(batches, counted, mask=is_first)


@kernel
def merge_kernel(
    states: tl.tensor, batches: tl.tensor, mean: tl.tensor, spread: tl.tensor, stats: tl.tensor,
    parts: tl.int64, slots: tl.int64, part_stride: tl.int64, correction: tl.float64, momentum: tl.float64,
    eps: tl.float64,
    POOL: tl.constexpr, TERMS: tl.constexpr, OUTPUTS: tl.constexpr, MEMBERS: tl.constexpr,
    ROOT: tl.constexpr, BLEND: tl.constexpr, COUNTS: tl.constexpr,
) -> None:  # fmt: skip
    statistic, statistics = outputs_of(tl.program_id(0), OUTPUTS), tl.cast(slots, tl.int64) // POOL
    live = statistic < statistics
    state = _merged(states, slots, (statistic, live, parts, part_stride), eps, POOL, MEMBERS, TERMS)
    report(state, batches, mean, spread, stats, statistic, statistics, live, correction, momentum, ROOT, BLEND, COUNTS)

"""Normalisation by channel statistics, forward."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.activations import activate
from fusednorm.kernels.triton.checksums import checksum_terms, store_part
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, narrow, store, widen
from fusednorm.kernels.triton.moments import measure
from fusednorm.kernels.triton.states import load_state, report, store_state
from fusednorm.kernels.triton.tiles import leading, locate, tile_at
from fusednorm.kernels.triton.welford import inverse_std


@triton.jit
def statistic_of(slot: tl.tensor, pool: tl.tensor, POOLED: tl.constexpr) -> tl.tensor:
    return slot // tl.cast(pool, slot.dtype) if POOLED else slot


@triton.jit
def rstd_of(state: tl.tuple, live: tl.tensor, eps: tl.tensor) -> tl.tensor:
    count, _, _, m2, scale = state
    return tl.where(live, inverse_std(m2 / count, scale, eps), 0.0)


@triton.jit
def load_affine(weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, live: tl.tensor, ACC: tl.constexpr) -> tl.tuple:
    gain = tl.full(live.shape, 1.0, ACC) if weight is None else load(weight + channel, live, ACC)
    return gain, tl.zeros(live.shape, ACC) if bias is None else load(bias + channel, live, ACC)


@triton.jit
def affine(
    d: tl.tensor, scale: tl.tensor, shift: tl.tensor, residual: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    # An explicit fma, so that backward finds the same side of a ReLU as forward did.
    z = tl.fma(d, tl.broadcast_to(scale, d.shape), tl.broadcast_to(shift, d.shape))
    if residual is not None:
        z += load(residual + offsets, mask, d.dtype)
    return z


@kernel
def normalize_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, y: tl.tensor, stats: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, pool: tl.int64, span: tl.int64,
    statistics: tl.int64, eps: tl.float64, momentum: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, GROUPS: tl.constexpr, HUGE: tl.constexpr, STAGES: tl.constexpr, POOLED: tl.constexpr,
    ACTIVATION: tl.constexpr, SOURCE: tl.constexpr, COUNTS: tl.constexpr,
) -> None:  # fmt: skip
    """The SOURCE of the statistics is "x" itself, "stats" or "running"."""
    ACC: tl.constexpr = stats.dtype.element_ty
    SHARED: tl.constexpr = PLANES + GROUPS
    part, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, pool, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, GROUPS, HUGE, True
    )
    statistic, leads = statistic_of(slot, pool, POOLED), leading(walk, SHARED) & (part == 0)
    gain, shift = load_affine(weight, bias, channel, live, ACC)
    if SOURCE == "x":
        state = measure(x, walk, eps, ACC, BLOCK_R, INTERLEAVED, SHARED, True)
    elif SOURCE == "stats":
        state = load_state(stats + statistic, statistics, live)
    else:
        one = tl.full(live.shape, 1.0, ACC)
        state = (one, load(running_mean + channel, live, ACC), one - 1.0, load(running_var + channel, live, ACC), one)
        store_state(stats + channel, statistics, leads, state)
    _, hi, lo, _, _ = state
    scale, steps = rstd_of(state, live, eps) * gain, tl.cdiv(count, BLOCK_R)
    if SOURCE == "x":
        report(
            state, batches, running_mean, running_var, stats, statistic, statistics, leads, 1.0, momentum,
            False, True, COUNTS,
        )  # fmt: skip
    for step in tl.range(steps, num_stages=STAGES):
        offsets, mask = tile_at(walk, steps - 1 - step, BLOCK_R, INTERLEAVED)
        z = affine((load(x + offsets, mask, ACC) - hi) - lo, scale, shift, residual, offsets, mask)
        store(y + offsets, activate(z, negative_slope, ACTIVATION), mask)


@kernel
def rebuild_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor,
    y: tl.tensor, checksum: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, pool: tl.int64, span: tl.int64,
    statistics: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, POOLED: tl.constexpr, ACTIVATION: tl.constexpr, STEPWISE: tl.constexpr,
) -> None:  # fmt: skip
    """It must give the bits of `normalize_kernel`, so both take the same steps from the same state."""
    ACC: tl.constexpr = stats.dtype.element_ty
    RESULT: tl.constexpr = y.dtype.element_ty
    _, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, pool, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, 0, HUGE, False
    )
    state = load_state(stats + statistic_of(slot, pool, POOLED), statistics, live)
    gain, shift = load_affine(weight, bias, channel, live, ACC)
    _, hi, lo, _, _ = state
    scale, terms = rstd_of(state, live, eps) * gain, tl.zeros((BLOCK_C, BLOCK_R), tl.uint32)
    for step in range(tl.cdiv(count, BLOCK_R)):
        offsets, mask = tile_at(walk, step, BLOCK_R, INTERLEAVED)
        z = affine((load(x + offsets, mask, ACC) - hi) - lo, scale, shift, None, offsets, mask)
        if STEPWISE:
            z = widen(narrow(z, RESULT), ACC)
        if residual is not None:
            z += load(residual + offsets, mask, ACC)
            if STEPWISE:
                z = widen(narrow(z, RESULT), ACC)
        result = narrow(activate(z, negative_slope, ACTIVATION), RESULT)
        tl.store(y + offsets, result, mask=mask)
        terms += checksum_terms(result, offsets, mask)
    store_part(checksum, terms)

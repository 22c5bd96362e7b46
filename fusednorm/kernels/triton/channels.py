"""Normalisation by channel statistics, forward and backward."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.activations import activate, through_activation
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.moments import store_state
from fusednorm.kernels.triton.tiles import locate, place_in_plane, planes_of, tile_at
from fusednorm.kernels.triton.welford import inverse_std, row_sum


@triton.jit
def _statistic(slot: tl.tensor, pool: tl.tensor, POOLED: tl.constexpr) -> tl.tensor:
    return slot // tl.cast(pool, slot.dtype) if POOLED else slot


@triton.jit
def _load_state(state: tl.tensor, plane: tl.tensor, live: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """Count, hi, lo and rstd."""
    plane = tl.cast(plane, tl.int64)
    count = tl.load(state, mask=live, other=1.0)
    hi, lo = tl.load(state + plane, mask=live, other=0.0), tl.load(state + 2 * plane, mask=live, other=0.0)
    m2, scale = tl.load(state + 3 * plane, mask=live, other=1.0), tl.load(state + 4 * plane, mask=live, other=1.0)
    return count, hi, lo, inverse_std(m2 / count, scale, eps)


@triton.jit
def _load_affine(weight: tl.tensor, bias: tl.tensor, index: tl.tensor, live: tl.tensor, rstd: tl.tensor) -> tl.tuple:
    scale = rstd if weight is None else rstd * load(weight + index, live, rstd.dtype)
    return scale, tl.zeros_like(rstd) if bias is None else load(bias + index, live, rstd.dtype)


@triton.jit
def _affine(
    d: tl.tensor, scale: tl.tensor, shift: tl.tensor, residual: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    # An explicit fma, so that backward finds the same side of a ReLU as forward did.
    z = tl.fma(d, tl.broadcast_to(scale, d.shape), tl.broadcast_to(shift, d.shape))
    if residual is not None:
        z += load(residual + offsets, mask, d.dtype)
    return z


@kernel
def normalize_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor,
    running_mean: tl.tensor, running_var: tl.tensor, y: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    statistics: tl.int64, pool: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, POOLED: tl.constexpr, ACTIVATION: tl.constexpr,
    MEAN_ONLY: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    part, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE, True
    )
    if running_mean is None:
        _, hi, lo, rstd = _load_state(stats + _statistic(slot, pool, POOLED), statistics, live, eps)
    else:
        hi, variance = load(running_mean + channel, live, ACC), load(running_var + channel, live, ACC)
        lo, rstd = tl.zeros_like(hi), inverse_std(variance, 1.0, eps)
        leads = live & (part == 0) & (place_in_plane(walk, PLANES) == 0)
        store_state(stats + channel, statistics, leads, (lo + 1.0, hi, lo, variance, lo + 1.0))
    if MEAN_ONLY:
        scale, shift = _load_affine(weight, bias, slot, live, tl.full(hi.shape, 1.0, ACC))
    else:
        scale, shift = _load_affine(weight, bias, channel, live, rstd)
    steps = tl.cdiv(count, BLOCK_R)
    for step in range(steps):
        offsets, mask = tile_at(walk, steps - 1 - step, BLOCK_R, INTERLEAVED)
        z = _affine((load(x + offsets, mask, ACC) - hi) - lo, scale, shift, residual, offsets, mask)
        store(y + offsets, activate(z, negative_slope, ACTIVATION), mask)


@kernel
def grad_sums_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor,
    dy: tl.tensor, dresidual: tl.tensor, partials: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    statistics: tl.int64, pool: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, POOLED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    part, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE, False
    )
    _, hi, lo, rstd = _load_state(stats + _statistic(slot, pool, POOLED), statistics, live, eps)
    scale, shift = _load_affine(weight, bias, channel, live, rstd)
    totals, products = tl.zeros((BLOCK_C, BLOCK_R), ACC), tl.zeros((BLOCK_C, BLOCK_R), ACC)
    for step in range(tl.cdiv(count, BLOCK_R)):
        offsets, mask = tile_at(walk, step, BLOCK_R, INTERLEAVED)
        d = tl.where(mask, (load(x + offsets, mask, ACC) - hi) - lo, 0.0)
        g = load(dy + offsets, mask, ACC)
        if ACTIVATION is not None:
            g = through_activation(g, _affine(d, scale, shift, residual, offsets, mask), negative_slope, ACTIVATION)
            if dresidual is not None:
                store(dresidual + offsets, g, mask)
        totals += g
        products += g * (d * rstd)
    planes = planes_of(walk, PLANES) if PLANES > 1 else None
    slots, parts = (
        tl.cast(statistics, tl.int64) * pool,
        tl.cdiv(tl.cast(outer if INTERLEAVED else outer * inner, tl.int64), span),
    )
    at, leads = partials + part * slots + slot, live & (place_in_plane(walk, PLANES) == 0)
    tl.store(at, row_sum(totals, planes), mask=leads)
    tl.store(at + parts * slots, row_sum(products, planes), mask=leads)


@kernel
def grad_input_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor,
    dy: tl.tensor, sums: tl.tensor, dx: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, span: tl.int64,
    statistics: tl.int64, pool: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, POOLED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    _, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE, True
    )
    statistic = _statistic(slot, pool, POOLED)
    population, hi, lo, rstd = _load_state(stats + statistic, statistics, live, eps)
    scale, shift = _load_affine(weight, bias, channel, live, rstd)
    if sums is not None:
        constant = load(sums + statistic, live, ACC) / population * rstd
        slope = load(sums + statistics + statistic, live, ACC) / population * rstd
    steps = tl.cdiv(count, BLOCK_R)
    for step in range(steps):
        offsets, mask = tile_at(walk, steps - 1 - step, BLOCK_R, INTERLEAVED)
        g = load(dy + offsets, mask, ACC)
        if sums is not None or ACTIVATION is not None:
            d = (load(x + offsets, mask, ACC) - hi) - lo
        if ACTIVATION is not None:
            g = through_activation(g, _affine(d, scale, shift, residual, offsets, mask), negative_slope, ACTIVATION)
        g *= scale
        if sums is not None:
            g -= d * rstd * slope + constant
        store(dx + offsets, g, mask)

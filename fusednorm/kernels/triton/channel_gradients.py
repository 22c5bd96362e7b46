"""Normalisation by channel statistics, backward."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.activations import through_activation
from fusednorm.kernels.triton.channels import affine, load_affine, rstd_of, statistic_of
from fusednorm.kernels.triton.launch import kernel
from fusednorm.kernels.triton.memory import load, narrow, store, widen
from fusednorm.kernels.triton.states import load_state
from fusednorm.kernels.triton.tiles import leading, locate, sharing, tile_at
from fusednorm.kernels.triton.welford import row_sum


@triton.jit
def _behind(
    dy: tl.tensor, d: tl.tensor, scale: tl.tensor, shift: tl.tensor, residual: tl.tensor, offsets: tl.tensor,
    mask: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of the activation's argument."""
    if ACTIVATION == "relu" and residual is not None:
        z = load(residual + offsets, mask, d.dtype)  # the saved result
    else:
        z = affine(d, scale, shift, residual, offsets, mask)
    return through_activation(dy, z, negative_slope, ACTIVATION)


@triton.jit
def _load_dy(dy: tl.tensor, second_dy: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    g = load(dy + offsets, mask, ACC)
    if second_dy is not None:
        g = widen(narrow(g + load(second_dy + offsets, mask, ACC), dy.dtype.element_ty), ACC)
    return g


@triton.jit
def _channel_sums(
    x: tl.tensor, residual: tl.tensor, dy: tl.tensor, second_dy: tl.tensor, dresidual: tl.tensor, norm: tl.tuple,
    walk: tl.tuple, steps: tl.tensor, negative_slope: tl.tensor,
    BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr, PLANES: tl.constexpr, ACTIVATION: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of g and of g * x̂, over this program's part. g is dy behind the activation, and so also `dresidual`."""
    hi, lo, rstd, scale, shift = norm
    ACC: tl.constexpr = hi.dtype
    totals, products = tl.zeros((hi.shape[0], BLOCK_R), ACC), tl.zeros((hi.shape[0], BLOCK_R), ACC)
    for step in tl.range(steps, num_stages=STAGES):
        offsets, mask = tile_at(walk, step, BLOCK_R, INTERLEAVED)
        from_hi = tl.where(mask, load(x + offsets, mask, ACC) - hi, 0.0)
        g = _load_dy(dy, second_dy, offsets, mask, ACC)
        if ACTIVATION is not None:
            g = _behind(g, from_hi - lo, scale, shift, residual, offsets, mask, negative_slope, ACTIVATION)
        if dresidual is not None:
            store(dresidual + offsets, g, mask)
        totals += g
        products += g * (from_hi * rstd)
    sharers = sharing(walk, PLANES) if PLANES else None
    # `lo` comes off afterwards, since taking it from each value would round them all the same way.
    total = row_sum(totals, sharers)
    return total, row_sum(products, sharers) - total * (lo * rstd)


@kernel
def grad_sums_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor,
    dy: tl.tensor, second_dy: tl.tensor, dresidual: tl.tensor, partials: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, pool: tl.int64, span: tl.int64,
    statistics: tl.int64, parts: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, HUGE: tl.constexpr, STAGES: tl.constexpr, POOLED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    part, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, pool, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, 0, HUGE, False
    )
    state = load_state(stats + statistic_of(slot, pool, POOLED), statistics, live)
    gain, shift = load_affine(weight, bias, channel, live, ACC)
    _, hi, lo, _, _ = state
    rstd, steps = rstd_of(state, live, eps), tl.cdiv(count, BLOCK_R)
    total, product = _channel_sums(
        x, residual, dy, second_dy, dresidual, (hi, lo, rstd, rstd * gain, shift), walk, steps, negative_slope,
        BLOCK_R, INTERLEAVED, PLANES, ACTIVATION, STAGES,
    )  # fmt: skip
    slots = tl.cast(statistics, tl.int64) * pool
    at, leads = partials + part * slots + slot, leading(walk, PLANES)
    tl.store(at, total, mask=leads)
    tl.store(at + parts * slots, product, mask=leads)


@kernel
def grad_input_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, stats: tl.tensor, dy: tl.tensor,
    second_dy: tl.tensor, dx: tl.tensor, dresidual: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, sums: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, inner: tl.int64, pool: tl.int64, span: tl.int64,
    statistics: tl.int64, eps: tl.float64, negative_slope: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, GROUPS: tl.constexpr, HUGE: tl.constexpr, STAGES: tl.constexpr, POOLED: tl.constexpr,
    ACTIVATION: tl.constexpr, SOURCE: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """The SOURCE of the sums over each statistic says what `sums` is.

    - "x": this kernel takes them itself. Given `sums`, it leaves each channel's there, as one part of partials.
    - "sums": they are complete. Running statistics need none.

    If GATED, `dresidual` holds dy behind the activation, which saves reading the residual.
    """
    ACC: tl.constexpr = stats.dtype.element_ty
    part, channel, slot, live, count, walk = locate(
        (samples, outer, channels, inner, pool, span), BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, GROUPS, HUGE, True
    )
    statistic, slots = statistic_of(slot, pool, POOLED), tl.cast(statistics, tl.int64) * pool
    state = load_state(stats + statistic, statistics, live)
    gain, shift = load_affine(weight, bias, channel, live, ACC)
    population, hi, lo, _, _ = state
    rstd, steps = rstd_of(state, live, eps), tl.cdiv(count, BLOCK_R)
    scale, leads = rstd * gain, leading(walk, PLANES) & (part == 0)
    if SOURCE == "x":
        total, product = _channel_sums(
            x, residual, dy, second_dy, dresidual, (hi, lo, rstd, scale, shift), walk, steps, negative_slope,
            BLOCK_R, INTERLEAVED, PLANES, ACTIVATION, STAGES,
        )  # fmt: skip
        if sums is not None:
            tl.store(sums + slot, total, mask=leads)
            tl.store(sums + slots + slot, product, mask=leads)
        if GATED:
            tl.debug_barrier()  # another thread may have written what this one reads next
    elif sums is not None:
        total, product = load(sums + statistic, live, ACC), load(sums + statistics + statistic, live, ACC)
    if dbias is not None:
        store(dbias + channel, total, leads)
    if dweight is not None:
        store(dweight + channel, product, leads)
    if SOURCE == "x":
        total, product = total * gain, product * gain
        if GROUPS:
            total, product = row_sum(total, sharing(walk, GROUPS)), row_sum(product, sharing(walk, GROUPS))
    FROZEN: tl.constexpr = SOURCE == "sums" and sums is None
    if not FROZEN:
        constant, slope = total / population * rstd, product / population * rstd
    for step in tl.range(steps, num_stages=STAGES):
        offsets, mask = tile_at(walk, steps - 1 - step, BLOCK_R, INTERLEAVED)
        g = load(dresidual + offsets, mask, ACC) if GATED else _load_dy(dy, second_dy, offsets, mask, ACC)
        if not FROZEN or (ACTIVATION is not None and not GATED):
            d = (load(x + offsets, mask, ACC) - hi) - lo
        if ACTIVATION is not None and not GATED:
            g = _behind(g, d, scale, shift, residual, offsets, mask, negative_slope, ACTIVATION)
        g *= scale
        if not FROZEN:
            g -= d * rstd * slope + constant
        store(dx + offsets, g, mask)

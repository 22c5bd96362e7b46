"""LayerNorm and RMSNorm over the channels of an NCHW tensor.

In the terms of a channel view, a program takes a block of `channels`, which here are positions, down all of `outer`.
Its second sweep reads from the L2 cache.
"""

from typing import Any

import triton.language as tl

from fusednorm.kernels.contracts import RowBackwardOperands, RowGradients, RowNorm, RowOperands, RowResults
from fusednorm.kernels.description import Launch, Launches, scratch
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_plans import planner_for
from fusednorm.kernels.triton.launch import Launcher, building, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.moments import measure
from fusednorm.kernels.triton.partials import finishing
from fusednorm.kernels.triton.row_walk import affine, load_gain, load_or_zero, load_stats, store_stats
from fusednorm.kernels.triton.tiles import locate, tile_at
from fusednorm.kernels.triton.welford import capped, inverse_std, row_sum, slope_unless_capped


@kernel
def columns_forward_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, stats: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, span: tl.int64, eps: tl.float64, weight_offset: tl.float64,
    largest_rstd: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, HUGE: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    _, _, slot, live, count, walk = locate(
        (samples, outer, channels, 1, 1, span), BLOCK_C, BLOCK_R, ALIGN, True, 0, 0, HUGE, False
    )
    population, hi, lo, m2, scale = measure(x, walk, eps, ACC, BLOCK_R, True, 0, CENTER)
    rstd = capped(inverse_std(m2 / population, scale, eps), largest_rstd)
    store_stats(stats + slot, tl.cast(samples, tl.int64) * channels, live, (rstd, hi, lo), CENTER)
    for step in range(tl.cdiv(count, BLOCK_R)):
        offsets, mask = tile_at(walk, step, BLOCK_R, True)
        feature = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        gain = load_gain(weight, feature, feature < count, weight_offset, ACC)
        xhat = ((load(x + offsets, mask, ACC) - hi) - lo) * rstd
        store(y + offsets, affine(xhat, gain, load_or_zero(bias, feature, feature < count, ACC)), mask)


@kernel
def columns_backward_kernel(
    x: tl.tensor, weight: tl.tensor, stats: tl.tensor, dy: tl.tensor, dx: tl.tensor, partials: tl.tensor,
    samples: tl.int64, outer: tl.int64, channels: tl.int64, span: tl.int64, weight_offset: tl.float64,
    largest_rstd: tl.float64,
    BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, HUGE: tl.constexpr, CENTER: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = stats.dtype.element_ty
    _, _, slot, live, count, walk = locate(
        (samples, outer, channels, 1, 1, span), BLOCK_C, BLOCK_R, ALIGN, True, 0, 0, HUGE, False
    )
    rstd, hi, lo = load_stats(stats + slot, tl.cast(samples, tl.int64) * channels, live, CENTER)
    totals, products = tl.zeros((BLOCK_C, BLOCK_R), ACC), tl.zeros((BLOCK_C, BLOCK_R), ACC)
    for step in range(tl.cdiv(count, BLOCK_R)):
        offsets, mask = tile_at(walk, step, BLOCK_R, True)
        feature = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        xhat = tl.where(mask, ((load(x + offsets, mask, ACC) - hi) - lo) * rstd, 0.0)
        g, gain = load(dy + offsets, mask, ACC), load_gain(weight, feature, feature < count, weight_offset, ACC)
        if partials is not None:
            own = partials + tl.program_id(0).to(tl.int64) * outer + feature
            tl.store(own, tl.sum(g, 0, keep_dims=True), mask=feature < count)
            own += tl.num_programs(0).to(tl.int64) * outer
            tl.store(own, tl.sum(g * xhat, 0, keep_dims=True), mask=feature < count)
        totals += g * gain
        products += g * gain * xhat
    if dx is not None:
        share = 1.0 / count.to(ACC)
        constant, slope = row_sum(totals) * share if CENTER else 0.0, row_sum(products) * share
        slope = slope_unless_capped(slope, rstd, largest_rstd)
        for step in range(tl.cdiv(count, BLOCK_R)):
            offsets, mask = tile_at(walk, step, BLOCK_R, True)
            feature = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
            xhat = ((load(x + offsets, mask, ACC) - hi) - lo) * rstd
            g = load(dy + offsets, mask, ACC) * load_gain(weight, feature, feature < count, weight_offset, ACC)
            store(dx + offsets, (g - constant - xhat * slope) * rstd, mask)


_forward, _backward = Launcher(columns_forward_kernel), Launcher(columns_backward_kernel)


def _launch(launcher: Launcher, norm: RowNorm, view: ChannelView, tensors: tuple[Any, ...]) -> tuple[Launch, int]:
    """Returns the launch, and its number of programs."""
    tiling = planner_for(view, tensors[0].dtype, card_of(tensors[0]), "column").whole_columns()
    kernel = launcher.build(tiling.warps, tensors, **tiling.constants, CENTER=norm.center).bind(
        tiling.columns,
        span=tiling.steps * tiling.constants["BLOCK_R"],
        eps=norm.eps,
        weight_offset=norm.weight_offset,
        largest_rstd=norm.largest_rstd,
        **view._asdict(),
    )
    return Launch(kernel, tensors), tiling.columns


@building
def columns_forward(norm: RowNorm, view: ChannelView, given: RowOperands, results: RowResults) -> Launches:
    launch, _ = _launch(_forward, norm, view, (given.x, given.weight, given.bias, results.y, results.stats))
    return [launch]


@building
def columns_backward(norm: RowNorm, view: ChannelView, given: RowBackwardOperands, wanted: RowGradients) -> Launches:
    partials = None if wanted.dweight is None and wanted.dbias is None else scratch(given.stats)
    launch, programs = _launch(
        _backward, norm, view, (given.x, given.weight, given.stats, given.dy, wanted.dx, partials)
    )
    if partials is None:
        return [launch]
    parameters = ChannelView(1, 1, view.outer, 1)
    return [launch, finishing(parameters, programs, partials, dweight=wanted.dweight, dbias=wanted.dbias)]

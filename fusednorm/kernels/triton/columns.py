"""LayerNorm and RMSNorm over the channels of an NCHW tensor.

In the terms of a channel view, a program takes a block of `channels`, which here are positions, down all of `outer`.
Its second sweep reads from the L2 cache.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from fusednorm.kernels.contracts import ColumnNorm, RowBackwardOperands, RowGradients, RowOperands, RowResults
from fusednorm.kernels.launches import without_values
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_plans import planner_for
from fusednorm.kernels.triton.launch import BoundKernel, Launcher, TritonLaunch, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.moments import measure
from fusednorm.kernels.triton.partials import bind_finish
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


def _bind(launcher: Launcher, norm: ColumnNorm, view: ChannelView, examples: list[Any]) -> tuple[BoundKernel, int]:
    """Returns the kernel, and its number of programs."""
    tiling = planner_for(view, examples[0].dtype, card_of(examples[0]), "column").whole_columns()
    build = launcher.build(tiling.warps, examples, **tiling.constants, CENTER=norm.center)
    span = tiling.steps * tiling.constants["BLOCK_R"]
    return build.bind(tiling.columns, span=span, **view._asdict(), **norm._asdict()), tiling.columns


class ColumnsForwardLaunch(TritonLaunch):
    def __init__(self, norm: ColumnNorm, operands: RowOperands, results: RowResults) -> None:
        super().__init__(results.stats)
        self.norm = norm
        self.examples = without_values((operands.x, operands.weight, operands.bias, results.y, results.stats))

    def _schedule(self, view: ChannelView) -> BoundKernel:
        return _bind(_forward, self.norm, view, self.examples)[0]

    def __call__(
        self, view: ChannelView, x: Tensor, residual: None, weight: Tensor | None, bias: Tensor | None, gate: None,
        y: Tensor, total: None, stats: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x, weight, bias, y, stats)


class ColumnsBackwardLaunch(TritonLaunch):
    def __init__(self, norm: ColumnNorm, operands: RowBackwardOperands, wanted: RowGradients) -> None:
        x, weight, _, _, stats, dy, _ = operands
        super().__init__(stats)
        partials = None if wanted.dweight is None and wanted.dbias is None else stats
        self.norm, self.examples = norm, without_values((x, weight, stats, dy, wanted.dx, partials))
        self.dweight, self.dbias = without_values((wanted.dweight, wanted.dbias))

    def _schedule(self, view: ChannelView) -> tuple[BoundKernel, BoundKernel | None, int]:
        """Returns the kernel, the one that adds up its partial sums if any are wanted, and their count."""
        differentiate, programs = _bind(_backward, self.norm, view, self.examples)
        if (partials := self.examples[-1]) is None:
            return differentiate, None, 0
        finish = bind_finish(ChannelView(1, 1, view.outer, 1), programs, partials, self.dweight, self.dbias, None, None)
        return differentiate, finish, 2 * programs * view.outer

    def __call__(
        self, view: ChannelView, x: Tensor, weight: Tensor | None, bias: None, gate: None, stats: Tensor, dy: Tensor,
        dtotal: None, dx: Tensor | None, dresidual: None, dweight: Tensor | None, dbias: Tensor | None, dgate: None,
    ) -> None:  # fmt: skip
        differentiate, finish, count = self.schedule(view)
        partials = None if finish is None else self.scratch(count)
        differentiate(x, weight, stats, dy, dx, partials)
        if finish is not None:
            finish(partials, dweight, dbias, None, None)

"""The channel norms' backward: which kernels it runs, and on what."""

from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelSums,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.launches import without_values
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton import channel_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_gradients import grad_input_kernel, grad_sums_kernel
from fusednorm.kernels.triton.launch import BoundKernel, Launcher, TritonLaunch
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.sweeps import bind_sweep, norm_arguments

_grad_sums, _grad_input = Launcher(grad_sums_kernel), Launcher(grad_input_kernel)


class _Schedule(NamedTuple):
    arrangement: str  # as in `channel_plans`
    add_up: BoundKernel | None = None  # it leaves partial sums
    finish: BoundKernel | None = None  # it totals them
    differentiate: BoundKernel | None = None
    partials: int = 0  # their count


class _GradientLaunch(TritonLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelBackwardOperands, wanted: ChannelGradients) -> None:
        super().__init__(operands.stats)
        self.norm, self.card = norm, card_of(operands.x)
        self.operands = ChannelBackwardOperands(*without_values(operands))
        self.wanted = ChannelGradients(*without_values(wanted))

    def _bind_partials(self, view: ChannelView, tiling: Tiling) -> tuple[BoundKernel, int]:
        examples = (*self.operands, self.wanted.dresidual, self.operands.stats)
        return bind_sweep(_grad_sums, view, tiling, examples, True, **norm_arguments(self.norm))

    def _bind_dx(
        self, view: ChannelView, tiling: Tiling, source: str, wanted: ChannelGradients, sums: Tensor | None, **more: Any
    ) -> BoundKernel:
        is_gated = holds_gated_gradient(self.norm, self.operands, wanted.dresidual)
        arguments = norm_arguments(self.norm) | {"SOURCE": source, "GATED": is_gated} | more
        return bind_sweep(_grad_input, view, tiling, (*self.operands, *wanted, sums), source != "x", **arguments)[0]

    def _streamed_sums(self, view: ChannelView) -> _Schedule:
        add_up, parts = self._bind_partials(view, channel_plans.streamed(view, self.card.rules))
        stats, weight = self.operands.stats, self.operands.weight
        finish = bind_finish(view, parts, stats, self.wanted.dweight, self.wanted.dbias, weight, stats)
        return _Schedule("streamed", add_up, finish, None, 2 * parts * view.slots)


class ChannelsBackwardLaunch(_GradientLaunch):
    def _owned(self, view: ChannelView, tiling: Tiling) -> _Schedule:
        wanted, stats = self.wanted, self.operands.stats
        if view.samples == 1 or (wanted.dweight is None and wanted.dbias is None):
            return _Schedule("owned", differentiate=self._bind_dx(view, tiling, "x", wanted, None))
        differentiate = self._bind_dx(view, tiling, "x", wanted._replace(dweight=None, dbias=None), stats)
        over_samples = ChannelView(1, 1, view.channels, 1)
        finish = bind_finish(over_samples, view.samples, stats, wanted.dweight, wanted.dbias, None, None)
        return _Schedule("owned", None, finish, differentiate, 2 * view.slots)

    def _paired(self, view: ChannelView, tiling: Tiling) -> _Schedule:
        add_up, parts = self._bind_partials(view, tiling)
        differentiate = self._bind_dx(view, tiling, "partials", self.wanted, self.operands.stats, parts=parts)
        return _Schedule("paired", add_up, None, differentiate, 2 * parts * view.slots)

    def _streamed(self, view: ChannelView) -> _Schedule:
        schedule = self._streamed_sums(view) if needs_gradient_sums(self.norm, self.wanted) else _Schedule("streamed")
        if self.wanted.dx is None:
            return schedule
        tiling, rest = channel_plans.streamed(view, self.card.rules), self.wanted._replace(dweight=None, dbias=None)
        sums = None if self.norm.source is Source.RUNNING else self.operands.stats
        return schedule._replace(differentiate=self._bind_dx(view, tiling, "sums", rest, sums))

    def _schedule(self, view: ChannelView) -> _Schedule:
        if self.norm.source is Source.BATCH and self.wanted.dx is not None:
            if tiling := channel_plans.owned(view, self.card):
                return self._owned(view, tiling)
            if tiling := channel_plans.paired(view, self.card):
                return self._paired(view, tiling)
        return self._streamed(view)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None,
        dbias: Tensor | None,
    ) -> None:  # fmt: skip
        arrangement, add_up, finish, differentiate, count = self.schedule(view)
        partials = None if add_up is None and finish is None else self.scratch(count)
        if add_up is not None:
            add_up(x, residual, weight, bias, stats, dy, dresidual, partials)
        if arrangement == "streamed":
            sums = None
            if finish is not None:
                finish(partials, dweight, dbias, weight, sums := self.scratch(2 * view.statistics))
            if differentiate is not None:
                sums = None if self.norm.source is Source.RUNNING else sums
                differentiate(x, residual, weight, bias, stats, dy, dx, dresidual, None, None, sums)
        elif finish is None:
            differentiate(x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias, partials)
        else:  # each sample has left its own sums
            differentiate(x, residual, weight, bias, stats, dy, dx, dresidual, None, None, partials)
            finish(partials, dweight, dbias, None, None)


class ChannelSumsLaunch(_GradientLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelBackwardOperands, wanted: ChannelSums) -> None:
        super().__init__(norm, operands, ChannelGradients(None, *wanted[1:]))

    def _schedule(self, view: ChannelView) -> _Schedule:
        return self._streamed_sums(view)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, sums: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        _, add_up, finish, _, count = self.schedule(view)
        add_up(x, residual, weight, bias, stats, dy, dresidual, partials := self.scratch(count))
        finish(partials, dweight, dbias, weight, sums)


class ChannelDxLaunch(_GradientLaunch):
    def __init__(self, norm: ChannelNorm, operands: ChannelBackwardOperands, sums: Tensor, dx: Tensor) -> None:
        super().__init__(norm, operands, ChannelGradients(dx, None, None, None))

    def _schedule(self, view: ChannelView) -> BoundKernel:
        tiling = channel_plans.streamed(view, self.card.rules)
        return self._bind_dx(view, tiling, "sums", self.wanted, self.operands.stats)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, sums: Tensor, dx: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x, residual, weight, bias, stats, dy, dx, None, None, None, sums)

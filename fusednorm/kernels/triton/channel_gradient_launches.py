"""The channel norms' backward: which kernels it runs, and on what."""

from typing import NamedTuple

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
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_gradients import grad_input_kernel, grad_sums_kernel
from fusednorm.kernels.triton.channel_plans import ChannelPlanner, planner_for
from fusednorm.kernels.triton.launch import BoundKernel, Launcher, TritonLaunch
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.sweeps import bind_sweep, norm_arguments

_grad_sums, _grad_input = Launcher(grad_sums_kernel), Launcher(grad_input_kernel)


class _Schedule(NamedTuple):
    is_owned: bool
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

    def _planner(self, view: ChannelView) -> ChannelPlanner:
        return planner_for(view, self.operands.x.dtype, self.card)

    def _bind_dx(
        self, planner: ChannelPlanner, tiling: Tiling, source: str, wanted: ChannelGradients, sums: Tensor | None
    ) -> BoundKernel:
        is_gated = holds_gated_gradient(self.norm, self.operands, wanted.dresidual)
        arguments = norm_arguments(self.norm) | {"SOURCE": source, "GATED": is_gated}
        return bind_sweep(_grad_input, planner, tiling, (*self.operands, *wanted, sums), source != "x", **arguments)[0]

    def _streamed_sums(self, planner: ChannelPlanner) -> _Schedule:
        view, stats, wanted = planner.view, self.operands.stats, self.wanted
        examples = (*self.operands, wanted.dresidual, stats)
        add_up, parts = bind_sweep(_grad_sums, planner, planner.streamed(), examples, True, **norm_arguments(self.norm))
        finish = bind_finish(view, parts, stats, wanted.dweight, wanted.dbias, self.operands.weight, stats)
        return _Schedule(is_owned=False, add_up=add_up, finish=finish, partials=2 * parts * view.slots)


class ChannelsBackwardLaunch(_GradientLaunch):
    def _owned(self, planner: ChannelPlanner, tiling: Tiling) -> _Schedule:
        view, wanted, stats = planner.view, self.wanted, self.operands.stats
        if view.samples == 1 or (wanted.dweight is None and wanted.dbias is None):
            return _Schedule(is_owned=True, differentiate=self._bind_dx(planner, tiling, "x", wanted, None))
        differentiate = self._bind_dx(planner, tiling, "x", wanted._replace(dweight=None, dbias=None), stats)
        over_samples = ChannelView(1, 1, view.channels, 1)
        finish = bind_finish(over_samples, view.samples, stats, wanted.dweight, wanted.dbias, None, None)
        return _Schedule(is_owned=True, finish=finish, differentiate=differentiate, partials=2 * view.slots)

    def _streamed(self, planner: ChannelPlanner) -> _Schedule:
        needs_sums = needs_gradient_sums(self.norm, self.wanted)
        schedule = self._streamed_sums(planner) if needs_sums else _Schedule(is_owned=False)
        if self.wanted.dx is None:
            return schedule
        rest = self.wanted._replace(dweight=None, dbias=None)
        sums = None if self.norm.source is Source.RUNNING else self.operands.stats
        return schedule._replace(differentiate=self._bind_dx(planner, planner.streamed(), "sums", rest, sums))

    def _schedule(self, view: ChannelView) -> _Schedule:
        planner = self._planner(view)
        if self.norm.source is Source.BATCH and self.wanted.dx is not None and (tiling := planner.owned()):
            return self._owned(planner, tiling)
        return self._streamed(planner)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None,
        dbias: Tensor | None,
    ) -> None:  # fmt: skip
        is_owned, add_up, finish, differentiate, count = self.schedule(view)
        partials = None if finish is None else self.scratch(count)
        if add_up is not None:
            add_up(x, residual, weight, bias, stats, dy, dresidual, partials)
        if not is_owned:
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
        return self._streamed_sums(self._planner(view))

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
        planner = self._planner(view)
        return self._bind_dx(planner, planner.streamed(), "sums", self.wanted, self.operands.stats)

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, dy: Tensor, sums: Tensor, dx: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x, residual, weight, bias, stats, dy, dx, None, None, None, sums)

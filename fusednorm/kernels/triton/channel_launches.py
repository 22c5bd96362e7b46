"""The channel primitives: which kernels each one runs, and on what."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fusednorm.kernels.contracts import (
    NO_ACTIVATION,
    STATE_PLANES,
    Activation,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    Launch,
    MomentTensors,
    Report,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.layout import ChannelView, scratch
from fusednorm.kernels.triton import occupancy, plans
from fusednorm.kernels.triton.channels import grad_input_kernel, grad_sums_kernel, normalize_kernel
from fusednorm.kernels.triton.launch import Launcher
from fusednorm.kernels.triton.moments import merge_kernel, moments_kernel
from fusednorm.kernels.triton.partials import bind_finish

_moments, _merge, _normalize = Launcher(moments_kernel), Launcher(merge_kernel), Launcher(normalize_kernel)
_grad_sums, _grad_input = Launcher(grad_sums_kernel), Launcher(grad_input_kernel)


def _bind_sweep(
    launcher: Launcher,
    view: ChannelView,
    examples: Sequence[Tensor | None],
    eps: float,
    activation: Activation,
    **constants: Any,
) -> tuple[Launch, int]:
    """A kernel's sweep over the view, and into how many parts it cuts each channel."""
    tiling = plans.channel_tiling(view)
    build = launcher.build(
        tiling.warps, examples, **tiling.constants, POOLED=view.pool > 1, ACTIVATION=activation.name, **constants
    )
    parts, span = plans.channel_split(tiling, build.wave, occupancy.gpu(build.device).multiprocessors)
    return build.bind(
        parts * tiling.columns,
        **view._asdict(),
        span=span,
        statistics=view.statistics,
        eps=eps,
        negative_slope=activation.negative_slope,
    ), parts


def _bind_merge(parts: int, slots: int, pool: int, report: Report, tensors: MomentTensors) -> Launch:
    tile = plans.summing_tile(slots, parts, pool)
    build = _merge.build(plans.SUMMING_WARPS, tensors, **tile, ROOT=report.root, BLEND=report.blend)
    return build.bind(
        plans.cdiv(slots // pool, tile["OUTPUTS"]),
        parts=parts,
        slots=slots,
        part_stride=STATE_PLANES * slots,
        correction=report.correction,
        momentum=report.momentum,
        eps=report.eps,
    )


def moments(view: ChannelView, report: Report, tensors: MomentTensors) -> Launch:
    measure, parts = _bind_sweep(_moments, view, (tensors.x, tensors.stats), report.eps, NO_ACTIVATION)
    pool_parts = _bind_merge(parts, view.slots, view.pool, report, tensors._replace(x=tensors.stats))
    new_states = scratch(tensors.stats, parts * STATE_PLANES * view.slots)

    def launch(x: Tensor, batches: Tensor | None, mean: Tensor | None, spread: Tensor | None, stats: Tensor) -> None:
        states = new_states()
        measure(x, states)
        pool_parts(states, batches, mean, spread, stats)

    return launch


def merge(report: Report, tensors: MomentTensors) -> Launch:
    ranks, _, slots = tensors.x.shape
    return _bind_merge(ranks, slots, 1, report, tensors)


def channels_forward(norm: ChannelNorm, given: ChannelOperands, results: ChannelResults) -> Launch:
    (x, residual, weight, bias, running_mean, running_var, batches), (y, stats) = given, results
    measures = norm.source is Source.BATCH
    if measures:
        measure = moments(norm.view, norm.report, MomentTensors(x, batches, running_mean, running_var, stats))
        running_mean = running_var = None
    examples, mean_only = (
        (x, residual, weight, bias, stats, running_mean, running_var, y),
        norm.source is Source.MEAN_ONLY,
    )
    normalize, _ = _bind_sweep(_normalize, norm.view, examples, norm.eps, norm.activation, MEAN_ONLY=mean_only)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        if measures:
            measure(x, batches, running_mean, running_var, stats)
            running_mean = running_var = None
        normalize(x, residual, weight, bias, stats, running_mean, running_var, y)

    return launch


def channels_backward(
    norm: ChannelNorm,
    given: ChannelBackwardOperands,
    wanted: ChannelGradients,
    sum_over_ranks: Callable[[Tensor], None] | None,
) -> Launch:
    view, (x, residual, weight, bias, stats, dy) = norm.view, given
    takes_sums, frozen = needs_gradient_sums(norm, wanted), norm.source is Source.RUNNING
    gated = holds_gated_gradient(norm, given, wanted.dresidual)
    if takes_sums:
        add_up, parts = _bind_sweep(_grad_sums, view, (*given, wanted.dresidual, stats), norm.eps, norm.activation)
        finish = bind_finish(view, parts, stats, wanted.dweight, wanted.dbias, weight, None if frozen else stats)
        new_partials, new_sums = scratch(stats, 2 * parts * view.slots), scratch(stats, 2 * view.statistics)
    if wanted.dx is not None:
        residual, g, activation = (None, wanted.dresidual, NO_ACTIVATION) if gated else (residual, dy, norm.activation)
        examples = (x, residual, weight, bias, stats, g, None if frozen else stats, wanted.dx)
        differentiate, _ = _bind_sweep(_grad_input, view, examples, norm.eps, activation)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        sums = None if frozen else new_sums()
        if takes_sums:
            partials = new_partials()
            add_up(x, residual, weight, bias, stats, dy, dresidual, partials)
            finish(partials, dweight, dbias, weight, sums)
        if dx is not None:
            if sums is not None and sum_over_ranks is not None:
                sum_over_ranks(sums)
            differentiate(x, None if gated else residual, weight, bias, stats, dresidual if gated else dy, sums, dx)

    return launch

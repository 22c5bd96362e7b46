"""The channel primitives: which kernels each one runs, and on what."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusednorm.kernels.contracts import (
    STATE_PLANES,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    ChecksumLaunch,
    Launch,
    MomentGradientTensors,
    MomentTensors,
    RebuildOperands,
    Report,
    Source,
    holds_gated_gradient,
    needs_gradient_sums,
)
from fusednorm.kernels.layout import ChannelView, scratch
from fusednorm.kernels.slopes import spread_factor
from fusednorm.kernels.triton import channel_plans, plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_gradients import grad_input_kernel, grad_sums_kernel
from fusednorm.kernels.triton.channels import normalize_kernel, rebuild_kernel
from fusednorm.kernels.triton.checksums import room_for_parts
from fusednorm.kernels.triton.launch import Launcher
from fusednorm.kernels.triton.moments import moments_backward_kernel, moments_kernel
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.plans import Tiling
from fusednorm.kernels.triton.states import merge_kernel

_moments, _moments_backward = Launcher(moments_kernel), Launcher(moments_backward_kernel)
_merge, _normalize = Launcher(merge_kernel), Launcher(normalize_kernel)
_grad_sums, _grad_input = Launcher(grad_sums_kernel), Launcher(grad_input_kernel)
_rebuild = Launcher(rebuild_kernel)


def _bind_sweep(
    launcher: Launcher, view: ChannelView, tiling: Tiling, examples: Sequence[Any], splits: bool, **arguments: Any
) -> tuple[Launch, int]:
    """A kernel's sweep over the view, and into how many parts it cuts each column.

    `arguments` are numbers and constants, of which the kernel takes those that it names.
    """
    build = launcher.build(tiling.warps, examples, **tiling.constants, POOLED=view.pool > 1, **arguments)
    parts, span = 1, tiling.steps * tiling.constants["BLOCK_R"]
    if splits:
        parts, span = channel_plans.split(view, tiling, build.wave, card_of(examples[0]))
    sizes = view._asdict() | {"span": span, "statistics": view.statistics, "parts": parts}
    return build.bind(parts * tiling.columns, **sizes | arguments), parts


def _of_report(report: Report) -> dict[str, Any]:
    numbers = {"correction": report.correction, "momentum": report.momentum, "eps": report.eps}
    return numbers | {"ROOT": report.root, "BLEND": report.blend, "COUNTS": report.counts}


def _of_norm(norm: ChannelNorm) -> dict[str, Any]:
    return _of_report(norm.report) | {
        "ACTIVATION": norm.activation.name,
        "negative_slope": norm.activation.negative_slope,
    }


def _bind_merge(parts: int, slots: int, pool: int, report: Report, tensors: MomentTensors) -> Launch:
    tile, arguments = plans.summing_tile(slots, parts, pool), _of_report(report)
    build = _merge.build(plans.SUMMING_WARPS, tensors, **tile, **arguments)
    programs = plans.cdiv(slots // pool, tile["OUTPUTS"])
    return build.bind(programs, parts=parts, slots=slots, part_stride=STATE_PLANES * slots, **arguments)


def merge(report: Report, tensors: MomentTensors) -> Launch:
    ranks, _, slots = tensors.x.shape
    return _bind_merge(ranks, slots, 1, report, tensors)


def _bind_partial_states(view: ChannelView, tiling: Tiling, x: Tensor, stats: Tensor, eps: float) -> tuple[Launch, int]:
    return _bind_sweep(_moments, view, tiling, (x, None, None, None, stats), True, **_of_report(Report(eps=eps)))


def _bind_streamed_moments(view: ChannelView, tiling: Tiling, report: Report, tensors: MomentTensors) -> Launch:
    x, *_, stats = tensors
    assert stats is not None
    measure, parts = _bind_partial_states(view, tiling, x, stats, report.eps)
    pool_parts = _bind_merge(parts, view.slots, view.pool, report, tensors._replace(x=stats))
    new_states = scratch(stats, parts * STATE_PLANES * view.slots)

    def launch(x: Tensor, batches: Tensor | None, mean: Tensor | None, spread: Tensor | None, stats: Tensor) -> None:
        measure(x, None, None, None, states := new_states())
        pool_parts(states, batches, mean, spread, stats)

    return launch


def moments(view: ChannelView, report: Report, tensors: MomentTensors) -> Launch:
    card = card_of(tensors.x)
    tiling = channel_plans.moments_tiling(view, card)
    if tensors.stats is not None and (view.pool > 1 or not channel_plans.is_swept_whole(view, tiling, card)):
        return _bind_streamed_moments(view, tiling, report, tensors)
    measure, _ = _bind_sweep(_moments, view, tiling, (tensors.x, *tensors[2:], None), False, **_of_report(report))
    return lambda x, batches, mean, spread, stats: measure(x, mean, spread, stats, None)


def moments_backward(view: ChannelView, report: Report, tensors: MomentGradientTensors) -> Launch:
    tiling, count = channel_plans.moments_tiling(view, card_of(tensors.x)), view.outer * view.inner
    factors = {"spread_factor": spread_factor(count - report.correction, report.root), "mean_factor": 1 / count}
    splits = tensors.stats is not None
    return _bind_sweep(_moments_backward, view, tiling, tensors, splits, **_of_report(report), **factors)[0]


def channels_forward(norm: ChannelNorm, given: ChannelOperands, results: ChannelResults) -> Launch:
    view, card, stats = norm.view, card_of(given.x), results.stats
    streamed = channel_plans.streamed(view, card.rules)

    def bind(tiling: Tiling, source: str, operands: ChannelOperands, states: Tensor | None, **more: Any) -> Launch:
        arguments = _of_norm(norm) | {"SOURCE": source, "part_stride": STATE_PLANES * view.slots} | more
        return _bind_sweep(_normalize, view, tiling, (*operands, *results, states), source != "x", **arguments)[0]

    if norm.source is not Source.BATCH:
        normalize = bind(streamed, "running" if norm.source is Source.RUNNING else "stats", given, None)
        return lambda *tensors: normalize(*tensors, None)
    if tiling := channel_plans.owned(view, card):
        normalize = bind(tiling, "x", given, None)
        return lambda *tensors: normalize(*tensors, None)
    if tiling := channel_plans.paired(view, card):
        measure, parts = _bind_partial_states(view, tiling, given.x, stats, norm.eps)
        normalize = bind(tiling, "states", given, stats, parts=parts)
        new_states = scratch(stats, parts * STATE_PLANES * view.slots)

        def in_a_pair(x: Tensor, *others: Tensor | None) -> None:
            measure(x, None, None, None, states := new_states())
            normalize(x, *others, states)

        return in_a_pair
    x, residual, weight, bias, running_mean, running_var, batches = given
    reported = MomentTensors(x, batches, running_mean, running_var, stats)
    measure = _bind_streamed_moments(view, streamed, norm.report, reported)
    normalize = bind(streamed, "stats", ChannelOperands(x, residual, weight, bias), None, COUNTS=False)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        measure(x, batches, running_mean, running_var, stats)
        normalize(x, residual, weight, bias, None, None, None, y, stats, None)

    return launch


def channels_rebuild(norm: ChannelNorm, stepwise: bool, given: RebuildOperands, y: Tensor) -> ChecksumLaunch:
    tiling, examples = channel_plans.streamed(norm.view, card_of(y).rules), (*given, y, room_for_parts(y, 0)())
    rebuild, parts = _bind_sweep(_rebuild, norm.view, tiling, examples, True, **_of_norm(norm), STEPWISE=stepwise)
    new_checksum = room_for_parts(y, parts * tiling.columns)

    def launch(*tensors: Tensor | None) -> Tensor:
        rebuild(*tensors, checksum := new_checksum())
        return checksum

    return launch


def _bind_partials(
    norm: ChannelNorm, tiling: Tiling, given: ChannelBackwardOperands, dresidual: Tensor | None
) -> tuple[Launch, int]:
    return _bind_sweep(_grad_sums, norm.view, tiling, (*given, dresidual, given.stats), True, **_of_norm(norm))


def _bind_dx(
    norm: ChannelNorm, tiling: Tiling, source: str, given: ChannelBackwardOperands, wanted: ChannelGradients,
    sums: Tensor | None, **more: Any,
) -> Launch:  # fmt: skip
    arguments = _of_norm(norm) | {"SOURCE": source, "GATED": holds_gated_gradient(norm, given, wanted.dresidual)} | more
    return _bind_sweep(_grad_input, norm.view, tiling, (*given, *wanted, sums), source != "x", **arguments)[0]


def channel_sums(norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelSums) -> Launch:
    view, (sums, dresidual, dweight, dbias) = norm.view, wanted
    add_up, parts = _bind_partials(norm, channel_plans.streamed(view, card_of(given.x).rules), given, dresidual)
    finish = bind_finish(view, parts, given.stats, dweight, dbias, given.weight, sums)
    new_partials = scratch(given.stats, 2 * parts * view.slots)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        sums: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        add_up(x, residual, weight, bias, stats, dy, dresidual, partials := new_partials())
        finish(partials, dweight, dbias, weight, sums)

    return launch


def channel_dx(norm: ChannelNorm, given: ChannelBackwardOperands, sums: Tensor, dx: Tensor) -> Launch:
    tiling = channel_plans.streamed(norm.view, card_of(given.x).rules)
    differentiate = _bind_dx(norm, tiling, "sums", given, ChannelGradients(dx, None, None, None), sums)
    return lambda x, residual, weight, bias, stats, dy, sums, dx: differentiate(
        x, residual, weight, bias, stats, dy, dx, None, None, None, sums
    )


def _owned_backward(
    norm: ChannelNorm, tiling: Tiling, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launch:
    view, (_, _, dweight, dbias) = norm.view, wanted
    if view.samples == 1 or (dweight is None and dbias is None):
        differentiate = _bind_dx(norm, tiling, "x", given, wanted, None)
        return lambda *tensors: differentiate(*tensors, None)
    differentiate = _bind_dx(norm, tiling, "x", given, wanted._replace(dweight=None, dbias=None), given.stats)
    finish = bind_finish(ChannelView(1, 1, view.channels, 1), view.samples, given.stats, dweight, dbias, None, None)
    new_partials = scratch(given.stats, 2 * view.slots)

    def then_over_samples(*tensors: Tensor | None) -> None:
        *others, dweight, dbias = tensors
        differentiate(*others, None, None, partials := new_partials())
        finish(partials, dweight, dbias, None, None)

    return then_over_samples


def _paired_backward(
    norm: ChannelNorm, tiling: Tiling, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launch:
    add_up, parts = _bind_partials(norm, tiling, given, wanted.dresidual)
    differentiate = _bind_dx(norm, tiling, "partials", given, wanted, given.stats, parts=parts)
    new_partials = scratch(given.stats, 2 * parts * norm.view.slots)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        dx: Tensor, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        add_up(x, residual, weight, bias, stats, dy, dresidual, partials := new_partials())
        differentiate(x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias, partials)

    return launch


def _streamed_backward(norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelGradients) -> Launch:
    takes_sums, frozen, stats = needs_gradient_sums(norm, wanted), norm.source is Source.RUNNING, given.stats
    if takes_sums:
        add_up = channel_sums(norm, given, ChannelSums(stats, wanted.dresidual, wanted.dweight, wanted.dbias))
        new_sums = scratch(stats, 2 * norm.view.statistics)
    if wanted.dx is not None:
        tiling, rest = (
            channel_plans.streamed(norm.view, card_of(given.x).rules),
            wanted._replace(dweight=None, dbias=None),
        )
        differentiate = _bind_dx(norm, tiling, "sums", given, rest, None if frozen else stats)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        if takes_sums:
            add_up(x, residual, weight, bias, stats, dy, sums := new_sums(), dresidual, dweight, dbias)
        if dx is not None:
            differentiate(x, residual, weight, bias, stats, dy, dx, dresidual, None, None, None if frozen else sums)

    return launch


def channels_backward(norm: ChannelNorm, given: ChannelBackwardOperands, wanted: ChannelGradients) -> Launch:
    if norm.source is Source.BATCH and wanted.dx is not None:
        card = card_of(given.x)
        if tiling := channel_plans.owned(norm.view, card):
            return _owned_backward(norm, tiling, given, wanted)
        if tiling := channel_plans.paired(norm.view, card):
            return _paired_backward(norm, tiling, given, wanted)
    return _streamed_backward(norm, given, wanted)

"""The moments, and the channel norms' forward: which kernels each primitive runs, and on what."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    M2,
    NO_ACTIVATION,
    SCALE,
    STATE_PLANES,
    Activation,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    MomentBackwardOperands,
    Report,
    Reported,
)
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import normalize
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.moments import copy_running, merge_states, tile_states
from fusednorm.kernels.cpu.plans import Geometry, Tiling, cdiv, merging, tiling
from fusednorm.kernels.cpu.short_groups import short_groups_forward
from fusednorm.kernels.cpu.short_moments import short_moments_backward, short_moments_forward
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.description import Buffer, Launch, Launches, scratch
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.slopes import spread_slope


class ChannelsForward(NamedTuple):
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    mean: Pointer
    spread: Pointer
    batches: Pointer
    y: Pointer
    stats: Pointer
    states: Pointer
    geometry: Geometry
    interleaved: Constant
    correction: float
    root: int
    blend: int
    momentum: float
    eps: float
    counts: int
    activation: Constant
    negative_slope: float
    mean_only: int
    has_residual: Constant


_moments = Pipeline(ChannelsForward, tile_states, merge_states, together=2)
_merge = Pipeline(ChannelsForward, merge_states)
_standardize = Pipeline(ChannelsForward, tile_states, merge_states, normalize, together=3)
_normalize = Pipeline(ChannelsForward, normalize)
_normalize_by_running = Pipeline(ChannelsForward, copy_running, normalize)


def _launch(
    pipeline: Pipeline,
    report: Report,
    cut: Tiling,
    elements: int,
    tensors: dict[str, Any],
    activation: Activation = NO_ACTIVATION,
    mean_only: bool = False,
) -> Launch:
    tasks = {tile_states: cut.tiles, merge_states: cut.bundles, normalize: cut.tiles}
    tasks[copy_running] = cdiv(cut.geometry.channels, LANES)
    interleaved, code = cut.geometry.inner == 1, ACTIVATIONS.index(activation.name)
    has_residual = tensors.get("residual") is not None
    return pipeline.launch(
        pipeline.in_order(tensors),
        tasks=[tasks[kernel] for kernel in pipeline.kernels],
        elements=elements,
        numbers=(*cut.geometry, interleaved, *report, code, activation.negative_slope, mean_only, has_residual),
        slabs=cut.slabs if pipeline.together > 1 else 0,
        interleaved=interleaved,
        activation=code,
        has_residual=has_residual,
    )


def _partial_states(view: ChannelView, cut: Tiling, stats: Buffer) -> Buffer:
    """If each statistic has only one, it is merged in place."""
    parts = cut.geometry.parts
    return stats if parts == view.pool == 1 else scratch(stats, parts * STATE_PLANES * view.slots)


def moments(report: Report, view: ChannelView, x: Tensor, reported: Reported) -> Launches:
    if reported.stats is None:
        return [short_moments_forward(report, view, x, reported)]
    cut = tiling(view)
    tensors = reported._asdict() | {"x": x, "states": _partial_states(view, cut, reported.stats)}
    return [_launch(_moments, report, cut, view.numel, tensors)]


@dataclass
class _Coefficients:
    """dx is an affine function of x - mean. This writes the slope and the constant for each statistic."""

    report: Report
    count: int

    def __call__(self, stats: Tensor, dspread: Any, dmean: Any, slope: Tensor | None, constant: Tensor | None) -> None:
        if slope is not None:
            freedom, wide = self.count - self.report.correction, dspread.view(-1).to(stats.dtype)
            slope.copy_(spread_slope(wide, stats[M2], stats[SCALE], freedom, self.report.root))
        if constant is not None:
            constant.copy_(dmean.view(-1)).div_(self.count)


def _filling(view: ChannelView) -> Callable[[Tensor, Tensor], None]:
    def fill(dx: Tensor, constant: Tensor) -> None:
        blocks = dx.as_strided((view.numel,), (1,)).view(view.samples, view.outer, view.channels, view.inner)
        blocks.copy_(constant.view(view.samples, 1, view.channels, 1))

    return fill


def moments_backward(report: Report, view: ChannelView, given: MomentBackwardOperands, dx: Buffer) -> Launches:
    x, stats, dspread, dmean = given
    if stats is None:
        return [short_moments_backward(report, view, given, dx)]
    slope, constant = (None if gradient is None else scratch(stats, view.statistics) for gradient in (dspread, dmean))
    coefficients = Launch(_Coefficients(report, view.outer * view.inner), (stats, dspread, dmean, slope, constant))
    if slope is None:  # x plays no part, and an inf in it must not become a NaN
        return [coefficients, Launch(_filling(view), (dx, constant))]
    tensors = {"x": x, "weight": slope, "bias": constant, "y": dx, "stats": stats}
    return [coefficients, _launch(_normalize, report, tiling(view), view.numel, tensors, mean_only=True)]


def merge(report: Report, ranks: int, slots: int, states: Tensor, reported: Reported) -> Launches:
    cut, tensors = merging(ChannelView(1, 1, slots, 1), ranks), reported._asdict() | {"x": states, "states": states}
    return [_launch(_merge, report, cut, ranks * STATE_PLANES * slots, tensors)]


def channels_forward(norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults) -> Launches:
    if not norm.keeps_stats:
        return [short_groups_forward(norm, view, given, results.y)]
    cut = tiling(view)
    tensors = given._asdict() | results._asdict() | {"mean": given.running_mean, "spread": given.running_var}
    if not norm.from_input:
        return [_launch(_normalize_by_running, norm.report, cut, view.numel, tensors, norm.applied)]
    tensors["states"] = _partial_states(view, cut, results.stats)
    return [_launch(_standardize, norm.report, cut, view.numel, tensors, norm.applied)]


def channels_normalize(
    norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults
) -> Launches:
    tensors = given._asdict() | results._asdict()
    return [_launch(_normalize, norm.report, tiling(view), view.numel, tensors, norm.applied)]

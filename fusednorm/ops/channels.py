"""The passes of BatchNorm and GroupNorm, with an optional residual and activation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import (
    COUNT,
    HI,
    LO,
    M2,
    SCALE,
    STATE_PLANES,
    Activation,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
    ChannelResults,
    RebuildOperands,
    Source,
)
from fusednorm.kernels.layout import Strides, accumulator, has_strides, norm_view, strides_in_order
from fusednorm.ops import checks, dispatch, reference
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.define import (
    Binding,
    Launch,
    Operation,
    Pass,
    Saving,
    gradient_dtypes,
    only_wanted,
)
from fusednorm.ops.dispatch import Path
from fusednorm.ops.rebuilding import Rebuilder
from fusednorm.ops.second_order import Backward, differentiable

# The passes keep state for each channel of each sample, which a plane this small does not pay for.
SMALL_PLANE = {"cpu": 64, "triton": 2}


class ChannelSpec(NamedTuple):
    op: str
    groups: int  # 0 for BatchNorm
    eps: float
    activation: str | None
    negative_slope: float
    out_dtype: torch.dtype
    backend: str
    order: tuple[int, ...]  # of the result's dimensions in memory; with none, it is like the input
    frozen: bool = False  # normalise by the running statistics, and not by the input's
    momentum: float = 0.0
    counts: bool = False  # the kernel adds one to the count of batches
    ranks: str | None = None  # the process group that shares the statistics
    keeps_stats: bool = True  # else backward measures x again
    copies_input: bool = False  # each pass copies x into `order`, so that the node saves the original, as torch's does

    @property
    def applied(self) -> Activation:
        return Activation(self.activation, self.negative_slope)


class Wanted(NamedTuple):
    """The dtype of each gradient that is wanted."""

    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None


def new_like_input(x: Tensor, spec: ChannelSpec, dtype: torch.dtype) -> Tensor:
    """It is dense. A compiler may hand over x in another order than the plan saw, which is then kept if it can be."""
    strides = strides_in_order(x.shape, spec.order)
    if spec.order and (spec.copies_input or has_strides(x, strides)):
        return x.new_empty_strided(x.shape, strides, dtype=dtype)
    if spec.groups and not (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()):
        return x.new_empty(x.shape, dtype=dtype)
    return torch.empty_like(x, dtype=dtype)


def stats_shape(x: Tensor, spec: ChannelSpec) -> tuple[int, int]:
    return STATE_PLANES, (x.shape[0] * spec.groups if spec.groups else x.shape[1]) if spec.keeps_stats else 0


def norm_of(spec: ChannelSpec) -> ChannelNorm:
    source = Source.RUNNING if spec.frozen else Source.BATCH
    return ChannelNorm(source, spec.eps, spec.applied, spec.momentum, spec.counts, spec.keeps_stats)


def check_forward(op: str, given: ChannelOperands) -> None:
    x, residual, weight, bias, running_mean, running_var, _ = given
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    checks.operands(op, x, x.shape, residual=residual)


def allocate_forward(given: ChannelOperands, spec: ChannelSpec) -> ChannelResults:
    check_forward(spec.op, given)
    x = given.x
    return ChannelResults(
        y=new_like_input(x, spec, spec.out_dtype),
        stats=x.new_empty(stats_shape(x, spec), dtype=accumulator(x.dtype)),
    )


def _binding(
    primitive: Callable[..., Launch], given: Any, results: Any, spec: ChannelSpec, strides: Strides
) -> Binding:
    launch, channels = primitive(norm_of(spec), given, results), given.x.shape[1]

    def resize(shape: tuple[int, ...], strides: Strides, *examples: Any) -> tuple[Launch, tuple[int, int]] | None:
        view, plane = norm_view(shape, strides, spec.groups), math.prod(shape[2:])
        # The layout of a single pixel is ambiguous, and GroupNorm of small planes has other plans.
        is_special = (len(shape) > 2 and plane == 1) or (spec.groups and plane <= SMALL_PLANE[spec.backend])
        if shape[1] != channels or view.outer * view.inner < 2 or is_special:
            return None
        return partial(launch, view), (STATE_PLANES, view.statistics)

    needed = dict.fromkeys(("x", "residual", "dy"), strides)
    return Binding(
        partial(launch, norm_view(given.x.shape, strides, spec.groups)),
        needed,
        resize if channels > 1 and spec.keeps_stats else None,
    )


def _bind_forward(given: ChannelOperands, results: ChannelResults, spec: ChannelSpec) -> Binding:
    return _binding(kernels.load(spec.backend).channels_forward, given, results, spec, results.y.stride())


def check_backward(given: ChannelBackwardOperands, spec: ChannelSpec) -> None:
    x, residual, weight, bias, stats, dy = given
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, stats_shape(dy, spec))
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias)
    checks.operands(op, x, x.shape, residual=residual, dy=dy)


def allocate_backward(given: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelGradients:
    check_backward(given, spec)
    x = given.x

    def like_input(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else new_like_input(x, spec, dtype)

    def by_channel(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else x.new_empty(x.shape[1], dtype=dtype)

    return ChannelGradients(
        dx=like_input(wanted.dx_dtype),
        dresidual=like_input(wanted.dresidual_dtype),
        dweight=by_channel(wanted.dweight_dtype),
        dbias=by_channel(wanted.dbias_dtype),
    )


def _bind_backward(
    given: ChannelBackwardOperands, gradients: ChannelGradients, spec: ChannelSpec, wanted: Wanted
) -> Binding:
    x = given.x
    strides = (new_like_input(x, spec, x.dtype) if gradients.dx is None else gradients.dx).stride()
    return _binding(kernels.load(spec.backend).channels_backward, given, gradients, spec, strides)


# Without this tag Inductor restores eager's strides, which puts a transpose on each side of the op.
ANY_LAYOUT = [torch.Tag.flexible_layout]
FORWARD = Pass(
    "channel_norm", ChannelOperands, ChannelResults, [ChannelSpec], allocate_forward, _bind_forward, ANY_LAYOUT, 1
)
_BACKWARD = Pass(
    "channel_norm_backward",
    ChannelBackwardOperands,
    ChannelGradients,
    [ChannelSpec, Wanted],
    allocate_backward,
    _bind_backward,
    ANY_LAYOUT,
    channel_dim=1,
)


def _plan_rebuild(options: tuple[ChannelSpec, Activation | None], given: RebuildOperands) -> Run:
    """It uses the saved statistics, so that nothing is measured, updated or exchanged again.

    Given an activation, that and any residual were torch's own operators in forward.
    """
    spec, later_activation = options
    example = new_like_input(given.x, spec, spec.out_dtype)
    strides, new, backend = example.stride(), compat.allocator_like(example), kernels.load(spec.backend)
    view = norm_view(given.x.shape, strides, spec.groups)
    norm = norm_of(spec)._replace(source=Source.STATS, activation=later_activation or spec.applied)
    check_backward(ChannelBackwardOperands(*given, example), spec)
    if spec.keeps_stats:
        launch = backend.channels_rebuild(norm, later_activation is not None, given, example)
    else:
        normalize = backend.channels_forward(norm, ChannelOperands(*given[:4]), ChannelResults(example, given.stats))

    def run(given: RebuildOperands) -> tuple[Tensor, Tensor | None]:
        (x, residual, weight, bias, stats), y = given, new()
        if not has_strides(x, strides):
            x = x.new_empty_strided(x.shape, strides).copy_(x)
        if residual is not None and not has_strides(residual, strides):
            residual = residual.new_empty_strided(residual.shape, strides).copy_(residual)
        if spec.keeps_stats:
            return y, launch(view, x, residual, weight, bias, stats, y)
        normalize(view, x, residual, weight, bias, None, None, None, y, stats)
        return y, None

    return run


_planned_rebuild = planned(_plan_rebuild)


def _rebuild(
    spec: ChannelSpec, takes_steps: bool, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None,
    residual: Tensor | None, activation: Activation,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    options = spec, activation if takes_steps else None
    return _planned_rebuild(options, RebuildOperands(x, residual, weight, bias, stats))


def _rebuilder(given: ChannelOperands, spec: ChannelSpec) -> Rebuilder:
    takes_steps = spec.keeps_stats and spec.activation is None and given.residual is None
    run, place_of_stats = partial(_rebuild, spec, takes_steps), ChannelBackwardOperands._fields.index("stats")
    return Rebuilder(run, place_of_stats, spec.backend, given.residual is not None, takes_steps)


def saved_for_the_residual(residual: Tensor | None, spec: ChannelSpec) -> str | None:
    """Only an activation's slope depends on it. As in torch, a ReLU saves its result, which the next layer keeps."""
    if residual is None or spec.activation is None:
        return None
    return "y" if spec.activation == "relu" else "residual"


def _needs_no_input(given: ChannelOperands, spec: ChannelSpec) -> bool:
    """By running statistics a norm only scales and shifts, and the gradient of a bias is only a sum."""
    if spec.ranks is not None or accumulator(spec.out_dtype) != accumulator(given.x.dtype):
        return False
    if given.weight is not None and given.weight.requires_grad:
        return False
    if spec.frozen:
        return spec.activation in (None, "relu")
    return spec.activation is None and not given.x.requires_grad


def saving_of(given: ChannelOperands, spec: ChannelSpec) -> Saving:
    wanted = Wanted(*gradient_dtypes((given.x, given.residual, given.weight, given.bias)))
    spec = spec._replace(momentum=0.0, counts=False)  # so that a schedule for the momentum makes no new backward plans
    bias = None if spec.activation is None else "bias"
    if _needs_no_input(given, spec):
        saved = (None, "y" if spec.activation else None, "weight", None, "stats")
        return Saving(saved, (spec, wanted), rebuilder=Rebuilder(None, 0, spec.backend))
    return Saving(
        ("x", saved_for_the_residual(given.residual, spec), "weight", bias, "stats"),
        (spec, wanted),
        rebuilder=_rebuilder(given, spec),
    )


def plan_gradients(wanted: Wanted, activation: str | None, on_kernels: Callable[[Wanted], Run]) -> Run:
    """With no activation, the residual's gradient is dy itself, and no kernel need write it."""
    if activation is not None or wanted.dresidual_dtype is None:
        return on_kernels(wanted)
    others = wanted._replace(dresidual_dtype=None)
    run = on_kernels(others) if any(dtype is not None for dtype in others) else None

    def passing_dy_to_the_residual(given: ChannelBackwardOperands) -> Sequence[Tensor | None]:
        dx, _, dweight, dbias = (None, None, None, None) if run is None else run(given)
        return dx, given.dy, dweight, dbias

    return passing_dy_to_the_residual


def _scaled_gradients(spec: ChannelSpec, wanted: Wanted, given: ChannelBackwardOperands) -> Sequence[Tensor | None]:
    """The differentiable gradients of a norm that only scales and shifts. Their graph need not even hold dy."""
    _, y, weight, _, stats, dy = given
    g = dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)
    scale = (stats[M2] + spec.eps).rsqrt()
    dx = None if wanted.dx_dtype is None else g * reference.by_channel(scale if weight is None else scale * weight, g)
    dbias = None if wanted.dbias_dtype is None else g.sum((0, *range(2, g.dim())), dtype=stats.dtype)
    return only_wanted(wanted, (dx, g, None, dbias))


# For the operands of backward and then its gradients, the dimension along which the statistics are independent.
_BY_SAMPLE = (0, 0, None, None, None, 0), (0, 0, None, None)
_BY_CHANNEL = (1, 1, 0, 0, 1, 1), (1, 1, 0, 0)


def plan_backward(options: tuple[ChannelSpec, Wanted], given: ChannelBackwardOperands) -> Run:
    spec, wanted = options
    if given.dy is None:
        return lambda _: (None, None, None, None)
    path = dispatch.route_backward(spec.op, spec.backend, given).path

    def differentiably(given: ChannelBackwardOperands) -> Sequence[Tensor | None]:
        frozen = (given.stats[HI], given.stats[M2]) if spec.frozen else None
        standardized = reference.standardize_channels(given.x, spec.groups, spec.eps, frozen)
        return only_wanted(wanted, reference.channel_norm_backward(standardized, given, spec.applied))

    if path is Path.REFERENCE:
        check_backward(given, spec)
        knows_its_slope = spec.activation is None or (spec.activation == "relu" and given.residual is not None)
        if spec.frozen and wanted.dweight_dtype is None and knows_its_slope:
            return partial(_scaled_gradients, spec, wanted)
        if not dispatch.has_plain_operands(given):
            return differentiably
        dims = _BY_SAMPLE if spec.groups else _BY_CHANNEL
        return partial(differentiable, Backward(partial(_backward, options), differentiably, *dims))
    return plan_gradients(wanted, spec.activation, lambda some: _BACKWARD.plan(path, given, spec, some))


_backward = planned(plan_backward, channel_dim=1)
OPERATION = Operation("FusedChannelNorm", FORWARD, saving_of, _backward, ChannelBackwardOperands, 4)


def moments_in(stats: Tensor) -> reference.Moments:
    variance = stats[M2] / stats[COUNT] / stats[SCALE] / stats[SCALE]
    return reference.Moments(stats[HI] + stats[LO], variance, stats[COUNT])

"""The passes of BatchNorm and GroupNorm, with an optional residual and activation."""

from collections.abc import Callable, Sequence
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
    Source,
)
from fusednorm.kernels.layout import Strides, accumulator, has_strides, norm_view
from fusednorm.ops import checks, dispatch, inlined, reference
from fusednorm.ops.activations import activate
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.define import (
    Binding,
    Operation,
    Pass,
    Saving,
    gradient_dtypes,
    on_device_of,
    only_wanted,
    wants_grad,
)
from fusednorm.ops.dispatch import Path


class ChannelSpec(NamedTuple):
    op: str
    groups: int  # 0 for BatchNorm
    eps: float
    activation: str | None
    negative_slope: float
    out_dtype: torch.dtype
    backend: str
    frozen: bool = False  # normalise by the running statistics, and not by the input's
    momentum: float = 0.0
    counts: bool = False  # the kernel adds one to the count of batches
    ranks: str | None = None  # the process group that shares the statistics

    @property
    def applied(self) -> Activation:
        return Activation(self.activation, self.negative_slope)


class Wanted(NamedTuple):
    """The dtype of each gradient that is wanted."""

    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None


def _keeps_layout(x: Tensor) -> bool:
    """Like torch's, GroupNorm keeps channels_last and makes any other order contiguous."""
    return x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()


def new_like_input(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """Dense, in the order of x."""
    if groups and not _keeps_layout(x):
        return x.new_empty(x.shape, dtype=dtype)
    return torch.empty_like(x, dtype=dtype)


def stats_shape(x: Tensor, groups: int) -> tuple[int, int]:
    return STATE_PLANES, x.shape[0] * groups if groups else x.shape[1]


def norm_of(x: Tensor, strides: Strides, spec: ChannelSpec) -> ChannelNorm:
    source = Source.RUNNING if spec.frozen else Source.BATCH
    return ChannelNorm(
        norm_view(x.shape, strides, spec.groups), source, spec.eps, spec.applied, spec.momentum, spec.counts
    )


def check_forward(op: str, given: ChannelOperands) -> None:
    x, residual, weight, bias, running_mean, running_var, _ = given
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    checks.operands(op, x, x.shape, residual=residual)


def allocate_forward(given: ChannelOperands, spec: ChannelSpec) -> ChannelResults:
    check_forward(spec.op, given)
    x = given.x
    return ChannelResults(
        y=new_like_input(x, spec.groups, spec.out_dtype),
        stats=x.new_empty(stats_shape(x, spec.groups), dtype=accumulator(x.dtype)),
    )


def _bind_forward(given: ChannelOperands, results: ChannelResults, spec: ChannelSpec) -> Binding:
    strides = results.y.stride()
    launch = kernels.load(spec.backend).channels_forward(norm_of(given.x, strides, spec), given, results)
    return Binding(launch, {"x": strides, "residual": strides})


def check_backward(given: ChannelBackwardOperands, spec: ChannelSpec) -> None:
    x, residual, weight, bias, stats, dy = given
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, stats_shape(dy, spec.groups))
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias)
    checks.operands(op, x, x.shape, residual=residual, dy=dy)


def allocate_backward(given: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelGradients:
    check_backward(given, spec)
    x = given.x

    def like_input(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else new_like_input(x, spec.groups, dtype)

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
    strides = (new_like_input(x, spec.groups, x.dtype) if gradients.dx is None else gradients.dx).stride()
    launch = kernels.load(spec.backend).channels_backward(norm_of(x, strides, spec), given, gradients)
    return Binding(launch, {"x": strides, "residual": strides, "dy": strides})


# Without this tag Inductor restores eager's strides, which puts a transpose on each side of the op.
ANY_LAYOUT = [torch.Tag.flexible_layout]
_FORWARD = Pass(
    "channel_norm", ChannelOperands, ChannelResults, [ChannelSpec], allocate_forward, _bind_forward, ANY_LAYOUT
)
_BACKWARD = Pass(
    "channel_norm_backward",
    ChannelBackwardOperands,
    ChannelGradients,
    [ChannelSpec, Wanted],
    allocate_backward,
    _bind_backward,
    ANY_LAYOUT,
)


def _plan_rebuild(options: tuple[ChannelSpec], x: Tensor, weight: Any, bias: Any, stats: Tensor) -> Run:
    """By the saved statistics, so that nothing is measured, updated or exchanged again."""
    (spec,) = options
    example = new_like_input(x, spec.groups, spec.out_dtype)
    norm, new = norm_of(x, example.stride(), spec)._replace(source=Source.STATS), compat.allocator_like(example)
    given, results = ChannelOperands(x, None, weight, bias), ChannelResults(example, stats)
    launch = kernels.load(spec.backend).channels_forward(norm, given, results)

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor) -> Sequence[Tensor | None]:
        launch(x, None, weight, bias, None, None, None, y := new(), stats)
        return (y,)

    return on_device_of(x, run)


_rebuilt = planned(_plan_rebuild)


def saving_of(given: ChannelOperands, spec: ChannelSpec) -> Saving:
    wanted = Wanted(*gradient_dtypes((given.x, given.residual, given.weight, given.bias)))
    spec = spec._replace(momentum=0.0, counts=False)  # so that a schedule for the momentum makes no new backward plans
    # Only an activation's slope depends on the residual and the bias.
    residual, bias = (None, None) if spec.activation is None else ("residual", "bias")
    saving = Saving(("x", residual, "weight", bias, "stats"), (spec, wanted))
    if given.residual is not None:  # which may itself be rebuilt, and so on down the whole model
        return saving
    return saving._replace(
        rebuild=lambda *sources: _rebuilt((spec,), *sources)[0], rebuilt_from=("x", "weight", "bias", "stats")
    )


def plan_gradients(wanted: Wanted, activation: str | None, on_kernels: Callable[[Wanted], Run]) -> Run:
    """With no activation, the residual's gradient is dy itself, and no kernel need write it."""
    if activation is not None or wanted.dresidual_dtype is None:
        return on_kernels(wanted)
    others = Wanted(wanted.dx_dtype, None, wanted.dweight_dtype, wanted.dbias_dtype)
    run = on_kernels(others) if any(dtype is not None for dtype in others) else None

    def passing_dy_to_the_residual(*operands: Tensor | None) -> Sequence[Tensor | None]:
        *_, dy = operands
        dx, _, dweight, dbias = (None, None, None, None) if run is None else run(*operands)
        return dx, dy, dweight, dbias

    return passing_dy_to_the_residual


def _plan_backward(
    options: tuple[ChannelSpec, Wanted],
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor | None,
) -> Run:  # fmt: skip
    spec, wanted = options
    if dy is None:
        return lambda *_: (None, None, None, None)
    given = ChannelBackwardOperands(x, residual, weight, bias, stats, dy)
    path = dispatch.route_backward(spec.op, spec.backend, *given).path

    def differentiably(*operands: Tensor) -> Sequence[Tensor | None]:
        x, residual, weight, bias, stats, dy = operands
        frozen = (stats[HI], stats[M2]) if spec.frozen else None
        standardized = reference.standardize_channels(x, spec.groups, spec.eps, frozen)
        return only_wanted(
            wanted, reference.channel_norm_backward(standardized, residual, weight, bias, spec.applied, dy)
        )

    if path is Path.REFERENCE:
        check_backward(given, spec)
        return differentiably
    return plan_gradients(wanted, spec.activation, lambda some: _BACKWARD.plan(path, given, spec, some))


OPERATION = Operation("FusedChannelNorm", _FORWARD, saving_of, planned(_plan_backward), differentiable=4)


def in_plain_torch(path: Path, spec: ChannelSpec, given: ChannelOperands) -> tuple[Tensor, reference.Moments]:
    """The result, by the inlined or the reference maths, and the statistics that it used."""
    x, residual, weight, bias, running_mean, running_var, _ = given
    if spec.groups and not _keeps_layout(x):
        x = x.contiguous()
    if path is Path.INLINED and not spec.frozen:
        z, moments = inlined.channel_affine(x, weight, bias, spec.groups, spec.eps)
        z = reference.channel_affine(z, None, None, residual)
    else:
        frozen: Any = (running_mean, running_var) if spec.frozen else None
        xhat, _, moments = reference.standardize_channels(x, spec.groups, spec.eps, frozen)
        z = reference.channel_affine(xhat, weight, bias, residual)
    return activate(z, spec.applied).to(spec.out_dtype), moments


def gains_from_a_copy(path: Path, given: ChannelOperands, groups: int) -> bool:
    """Whether both passes would copy x, where one copy ahead of them would do."""
    x = given.x
    if path is not Path.KERNELS or x.is_contiguous() or not wants_grad(*given):
        return False
    return not has_strides(x, new_like_input(x, groups, x.dtype).stride())


def moments_in(stats: Tensor) -> reference.Moments:
    return reference.Moments(
        stats[HI] + stats[LO], stats[M2] / stats[COUNT] / stats[SCALE] / stats[SCALE], stats[COUNT]
    )

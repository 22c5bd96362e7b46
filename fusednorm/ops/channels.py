"""The passes of BatchNorm and GroupNorm, with an optional residual and activation."""

from functools import lru_cache
from typing import NamedTuple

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
from fusednorm.kernels.launches import SIZES_KEPT
from fusednorm.kernels.layout import (
    ChannelView,
    Strides,
    accumulator,
    has_strides,
    norm_view,
    order_of,
    strides_in_order,
)
from fusednorm.ops import checks, reference
from fusednorm.ops.calls import ChannelNormCall
from fusednorm.ops.custom_ops import CustomOp
from fusednorm.ops.launching import are_contiguous, contiguous, examples_of, laid_out, launch_scope, refuse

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
    """Returns a dense tensor. If a compiler hands over x in another order than planned, that is kept if it can be."""
    strides = strides_in_order(x.shape, spec.order)
    if spec.order and (spec.copies_input or has_strides(x, strides)):
        return x.new_empty_strided(x.shape, strides, dtype=dtype)
    if spec.groups and not (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()):
        return x.new_empty(x.shape, dtype=dtype)
    return torch.empty_like(x, dtype=dtype)


def stats_shape(shape: tuple[int, ...], spec: ChannelSpec) -> tuple[int, int]:
    if not spec.keeps_stats:
        return STATE_PLANES, 0
    return STATE_PLANES, shape[0] * spec.groups if spec.groups else shape[1]


def norm_of(spec: ChannelSpec) -> ChannelNorm:
    source = Source.RUNNING if spec.frozen else Source.BATCH
    return ChannelNorm(source, spec.eps, spec.applied, spec.momentum, spec.counts, spec.keeps_stats)


def check_forward(operands: ChannelOperands, spec: ChannelSpec | ChannelNormCall) -> None:
    op, (x, residual, weight, bias, running_mean, running_var, _) = spec.op, operands
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    checks.operands(op, x, x.shape, residual=residual)


def allocate_forward(operands: ChannelOperands, spec: ChannelSpec) -> ChannelResults:
    check_forward(operands, spec)
    x = operands.x
    return ChannelResults(
        y=new_like_input(x, spec, spec.out_dtype),
        stats=x.new_empty(stats_shape(x.shape, spec), dtype=accumulator(x.dtype)),
    )


def check_backward(operands: ChannelBackwardOperands, spec: ChannelSpec) -> None:
    x, residual, weight, bias, stats, dy = operands
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, stats_shape(dy.shape, spec))
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias)
    checks.operands(op, x, x.shape, residual=residual, dy=dy)


def allocate_backward(operands: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelGradients:
    check_backward(operands, spec)
    x = operands.x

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


class Geometry(NamedTuple):
    """How the kernels walk tensors of one shape."""

    view: ChannelView
    shape: tuple[int, ...]
    strides: Strides  # of every tensor of that shape
    stats_shape: tuple[int, int]


class ChannelPass:
    def __init__(self, name: str, x: Tensor, spec: ChannelSpec, *by_channel: Tensor | None) -> None:
        self.spec, self.scope, self.empty = spec, launch_scope(name, x.device), compat.empty_strided(x.device)
        self.has_strided_parameters, self.stats_dtype = not are_contiguous(*by_channel), accumulator(x.dtype)
        self.geometry, self.backend = lru_cache(SIZES_KEPT)(self._geometry), kernels.load(spec.backend)
        self.channels = x.shape[1] if any(tensor is not None for tensor in by_channel) else None
        result = new_like_input(torch.empty_strided(x.shape, x.stride(), device="meta"), spec, x.dtype)
        self.order = order_of(result)
        # A dimension of size 1 may have any stride, and torch's result may keep it. Such a plan serves one shape.
        is_usual = result.stride() == strides_in_order(x.shape, self.order) or not x.numel()
        self.odd_strides = None if is_usual else result.stride()

    def _geometry(self, size: torch.Size) -> Geometry | None:
        """Returns None if the parameters or the groups do not suit that shape."""
        shape = tuple(size)
        if self.channels not in (None, shape[1]) or shape[1] % (self.spec.groups or 1):
            return None
        strides = self.odd_strides or strides_in_order(shape, self.order)
        return Geometry(norm_view(shape, strides, self.spec.groups), shape, strides, stats_shape(shape, self.spec))

    def arranged(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor
    ) -> tuple[Geometry, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor]:
        """Returns the geometry, and then backward's operands as the kernels read them."""
        size = x.shape
        geometry = self.geometry(size)
        is_alike = dy.shape == size and (residual is None or residual.shape == size)
        if geometry is None or not is_alike or stats.shape != geometry.stats_shape:
            refuse(check_backward, ChannelBackwardOperands(x, residual, weight, bias, stats, dy), self.spec)
        strides = geometry.strides
        if residual is not None:
            residual = laid_out(residual, strides)
        if self.has_strided_parameters:
            weight, bias = contiguous(weight, bias)
        laid_out_x = laid_out(x, strides)
        laid_out_dy = laid_out_x if dy is x else laid_out(dy, strides)
        return geometry, laid_out_x, residual, weight, bias, stats.contiguous(), laid_out_dy


class ChannelForward(ChannelPass):
    def __init__(self, operands: ChannelOperands, spec: ChannelSpec) -> None:
        check_forward(operands, spec)
        super().__init__(spec.op, operands.x, spec, *operands[2:6])
        results = ChannelResults(*examples_of(operands.x, (spec.out_dtype, self.stats_dtype)))
        self.launch = self.backend.channels_forward(norm_of(spec), operands, results)

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Returns y and the statistics."""
        geometry = self.geometry(x.shape)
        if geometry is None or (residual is not None and residual.shape != geometry.shape):
            refuse(check_forward, ChannelOperands(x, residual, weight, bias, running_mean, running_var), self.spec)
        view, shape, strides, stats_shape = geometry
        with self.scope():
            x = laid_out(x, strides)
            if residual is not None:
                residual = laid_out(residual, strides)
            if self.has_strided_parameters:
                weight, bias, running_mean, running_var = contiguous(weight, bias, running_mean, running_var)
            y = self.empty(shape, strides, self.spec.out_dtype)
            stats = self.empty(stats_shape, (stats_shape[1], 1), self.stats_dtype)
            self.launch(view, x, residual, weight, bias, running_mean, running_var, batches, y, stats)
        return y, stats


class ChannelBackward(ChannelPass):
    def __init__(self, operands: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> None:
        check_backward(operands, spec)
        super().__init__(f"{spec.op}_backward", operands.x, spec, operands.weight, operands.bias)
        self.wanted, gradients = wanted, ChannelGradients(*examples_of(operands.x, wanted))
        self.launch = self.backend.channels_backward(norm_of(spec), operands, gradients)

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Returns the gradients of x, the residual, the weight and the bias."""
        empty, (dx_dtype, dresidual_dtype, dweight_dtype, dbias_dtype) = self.empty, self.wanted
        with self.scope():
            geometry, x, residual, weight, bias, stats, dy = self.arranged(x, residual, weight, bias, stats, dy)
            view, shape, strides, _ = geometry
            dx = None if dx_dtype is None else empty(shape, strides, dx_dtype)
            dresidual = None if dresidual_dtype is None else empty(shape, strides, dresidual_dtype)
            dweight = None if dweight_dtype is None else empty(shape[1:2], (1,), dweight_dtype)
            dbias = None if dbias_dtype is None else empty(shape[1:2], (1,), dbias_dtype)
            self.launch(view, x, residual, weight, bias, stats, dy, dx, dresidual, dweight, dbias)
        return dx, dresidual, dweight, dbias


class ChannelRebuild(ChannelPass):
    """Makes y again from the saved statistics, so that nothing is measured, updated or exchanged again.

    Given a `later_activation`, that and any residual were torch's own operators in forward.
    """

    def __init__(self, operands: RebuildOperands, spec: ChannelSpec, later_activation: Activation | None) -> None:
        x, residual, weight, bias, stats = operands
        check_backward(ChannelBackwardOperands(*operands, dy=x), spec)
        super().__init__(f"{spec.op}_rebuild", x, spec, weight, bias)
        norm = norm_of(spec)._replace(source=Source.STATS, activation=later_activation or spec.applied)
        y = x.new_empty(0, dtype=spec.out_dtype)
        if spec.keeps_stats:
            self.launch = self.backend.channels_rebuild(norm, later_activation is not None, operands, y)
        else:
            measured = ChannelOperands(x, residual, weight, bias)
            self.launch = self.backend.channels_forward(norm, measured, ChannelResults(y, stats))

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y, and its checksum if the kernel took one."""
        with self.scope():
            geometry, x, residual, weight, bias, stats, _ = self.arranged(x, residual, weight, bias, stats, x)
            view, y = geometry.view, self.empty(geometry.shape, geometry.strides, self.spec.out_dtype)
            if self.spec.keeps_stats:
                return y, self.launch(view, x, residual, weight, bias, stats, y)
            self.launch(view, x, residual, weight, bias, None, None, None, y, stats)
        return y, None


# Without this tag Inductor restores eager's strides, which puts a transpose on each side of the op.
ANY_LAYOUT = [torch.Tag.flexible_layout]
FORWARD = CustomOp("channel_norm", ChannelOperands, [ChannelSpec], 2, allocate_forward, ChannelForward, ANY_LAYOUT)
BACKWARD = CustomOp(
    "channel_norm_backward",
    ChannelBackwardOperands,
    [ChannelSpec, Wanted],
    4,
    allocate_backward,
    ChannelBackward,
    ANY_LAYOUT,
)


def moments_in(stats: Tensor) -> reference.Moments:
    variance = stats[M2] / stats[COUNT] / stats[SCALE] / stats[SCALE]
    return reference.Moments(stats[HI] + stats[LO], variance, stats[COUNT])

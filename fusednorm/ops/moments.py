"""The variance, or its root, and the mean over any dimensions."""

import math
import warnings
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import SHORT_REDUCTION, STATE_PLANES, MomentGradientTensors, MomentTensors, Report
from fusednorm.kernels.launches import SIZES_KEPT
from fusednorm.kernels.layout import (
    ChannelView,
    Strides,
    accumulator,
    has_strides,
    order_of,
    reduction_view,
    strides_in_order,
)
from fusednorm.ops import checks, dispatch, reference
from fusednorm.ops.calls import MomentsCall
from fusednorm.ops.custom_ops import CustomOp
from fusednorm.ops.dispatch import Path
from fusednorm.ops.launching import contiguous, laid_out, launch_scope, refuse, saved_tensors
from fusednorm.ops.positional_plans import Plan, Plans, key_of_layout_and_batch, wants_grad


class MomentSpec(NamedTuple):
    op: str
    dims: tuple[int, ...]
    correction: float
    root: bool
    keepdim: bool
    backend: str
    keeps_stats: bool  # else backward measures x again

    @property
    def report(self) -> Report:
        # A variance too small to sum is also too small to return, but its root is not.
        return Report(self.correction, self.root, eps=0.0 if self.root else 1.0)


class Operands(NamedTuple):
    x: Tensor


class BackwardOperands(NamedTuple):
    x: Tensor
    stats: Tensor | None
    dspread: Tensor | None
    dmean: Tensor | None


def _result_shape(shape: Sequence[int], spec: MomentSpec) -> tuple[int, ...]:
    return tuple([1 if d in spec.dims else n for d, n in enumerate(shape) if spec.keepdim or d not in spec.dims])


def _allocate_forward(operands: Operands, spec: MomentSpec) -> tuple[Tensor, Tensor, Tensor | None]:
    x, shape = operands.x, _result_shape(operands.x.shape, spec)
    checks.operands(spec.op, x, ())
    stats = x.new_empty((STATE_PLANES, math.prod(shape)), dtype=accumulator(x.dtype)) if spec.keeps_stats else None
    return x.new_empty(shape), x.new_empty(shape), stats


def _check_backward(operands: BackwardOperands, spec: MomentSpec) -> None:
    op, x, shape = f"{spec.op}_backward", operands.x, _result_shape(operands.x.shape, spec)
    checks.saved(op, x, x.shape, operands.stats, (STATE_PLANES, math.prod(shape)))
    checks.operands(op, x, shape, dspread=operands.dspread, dmean=operands.dmean)


def _allocate_backward(operands: BackwardOperands, spec: MomentSpec) -> tuple[Tensor]:
    _check_backward(operands, spec)
    return (torch.empty_like(operands.x),)


class _Geometry(NamedTuple):
    view: ChannelView
    strides: Strides  # in which the kernels read x
    result_shape: tuple[int, ...]
    result_strides: Strides


class _MomentPass:
    def __init__(self, name: str, x: Tensor, spec: MomentSpec) -> None:
        self.spec, self.scope, self.empty = spec, launch_scope(name, x.device), compat.empty_strided(x.device)
        self.geometry, dense = lru_cache(SIZES_KEPT)(self._geometry), torch.empty_like(x, device="meta")
        self.order = order_of(dense)
        if reduction_view(x.shape, dense.stride(), spec.dims) is None:
            self.order = (*[d for d in range(x.dim()) if d not in spec.dims], *spec.dims)
        kept = [d for d in self.order if d not in spec.dims and x.shape[d] != 1]
        # The kernels hold the kept dimensions that are longer than 1 in this order.
        self.slot_order = [sorted(kept).index(d) for d in kept]
        self.is_shuffled = kept != sorted(kept)

    def _geometry(self, shape: torch.Size) -> _Geometry:
        strides, result_shape = strides_in_order(shape, self.order), _result_shape(shape, self.spec)
        view = reduction_view(shape, strides, self.spec.dims)
        assert view is not None
        return _Geometry(view, strides, result_shape, strides_in_order(result_shape, range(len(result_shape))))


class _Forward(_MomentPass):
    def __init__(self, operands: Operands, spec: MomentSpec) -> None:
        (x,) = operands
        checks.operands(spec.op, x, ())
        super().__init__(spec.op, x, spec)
        stats = x.new_empty(0, dtype=accumulator(x.dtype)) if spec.keeps_stats else None
        self.launch = kernels.load(spec.backend).moments(spec.report, MomentTensors(x, None, x, x, stats))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the variance or its root, the mean, and any statistics for backward."""
        (view, strides, shape, result_strides), dtype, stats = self.geometry(x.shape), x.dtype, None
        with self.scope():
            spread, mean = self.empty(shape, result_strides, dtype), self.empty(shape, result_strides, dtype)
            if self.spec.keeps_stats:
                stats = self.empty((STATE_PLANES, view.statistics), (view.statistics, 1), accumulator(dtype))
            self.launch(view, laid_out(x, strides), None, mean, spread, stats)
            if self.is_shuffled:
                # The statistics too: a hook on saved tensors may hand x to backward in another layout.
                for result in (spread, mean) if stats is None else (spread, mean, *stats):
                    by_slot = result.view(shape).squeeze().permute(self.slot_order)
                    by_slot.copy_(result.clone().view(by_slot.shape))
        return spread, mean, stats


class _Backward(_MomentPass):
    def __init__(self, operands: BackwardOperands, spec: MomentSpec) -> None:
        _check_backward(operands, spec)
        super().__init__(f"{spec.op}_backward", operands.x, spec)
        tensors = MomentGradientTensors(*operands, dx=operands.x)
        self.launch = kernels.load(spec.backend).moments_backward(spec.report, tensors)

    def _by_slot(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        return values.reshape([size for size in shape if size > 1]).permute(self.slot_order).contiguous().view(-1)

    def __call__(self, x: Tensor, stats: Tensor | None, dspread: Tensor | None, dmean: Tensor | None) -> tuple[Tensor]:
        """Returns the gradient of x."""
        view, strides, shape, _ = self.geometry(x.shape)
        if (
            (stats is not None and stats.shape != (STATE_PLANES, view.statistics))
            or (dspread is not None and dspread.shape != shape)
            or (dmean is not None and dmean.shape != shape)
        ):
            refuse(_check_backward, BackwardOperands(x, stats, dspread, dmean), self.spec)
        with self.scope():
            if self.is_shuffled:
                stats = None if stats is None else torch.stack([self._by_slot(plane, shape) for plane in stats])
                dspread, dmean = (None if g is None else self._by_slot(g, shape) for g in (dspread, dmean))
            dx = torch.empty_like(x)
            written = dx if has_strides(dx, strides) else x.new_empty_strided(x.shape, strides)
            self.launch(view, laid_out(x, strides), *contiguous(stats, dspread, dmean), written)
            return (dx if written is dx else dx.copy_(written),)


_FORWARD = CustomOp("moments", Operands, [MomentSpec], 3, _allocate_forward, _Forward)
_BACKWARD = CustomOp("moments_backward", BackwardOperands, [MomentSpec], 1, _allocate_backward, _Backward)


def _gradient_in_plain_torch(spec: MomentSpec, x: Tensor, stats: Any, dspread: Any, dmean: Any) -> tuple[Tensor]:
    return (reference.moments_backward(x, spec.dims, spec.correction, spec.root, dspread, dmean),)


class _Derivative:
    def __init__(self, spec: MomentSpec) -> None:
        self.spec, self.plans = spec, Plans(self._plan, key_of_layout_and_batch, BackwardOperands)

    def save(self, ctx: Any, x: Tensor, stats: Tensor | None) -> None:
        ctx.derivative, ctx.input_shape = self, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, stats)

    def gradient(self, ctx: Any, dspread: Tensor | None, dmean: Tensor | None) -> Tensor | None:
        x, stats = saved_tensors(ctx, self.spec.op)
        if dspread is None and dmean is None:
            return None
        if x.shape != ctx.input_shape:
            checks.saved(f"{self.spec.op}_backward", x, ctx.input_shape, None, ())
        return self.plans.find(None, x, stats, dspread, dmean)(x, stats, dspread, dmean)[0]

    def _plan(self, _: None, operands: BackwardOperands) -> Plan:
        path = dispatch.route_backward(self.spec.op, self.spec.backend, operands).path
        if path is not Path.REFERENCE:
            return _BACKWARD.plan(path, operands, self.spec)
        _check_backward(operands, self.spec)
        return partial(_gradient_in_plain_torch, self.spec)


class MomentsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Plan, derivative: _Derivative) -> tuple[Tensor, Tensor]:
        spread, mean, stats = forward(x)
        derivative.save(ctx, x, stats)
        return spread, mean

    @staticmethod
    def backward(ctx: Any, dspread: Tensor | None, dmean: Tensor | None) -> tuple[Tensor | None, None, None]:
        return ctx.derivative.gradient(ctx, dspread, dmean), None, None


_apply = compat.direct_apply(MomentsFunction)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor | None]) -> None:
    ((x,), (spec,)), stats = _FORWARD.parse(inputs), output[-1]
    _Derivative(spec).save(ctx, x, stats)
    if stats is not None:
        ctx.mark_non_differentiable(stats)


def _backward_of_op(ctx: Any, dspread: Tensor | None, dmean: Tensor | None, dstats: None) -> tuple[Tensor | None, ...]:
    return ctx.derivative.gradient(ctx, dspread, dmean), *[None] * len(MomentSpec._fields)


_FORWARD.op.register_autograd(_backward_of_op, setup_context=_setup_context)


def _on_kernels(forward: Plan, derivative: _Derivative | None, x: Tensor) -> tuple[Tensor, Tensor]:
    if derivative is not None:
        return _apply(x, forward, derivative)
    spread, mean, _ = forward(x)
    return spread, mean


def _in_plain_torch(spec: MomentSpec, x: Tensor) -> tuple[Tensor, Tensor]:
    return reference.moments(x, spec.dims, spec.correction, spec.root, spec.keepdim)


def _by_torch(call: MomentsCall, x: Tensor) -> tuple[Tensor, Tensor | None]:
    result = getattr(torch, call.op)(x, call.dims or None, correction=call.correction, keepdim=call.keepdim)
    return result if call.op.endswith("mean") else (result, None)


def _by_parts(call: MomentsCall, dims: tuple[int, ...], x: Tensor) -> tuple[Tensor, Tensor]:
    """A complex variance is the sum of the real part's and the imaginary part's."""
    x, root = x.resolve_conj(), call.op.startswith("std")
    parts = torch.view_as_real(x if dims else x.unsqueeze(0))
    op, keepdim = "std_mean" if root else "var_mean", call.keepdim and bool(dims)
    spreads, means = moments(MomentsCall(op, dims or (0,), call.correction, keepdim), parts)
    spread = torch.view_as_complex(spreads.to(accumulator(parts.dtype)).contiguous()).abs() if root else spreads.sum(-1)
    return spread.to(spreads.dtype), torch.complex(*means.unbind(-1))


def _of_a_scalar(call: MomentsCall, x: Tensor) -> tuple[Tensor, Tensor]:
    return moments(MomentsCall(call.op, (0,), call.correction, False), x.unsqueeze(0))


def _warning_of_no_freedom(plan: Plan, spec: MomentSpec, x: Tensor) -> tuple[Tensor, Tensor]:
    count = math.prod([x.shape[d] for d in spec.dims])
    message = f"{spec.op}(): degrees of freedom is <= 0. Correction should be less than the {count} values reduced."
    warnings.warn(message, UserWarning, stacklevel=6)
    return plan(x)


def _plan(call: MomentsCall, operands: Operands) -> Plan:
    op, x = call.op, operands.x
    path, backend, _ = dispatch.route(op, operands, takes_complex=True)
    if path is Path.TORCH:
        return partial(_by_torch, call)
    dims = checks.reduced_dims(op, call.dims, x.dim())
    if x.is_complex():
        return partial(_by_parts, call, dims)
    if x.dtype not in checks.FLOATS:
        raise RuntimeError(f"{op}: input must have a floating point or complex dtype, but got {x.dtype}")
    if not dims:
        return partial(_of_a_scalar, call)
    count = math.prod([x.shape[d] for d in dims])
    keeps_stats = not (
        compat.guard_or_false(count > 0) and compat.statically_known_true(count <= SHORT_REDUCTION.get(backend, 0))
    )
    spec = MomentSpec(op, dims, call.correction, op.startswith("std"), call.keepdim, backend, keeps_stats)
    plan: Plan = partial(_in_plain_torch, spec)
    if path is not Path.REFERENCE:
        derivative = _Derivative(spec) if path is Path.KERNELS and wants_grad(x) else None
        plan = partial(_on_kernels, _FORWARD.plan(path, operands, spec), derivative)
    has_no_freedom = not torch.compiler.is_compiling() and count <= call.correction
    return partial(_warning_of_no_freedom, plan, spec) if has_no_freedom else plan


def _key(call: MomentsCall, x: Tensor) -> Hashable:
    shape = x.shape
    count = math.prod([shape[d] for d in call.dims] if call.dims else shape)
    size_class = count <= call.correction, count <= SHORT_REDUCTION["cpu"], count <= SHORT_REDUCTION["triton"]
    return dispatch.requested_backend(), key_of_layout_and_batch(call, x), size_class


_plans = Plans(_plan, _key, Operands)


def moments(call: MomentsCall, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the variance or its root, and the mean."""
    return _plans.find(call, x)(x)

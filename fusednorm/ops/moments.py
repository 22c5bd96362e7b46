"""Plans the variance, or its root, and the mean over any dimensions."""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import SHORT_REDUCTION, MomentBackwardOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import checks, dispatch, moment_passes, reference
from fusednorm.ops.dispatch import Path
from fusednorm.ops.keys import layout_key
from fusednorm.ops.moment_passes import MomentOperands, Moments
from fusednorm.ops.plans import Detour, Plan, Plans, any_sizes, wants_grad
from fusednorm.ops.saving import saved_tensors


def _gradient_in_plain_torch(moments: Moments, operands: MomentBackwardOperands) -> tuple[Tensor]:
    x, _, dspread, dmean = operands
    return (reference.moments_backward(x, moments.dims, moments.correction, moments.root, dspread, dmean),)


def _plan_gradient(moments: Moments, operands: MomentBackwardOperands) -> Plan:
    path = dispatch.route_backward(moments.op, moments.backend, operands).path
    if path is not Path.REFERENCE:
        return moment_passes.BACKWARD.plan(path, moments)
    moment_passes.check_backward(operands, moments)
    return Detour(_gradient_in_plain_torch, moments)


_gradient_plans = Plans(_plan_gradient, any_sizes)


def _save(ctx: Any, moments: Moments, x: Tensor, stats: Tensor | None) -> None:
    ctx.moments, ctx.input_shape = moments, x.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, stats)


def _gradient(ctx: Any, dspread: Tensor | None, dmean: Tensor | None, dstats: None = None) -> tuple[Tensor | None]:
    x, stats = saved_tensors(ctx, ctx.moments.op)
    if dspread is None and dmean is None:
        return (None,)
    if x.shape != ctx.input_shape:
        checks.saved(f"{ctx.moments.op}_backward", x, ctx.input_shape, None, ())
    return _gradient_plans.run(ctx.moments, MomentBackwardOperands(x, stats, dspread, dmean))


class MomentsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: "_MomentsPlan", x: Tensor) -> tuple[Tensor, Tensor]:
        spread, mean, stats = plan.forward(MomentOperands(x))
        _save(ctx, plan.moments, x, stats)
        return spread, mean

    @staticmethod
    def backward(ctx: Any, dspread: Tensor | None, dmean: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradient(ctx, dspread, dmean)


_apply = compat.direct_apply(MomentsFunction)


def _setup_context(ctx: Any, operands: MomentOperands, moments: Moments, results: Any) -> None:
    _, _, stats = results
    _save(ctx, moments, operands.x, stats)
    if stats is not None:
        ctx.mark_non_differentiable(stats)


moment_passes.FORWARD.register_derivative(_setup_context, _gradient)


@dataclass
class _MomentsPlan(Plan):
    moments: Moments
    forward: Plan
    is_a_node: bool  # of autograd's graph. The custom op makes its own

    def __call__(self, operands: MomentOperands) -> tuple[Tensor, Tensor]:
        if self.is_a_node:
            return _apply(self, operands.x)
        spread, mean, _ = self.forward(operands)
        return spread, mean

    def prepare(self, operands: MomentOperands) -> Plan:
        return _MomentsPlan(self.moments, self.forward.prepare(operands), self.is_a_node)


def _in_plain_torch(moments: Moments, operands: MomentOperands) -> tuple[Tensor, Tensor]:
    return reference.moments(operands.x, moments.dims, moments.correction, moments.root, moments.keepdim)


def _by_torch(moments: Moments, operands: MomentOperands) -> tuple[Tensor, Tensor | None]:
    operator = getattr(torch, moments.op)
    result = operator(operands.x, moments.dims or None, correction=moments.correction, keepdim=moments.keepdim)
    return result if moments.op.endswith("mean") else (result, None)


def _by_parts(moments: Moments, operands: MomentOperands) -> tuple[Tensor, Tensor]:
    """A complex variance is the sum of the real part's and the imaginary part's."""
    x, dims, root = operands.x.resolve_conj(), moments.dims, moments.root
    parts = torch.view_as_real(x if dims else x.unsqueeze(0))
    of_parts = moments._replace(
        op="std_mean" if root else "var_mean", dims=dims or (0,), keepdim=moments.keepdim and bool(dims)
    )
    spreads, means = spread_and_mean(of_parts, MomentOperands(parts))
    spread = torch.view_as_complex(spreads.to(accumulator(parts.dtype)).contiguous()).abs() if root else spreads.sum(-1)
    return spread.to(spreads.dtype), torch.complex(*means.unbind(-1))


def _of_a_scalar(moments: Moments, operands: MomentOperands) -> tuple[Tensor, Tensor]:
    return spread_and_mean(moments._replace(dims=(0,), keepdim=False), MomentOperands(operands.x.unsqueeze(0)))


@dataclass
class _WarningOfNoFreedom(Plan):
    moments: Moments
    then: Plan

    def __call__(self, operands: MomentOperands) -> tuple[Tensor, Tensor]:
        op, count = self.moments.op, math.prod([operands.x.shape[d] for d in self.moments.dims])
        message = f"{op}(): degrees of freedom is <= 0. Correction should be less than the {count} values reduced."
        warnings.warn(message, UserWarning, stacklevel=6)
        return self.then(operands)


def _plan(asked: Moments, operands: MomentOperands) -> Plan:
    op, x = asked.op, operands.x
    path, backend, _ = dispatch.route(op, operands, takes_complex=True)
    if path is Path.TORCH:
        return Detour(_by_torch, asked)
    dims = checks.reduced_dims(op, asked.dims, x.dim())
    if x.is_complex():
        return Detour(_by_parts, asked._replace(dims=dims))
    if x.dtype not in checks.FLOATS:
        raise RuntimeError(f"{op}: input must have a floating point or complex dtype, but got {x.dtype}")
    if not dims:
        return Detour(_of_a_scalar, asked)
    count = math.prod([x.shape[d] for d in dims])
    keeps_stats = not (
        compat.guard_or_false(count > 0) and compat.statically_known_true(count <= SHORT_REDUCTION.get(backend, 0))
    )
    moments = asked._replace(dims=dims, backend=backend, keeps_stats=keeps_stats)
    plan: Plan = Detour(_in_plain_torch, moments)
    if path is not Path.REFERENCE:
        plan = _MomentsPlan(moments, moment_passes.FORWARD.plan(path, moments), path is Path.KERNELS and wants_grad(x))
    has_no_freedom = not torch.compiler.is_compiling() and count <= moments.correction
    return _WarningOfNoFreedom(moments, plan) if has_no_freedom else plan


def _key(moments: Moments, operands: MomentOperands) -> Hashable:
    shape = operands.x.shape
    count = math.prod([shape[d] for d in moments.dims] if moments.dims else shape)
    size_class = count <= moments.correction, count <= SHORT_REDUCTION["cpu"], count <= SHORT_REDUCTION["triton"]
    return layout_key(operands.x), size_class


# It takes `Moments` and their operand, and returns the variance or its root, and the mean.
spread_and_mean = Plans(_plan, _key).run

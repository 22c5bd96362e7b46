"""BatchNorm and GroupNorm in autograd's graph: what they save, and how their gradients are planned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import (
    HI,
    M2,
    Activation,
    ChannelBackwardOperands,
    ChannelNorm,
    ChannelOperands,
    RebuildOperands,
)
from fusednorm.kernels.layout import accumulator, is_channels_last
from fusednorm.ops import channels, dispatch, reference
from fusednorm.ops.channels import Wanted
from fusednorm.ops.dispatch import Path
from fusednorm.ops.passes import Pass
from fusednorm.ops.plans import Detour, Known, Plan, Plans, any_sizes, nothing_known, wants_grad
from fusednorm.ops.rebuilding import NORM_NODES, LaterSteps, Rebuilder, recording
from fusednorm.ops.saving import Gradients, gradient_dtypes, only_wanted, saved_tensors
from fusednorm.ops.second_order import Backward


def saved_for_the_residual(residual: Tensor | None, norm: ChannelNorm) -> str | None:
    """Only an activation's slope depends on it. As in torch, a ReLU saves its result, which the next layer keeps."""
    if residual is None or norm.activation is None:
        return None
    return "y" if norm.activation == "relu" else "residual"


def _needs_no_input(operands: ChannelOperands, norm: ChannelNorm) -> bool:
    """By running statistics a norm only scales and shifts, and the gradient of a bias is only a sum."""
    if norm.ranks is not None or accumulator(norm.out_dtype or operands.x.dtype) != accumulator(operands.x.dtype):
        return False
    if operands.weight is not None and operands.weight.requires_grad:
        return False
    if not norm.from_input:
        return norm.activation in (None, "relu")
    return norm.activation is None and not operands.x.requires_grad


@dataclass
class _PassingDyToTheResidual(Plan):
    others: Plan | None

    def __call__(self, operands: ChannelBackwardOperands) -> Gradients:
        dx, _, dweight, dbias = (None,) * 4 if self.others is None else self.others(operands)
        return dx, operands.dy, dweight, dbias

    def prepare(self, operands: ChannelBackwardOperands) -> Plan:
        return _PassingDyToTheResidual(self.others and self.others.prepare(operands))


# For the operands of backward and then its gradients, the dimension along which the statistics are independent.
_BY_SAMPLE = (0, 0, None, None, None, 0, 0), (0, 0, None, None)
_BY_CHANNEL = (1, 1, 0, 0, 1, 1, 1), (1, 1, 0, 0)


class ChannelDerivative:
    """What one kind of call saves, and the plans that make gradients from that.

    A hook or a sharding library may have changed a saved tensor, so backward guards its operands as forward does.
    """

    def __init__(self, norm: ChannelNorm, operands: ChannelOperands) -> None:
        self.norm, self.wanted = norm, Wanted(*gradient_dtypes(*operands[:4]))
        self.saves_input = not _needs_no_input(operands, norm)
        self.plans = Plans(self._plan, any_sizes)
        compiler = dispatch.compiler_of(operands.x)
        self.is_in_generated_code = compiler is not None and compiler.generates_code
        if not self.saves_input:
            self.for_the_activation = None if norm.activation is None else "y"
            self.rebuilder = Rebuilder(None, (), norm.backend)
            return
        self.for_the_activation = saved_for_the_residual(operands.residual, norm)
        self.rebuilds = Plans(self._plan_rebuild)
        has_residual = operands.residual is not None
        reads = tuple(map(ChannelBackwardOperands._fields.index, ("x", "stats")))
        takes_steps = norm.keeps_stats and norm.activation is None and not has_residual
        self.rebuilder = Rebuilder(self.rebuild, reads, norm.backend, has_residual, takes_steps)

    def save(self, ctx: Any, known: Known, operands: ChannelOperands, y: Tensor, stats: Tensor) -> None:
        x, residual, weight, bias = operands[:4]
        ctx.derivative, ctx.known = self, known
        ctx.set_materialize_grads(False)
        if self.for_the_activation != "residual":
            residual = y if self.for_the_activation == "y" else None
        if self.saves_input:
            ctx.save_for_backward(x, residual, weight, None if self.norm.activation is None else bias, stats)
        else:
            ctx.save_for_backward(None, residual, weight, None, stats)

    def gradients(self, ctx: Any, dy: Tensor | None, second_dy: Tensor | None = None) -> Gradients:
        """Returns those of x, the residual, the weight and the bias."""
        x, residual, weight, bias, stats = saved_tensors(ctx, self.norm.op)
        if dy is None:
            dy, second_dy = second_dy, None
        if dy is None and self.norm.ranks is None:
            return None, None, None, None
        if dy is None:  # the other ranks may have one, and wait for this rank's sums
            dy = torch.zeros_like(x, dtype=self.norm.out_dtype)
        if x is None:  # no wanted gradient depends on it, so dy can stand in
            x = dy.detach()
        if self.is_in_generated_code and x.dim() > 3 and is_channels_last(x):
            # Inductor would make a pooling's gradient contiguous, for the op to transpose.
            dy = compat.written_with(dy, x.stride())
            second_dy = None if second_dy is None else compat.written_with(second_dy, x.stride())
        return self.plans.run_backward(
            ctx.known, None, ChannelBackwardOperands(x, residual, weight, bias, stats, dy, second_dy)
        )

    def _plan(self, _: None, operands: ChannelBackwardOperands) -> Plan:
        norm, wanted = self.norm, self.wanted
        path = dispatch.route_backward(norm.op, norm.backend, operands).path
        if operands.second_dy is not None:
            if path is Path.REFERENCE or norm.backend != "triton":
                return Detour(ChannelDerivative._adding_first, self)
            return self.plan_on_kernels(path, wanted)
        if path is Path.REFERENCE:
            channels.check_backward(operands, norm)
            return self.plan_differentiable(operands)
        if norm.activation is not None or wanted.dresidual_dtype is None:
            return self.plan_on_kernels(path, wanted)
        # With no activation, the residual's gradient is dy itself, and no kernel need write it.
        others = wanted._replace(dresidual_dtype=None)
        return _PassingDyToTheResidual(None if others == (None,) * 4 else self.plan_on_kernels(path, others))

    def _adding_first(self, operands: Any) -> Gradients:
        return self.plans.run(None, operands._replace(dy=operands.dy + operands.second_dy, second_dy=None))

    def plan_on_kernels(self, path: Path, wanted: Wanted) -> Plan:
        return channels.BACKWARD.plan(path, self.norm, wanted)

    def plan_differentiable(self, operands: ChannelBackwardOperands) -> Plan:
        norm = self.norm
        knows_its_slope = norm.activation is None or (norm.activation == "relu" and operands.residual is not None)
        if not norm.from_input and self.wanted.dweight_dtype is None and knows_its_slope:
            return Detour(ChannelDerivative._scaled, self)
        in_plain_torch = Detour(ChannelDerivative._in_plain_torch, self)
        if not dispatch.has_plain_operands(operands):
            return in_plain_torch
        dims = _BY_SAMPLE if norm.groups else _BY_CHANNEL
        return Backward(Detour(self.plans.run, None), in_plain_torch, ChannelBackwardOperands, *dims)

    def _scaled(self, operands: ChannelBackwardOperands) -> Gradients:
        """The differentiable gradients of a norm that only scales and shifts. Their graph need not even hold dy."""
        (_, y, weight, _, stats, dy, _), wanted = operands, self.wanted
        g = dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)
        scale = (stats[M2] + self.norm.eps).rsqrt()
        dx = (
            None
            if wanted.dx_dtype is None
            else g * reference.by_channel(scale if weight is None else scale * weight, g)
        )
        dbias = None if wanted.dbias_dtype is None else g.sum((0, *range(2, g.dim())), dtype=stats.dtype)
        return only_wanted(wanted, (dx, g, None, dbias))

    def _in_plain_torch(self, operands: ChannelBackwardOperands) -> Gradients:
        norm = self.norm
        frozen = None if norm.from_input else (operands.stats[HI], operands.stats[M2])
        standardized = reference.standardize_channels(operands.x, norm.groups, norm.eps, frozen)
        return only_wanted(self.wanted, reference.channel_norm_backward(standardized, operands, norm.applied))

    def _plan_rebuild(self, later_activation: Activation | None, operands: RebuildOperands) -> Plan:
        return channels.rebuilding(self.norm, later_activation, operands)

    def rebuild(self, saved: Sequence[Any], weight: Any, bias: Any, steps: LaterSteps) -> Sequence[Any]:
        (x, stats), later_activation = saved, steps.activation if self.rebuilder.takes_steps else None
        return self.rebuilds.run(later_activation, RebuildOperands(x, steps.residual, weight, bias, stats))


class ChannelNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: "ChannelPlan", operands: ChannelOperands, *differentiable: Tensor | None) -> Any:
        """Autograd sees only tensors that are arguments themselves, so x, the residual and the parameters follow."""
        y, stats = plan.forward(operands)
        derivative: Any = plan.derivative
        derivative.save(ctx, plan.backward, operands, y, stats)
        if recording.observer is not None and type(y) is Tensor:
            recording.observer(ctx, derivative.rebuilder, differentiable[:2], operands.weight, operands.bias, y)
        return (y, y.detach()) if derivative.norm.has_two_readers else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, second_dy: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if hasattr(ctx, "before_backward"):
            ctx.before_backward()
            ctx.record = None  # a node outlives its backward
        return None, None, *ctx.derivative.gradients(ctx, dy, second_dy)


NORM_NODES.add(compat.node_class_of(ChannelNormFunction))
_apply = compat.direct_apply(ChannelNormFunction)


@dataclass
class ChannelPlan(Plan):
    """The `forward` pass, as a node of autograd's graph if it has a `derivative`. The custom op makes its own."""

    forward: Plan
    derivative: ChannelDerivative | None = None
    backward: Known = field(default_factory=nothing_known)  # the calls that have been prepared for it

    def __call__(self, operands: ChannelOperands) -> Tensor:
        if self.derivative is None:
            y, _ = self.forward(operands)
            return y
        return _apply(self, operands, *operands[:4])

    def prepare(self, operands: ChannelOperands) -> Plan:
        return ChannelPlan(self.forward.prepare(operands), self.derivative)


def plan(
    path: Path,
    norm: ChannelNorm,
    operands: ChannelOperands,
    forward: Plan,
    derivative: type[ChannelDerivative] = ChannelDerivative,
) -> Plan:
    """The plan returns y. The operands of `forward` start with those of `ChannelOperands`.

    A custom op cannot return one tensor twice, so for two readers it goes inside the Function.
    """
    is_traced_twice = path is Path.CUSTOM_OP and norm.has_two_readers and dispatch.compiler_of(operands.x) is not None
    is_a_node = (path is Path.KERNELS or is_traced_twice) and wants_grad(*operands)
    return ChannelPlan(forward, derivative(norm, operands) if is_a_node else None)


def register_derivative(forward: Pass, derivative: type[ChannelDerivative]) -> None:
    def setup_context(ctx: Any, operands: ChannelOperands, norm: ChannelNorm, results: tuple[Tensor, Tensor]) -> None:
        y, stats = results
        derivative(norm, operands).save(ctx, nothing_known(), operands, y, stats)
        ctx.mark_non_differentiable(stats)

    forward.register_derivative(setup_context, lambda ctx, dy, _: ctx.derivative.gradients(ctx, dy))


register_derivative(channels.FORWARD, ChannelDerivative)

"""BatchNorm and GroupNorm in autograd's graph: what they save, and how their gradients are planned."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import HI, M2, Activation, ChannelBackwardOperands, ChannelOperands, RebuildOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import channels, dispatch, reference
from fusednorm.ops.channels import ChannelRebuild, ChannelSpec, Wanted
from fusednorm.ops.custom_ops import CustomOp
from fusednorm.ops.dispatch import Path
from fusednorm.ops.launching import gradient_dtypes, only_wanted, saved_tensors
from fusednorm.ops.positional_plans import Plan, Plans, key_of_layout, wants_grad
from fusednorm.ops.rebuilding import NORM_NODES, Rebuilder, recording
from fusednorm.ops.second_order import Backward

Gradients = Sequence[Tensor | None]


def saved_for_the_residual(residual: Tensor | None, spec: ChannelSpec) -> str | None:
    """Only an activation's slope depends on it. As in torch, a ReLU saves its result, which the next layer keeps."""
    if residual is None or spec.activation is None:
        return None
    return "y" if spec.activation == "relu" else "residual"


def _needs_no_input(operands: ChannelOperands, spec: ChannelSpec) -> bool:
    """By running statistics a norm only scales and shifts, and the gradient of a bias is only a sum."""
    if spec.ranks is not None or accumulator(spec.out_dtype) != accumulator(operands.x.dtype):
        return False
    if operands.weight is not None and operands.weight.requires_grad:
        return False
    if spec.frozen:
        return spec.activation in (None, "relu")
    return spec.activation is None and not operands.x.requires_grad


def _scaled_gradients(spec: ChannelSpec, wanted: Wanted, *operands: Any) -> Gradients:
    """The differentiable gradients of a norm that only scales and shifts. Their graph need not even hold dy."""
    _, y, weight, _, stats, dy = operands
    g = dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)
    scale = (stats[M2] + spec.eps).rsqrt()
    dx = None if wanted.dx_dtype is None else g * reference.by_channel(scale if weight is None else scale * weight, g)
    dbias = None if wanted.dbias_dtype is None else g.sum((0, *range(2, g.dim())), dtype=stats.dtype)
    return only_wanted(wanted, (dx, g, None, dbias))


def _gradients_in_plain_torch(spec: ChannelSpec, wanted: Wanted, *values: Any) -> Gradients:
    operands = ChannelBackwardOperands(*values)
    frozen = (operands.stats[HI], operands.stats[M2]) if spec.frozen else None
    standardized = reference.standardize_channels(operands.x, spec.groups, spec.eps, frozen)
    return only_wanted(wanted, reference.channel_norm_backward(standardized, operands, spec.applied))


def _passing_dy_to_the_residual(
    others: Plan | None, x: Tensor, residual: None, weight: Tensor | None, bias: None, stats: Tensor, dy: Tensor
) -> Gradients:
    dx, _, dweight, dbias = (None,) * 4 if others is None else others(x, residual, weight, bias, stats, dy)
    return dx, dy, dweight, dbias


def plan_on_kernels(wanted: Wanted, activation: str | None, plan_pass: Callable[[Wanted], Plan]) -> Plan:
    """With no activation, the residual's gradient is dy itself, and no kernel need write it."""
    if activation is not None or wanted.dresidual_dtype is None:
        return plan_pass(wanted)
    others = wanted._replace(dresidual_dtype=None)
    return partial(_passing_dy_to_the_residual, None if others == (None,) * 4 else plan_pass(others))


# For the operands of backward and then its gradients, the dimension along which the statistics are independent.
_BY_SAMPLE = (0, 0, None, None, None, 0), (0, 0, None, None)
_BY_CHANNEL = (1, 1, 0, 0, 1, 1), (1, 1, 0, 0)


class ChannelDerivative:
    """What one kind of call saves, and the plans that make gradients from that.

    A hook or a sharding library may have changed a saved tensor, so backward checks its operands as forward does.
    """

    def __init__(self, operands: ChannelOperands, spec: ChannelSpec) -> None:
        self.spec, self.wanted = spec, Wanted(*gradient_dtypes(*operands[:4]))
        self.saves_input = not _needs_no_input(operands, spec)
        self.plans = Plans(self.plan, key_of_layout, ChannelBackwardOperands)
        if not self.saves_input:
            self.for_the_activation = None if spec.activation is None else "y"
            self.rebuilder = Rebuilder(None, 0, spec.backend)
            return
        self.for_the_activation = saved_for_the_residual(operands.residual, spec)
        self.rebuilds = Plans(self._plan_rebuild, key_of_layout, RebuildOperands)
        has_residual, place_of_stats = operands.residual is not None, ChannelBackwardOperands._fields.index("stats")
        takes_steps = spec.keeps_stats and spec.activation is None and not has_residual
        self.rebuilder = Rebuilder(self.rebuild, place_of_stats, spec.backend, has_residual, takes_steps)

    def save(
        self, ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, y: Tensor,
        stats: Tensor,
    ) -> None:  # fmt: skip
        ctx.derivative = self
        ctx.set_materialize_grads(False)
        if self.for_the_activation != "residual":
            residual = y if self.for_the_activation == "y" else None
        if self.saves_input:
            ctx.save_for_backward(x, residual, weight, None if self.spec.activation is None else bias, stats)
        else:
            ctx.save_for_backward(None, residual, weight, None, stats)

    def gradients(self, ctx: Any, dy: Tensor | None) -> Gradients:
        """Returns those of x, the residual, the weight and the bias."""
        x, residual, weight, bias, stats = saved_tensors(ctx, self.spec.op)
        if dy is None and self.spec.ranks is None:
            return None, None, None, None
        if dy is None:  # the other ranks may have one, and wait for this rank's sums
            dy = torch.zeros_like(x, dtype=self.spec.out_dtype)
        if x is None:  # no wanted gradient depends on it, so dy can stand in
            x = dy.detach()
        return self.plans.find(None, x, residual, weight, bias, stats, dy)(x, residual, weight, bias, stats, dy)

    def _gradients_of(self, *operands: Any) -> Gradients:
        return self.plans.find(None, *operands)(*operands)

    def plan(self, _: None, operands: ChannelBackwardOperands) -> Plan:
        spec, wanted = self.spec, self.wanted
        path = dispatch.route_backward(spec.op, spec.backend, operands).path
        if path is not Path.REFERENCE:
            return plan_on_kernels(wanted, spec.activation, partial(channels.BACKWARD.plan, path, operands, spec))
        channels.check_backward(operands, spec)
        knows_its_slope = spec.activation is None or (spec.activation == "relu" and operands.residual is not None)
        if spec.frozen and wanted.dweight_dtype is None and knows_its_slope:
            return partial(_scaled_gradients, spec, wanted)
        in_plain_torch = partial(_gradients_in_plain_torch, spec, wanted)
        if not dispatch.has_plain_operands(operands):
            return in_plain_torch
        dims = _BY_SAMPLE if spec.groups else _BY_CHANNEL
        return lambda *given: Backward(
            lambda o: self._gradients_of(*o), lambda o: in_plain_torch(*o), ChannelBackwardOperands, *dims
        )(given)

    def _plan_rebuild(self, later_activation: Activation | None, operands: RebuildOperands) -> Plan:
        return ChannelRebuild(operands, self.spec, later_activation)

    def rebuild(
        self, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
        activation: Activation,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        later_activation = activation if self.rebuilder.takes_steps else None
        return self.rebuilds.find(later_activation, x, residual, weight, bias, stats)(x, residual, weight, bias, stats)


class ChannelNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        buffers: tuple[Tensor | None, ...], plan: "ChannelPlan",
    ) -> Tensor:  # fmt: skip
        y, stats = plan.forward(x, residual, weight, bias, *buffers)
        derivative: Any = plan.derivative
        derivative.save(ctx, x, residual, weight, bias, y, stats)
        if recording.observer is not None:
            recording.observer(ctx, derivative.rebuilder, (x, residual), weight, bias, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if hasattr(ctx, "before_backward"):
            ctx.before_backward()
            ctx.record = None  # a node outlives its backward
        return *ctx.derivative.gradients(ctx, dy), None, None


NORM_NODES.add(compat.node_class_of(ChannelNormFunction))
_apply = compat.direct_apply(ChannelNormFunction)


class ChannelPlan:
    """The `forward` pass on the kernels, as a node of autograd's graph if it has a `derivative`."""

    def __init__(self, forward: Plan, derivative: ChannelDerivative | None) -> None:
        self.forward, self.derivative = forward, derivative

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *buffers: Tensor | None
    ) -> Tensor:
        if self.derivative is None:
            return self.forward(x, residual, weight, bias, *buffers)[0]
        return _apply(x, residual, weight, bias, buffers, self)


def first_result(forward: Plan, *operands: Tensor | None) -> Tensor:
    return forward(*operands)[0]


def plan_differentiable(
    op: CustomOp, derivative: type[ChannelDerivative], path: Path, operands: Any, spec: ChannelSpec
) -> Plan:
    """The plan returns y. The op's operands start with those of `ChannelOperands`."""
    forward = op.plan(path, operands, spec)
    if path is not Path.KERNELS:
        return partial(first_result, forward)
    return ChannelPlan(forward, derivative(operands, spec) if wants_grad(*operands) else None)


def register_derivative(op: CustomOp, derivative: type[ChannelDerivative]) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        (operands, (spec,)), (y, stats) = op.parse(inputs), output
        derivative(operands, spec).save(ctx, operands.x, operands.residual, operands.weight, operands.bias, y, stats)
        ctx.mark_non_differentiable(stats)

    def backward(ctx: Any, dy: Tensor | None, dstats: None) -> tuple[Tensor | None, ...]:
        return *ctx.derivative.gradients(ctx, dy), *[None] * (op.argument_count - 4)

    op.op.register_autograd(backward, setup_context=setup_context)


register_derivative(channels.FORWARD, ChannelDerivative)
plan = partial(plan_differentiable, channels.FORWARD, ChannelDerivative)

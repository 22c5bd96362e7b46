"""LayerNorm and RMSNorm in autograd's graph: what they save, and how their gradients are planned."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import RowBackwardOperands, RowOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import dispatch, reference, rows
from fusednorm.ops.dispatch import Path
from fusednorm.ops.launching import gradient_dtypes, only_wanted, saved_tensors
from fusednorm.ops.positional_plans import Plan, Plans, key_of_layout, wants_grad
from fusednorm.ops.rebuilding import NORM_NODES, Rebuilder, recording
from fusednorm.ops.rows import RowForward, RowSpec, Wanted
from fusednorm.ops.second_order import Backward, differentiable

Gradients = Sequence[Tensor | None]


def _gradients_in_plain_torch(spec: RowSpec, wanted: Wanted, *values: Any) -> Gradients:
    """Autograd casts each gradient to its input's dtype, so only the kernels need to."""
    operands = RowBackwardOperands(*values)
    dx, dweight, dbias, dgate = reference.row_norm_backward(operands, spec.parameter_shape, spec.formula)
    dx = dx if operands.dtotal is None else dx + operands.dtotal
    return only_wanted(wanted, (dx, dx, dweight, dbias, dgate))


def _sharing_one_gradient(
    backward: Plan, wants_dx: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
    stats: Tensor, dy: Tensor, dtotal: Tensor | None,
) -> Gradients:  # fmt: skip
    dx, _, dweight, dbias, dgate = backward(x, weight, bias, gate, stats, dy, dtotal)
    return dx if wants_dx else None, dx, dweight, dbias, dgate


class RowDerivative:
    """What one kind of call saves, and the plans that make gradients from that.

    A hook or a sharding library may have changed a saved tensor, so backward checks its operands as forward does.
    """

    def __init__(self, operands: RowOperands, spec: RowSpec, addends: tuple[torch.dtype, ...] = ()) -> None:
        """The `addends` are the dtypes of x and the residual, if forward adds them apart from these operands."""
        x, residual, _, _, gate = operands
        self.spec, self.wanted = spec, Wanted(*gradient_dtypes(*operands))
        self.addends = addends if residual is None else (x.dtype, residual.dtype)
        self.saves_bias = spec.activation is not None or gate is not None  # only they depend on it
        self.has_constant_sum = self.wanted.dx_dtype is None and self.wanted.dresidual_dtype is None
        wants_only_a_sum = self.wanted._replace(dbias_dtype=None) == (None,) * 5 and not self.saves_bias
        dy_can_stand_in = residual is None and accumulator(spec.out_dtype) == accumulator(x.dtype)
        self.saves_input = not (wants_only_a_sum and dy_can_stand_in)
        self.plans = Plans(self._plan, key_of_layout, RowBackwardOperands)
        self.rebuilds = Plans(self._plan_rebuild, key_of_layout, RowOperands)
        # Triton may order a row's sums otherwise in another build, so the one that added the residual adds zeros.
        self.adds_zeros = bool(self.addends) and spec.backend != "cpu"
        can_rebuild = self.saves_input and (not self.adds_zeros or torch.promote_types(*self.addends) in self.addends)
        place_of_gate = RowBackwardOperands._fields.index("gate")
        self.rebuilder = Rebuilder(self.rebuild if can_rebuild else None, place_of_gate, spec.backend)

    def save(
        self, ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
        total: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        ctx.derivative = self
        ctx.set_materialize_grads(False)
        normalized = x if total is None else total
        ctx.save_for_backward(
            normalized if self.saves_input else None, weight, bias if self.saves_bias else None, gate, stats
        )

    def gradients(self, ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Gradients:
        """Returns those of x, the residual, the weight, the bias and the gate."""
        x, weight, bias, gate, stats = saved_tensors(ctx, self.spec.op)
        if dy is None:
            return only_wanted(self.wanted, (dtotal, dtotal, None, None, None))
        if x is None:  # no wanted gradient depends on it, so dy can stand in
            x = dy.detach()
        plan = self.plans.find(None, x, weight, bias, gate, stats, dy, dtotal)
        return plan(x, weight, bias, gate, stats, dy, dtotal)

    def _gradients_of(self, *operands: Any) -> Gradients:
        return self.plans.find(None, *operands)(*operands)

    def _plan(self, _: None, operands: RowBackwardOperands) -> Plan:
        spec, wanted = self.spec, self.wanted
        path = dispatch.route_backward(spec.op, spec.backend, operands).path
        if path is Path.REFERENCE:
            return self._plan_differentiable(operands)
        if wanted.dresidual_dtype is None or wanted.dx_dtype not in (None, wanted.dresidual_dtype):
            return rows.BACKWARD.plan(path, operands, spec, wanted)
        shared = wanted._replace(dx_dtype=wanted.dresidual_dtype, dresidual_dtype=None)
        backward = rows.BACKWARD.plan(path, operands, spec, shared)
        return partial(_sharing_one_gradient, backward, wanted.dx_dtype is not None)

    def _plan_differentiable(self, operands: RowBackwardOperands) -> Plan:
        rows.check_backward(operands, self.spec)
        in_plain_torch = partial(_gradients_in_plain_torch, self.spec, self.wanted)
        if not dispatch.has_plain_operands(operands):
            return in_plain_torch
        # The longest of the dimensions along which rows share their parameters.
        dim = max(range(operands.x.dim() - len(self.spec.parameter_shape)), key=operands.x.size, default=None)
        dims = (dim, None, None, dim, None, dim, dim), (dim, dim, None, None, dim)
        return partial(differentiable, Backward(self._gradients_of, in_plain_torch, *dims))

    def _plan_rebuild(self, _: None, operands: RowOperands) -> Plan:
        return RowForward(operands, self.spec)

    def rebuild(
        self, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any
    ) -> tuple[Tensor, None]:
        """Normalises the saved input, or sum, again."""
        residual = None
        if self.adds_zeros and x.dtype == self.addends[0]:
            residual = torch.full_like(x, -0.0, dtype=self.addends[1])
        elif self.adds_zeros:
            x, residual = torch.full_like(x, -0.0, dtype=self.addends[0]), x
        y, _, _ = self.rebuilds.find(None, x, residual, weight, bias, gate)(x, residual, weight, bias, gate)
        return y, None


class RowNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
        plan: Any,
    ) -> Any:  # fmt: skip
        y, total, stats = plan.forward(x, residual, weight, bias, gate)
        derivative = plan.derivative
        derivative.save(ctx, x, weight, bias, gate, total, stats)
        if recording.observer is not None:
            recording.observer(ctx, derivative.rebuilder, (x, residual, weight, bias, gate), weight, bias, y)
        if total is None:
            return y
        if derivative.has_constant_sum:
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if hasattr(ctx, "before_backward"):
            ctx.before_backward()
            ctx.record = None  # a node outlives its backward
        return *ctx.derivative.gradients(ctx, dy, dtotal), None


NORM_NODES.add(compat.node_class_of(RowNormFunction))
_apply = compat.direct_apply(RowNormFunction)


class RowPlan:
    """The forward pass on the kernels, as a node of autograd's graph if a gradient is wanted."""

    def __init__(self, operands: RowOperands, spec: RowSpec) -> None:
        self.forward = RowForward(operands, spec)
        self.derivative = RowDerivative(operands, spec) if wants_grad(*operands) else None

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
    ) -> Any:
        """Returns y; with a residual, y and the sum."""
        if self.derivative is not None:
            return _apply(x, residual, weight, bias, gate, self)
        y, total, _ = self.forward(x, residual, weight, bias, gate)
        return y if total is None else (y, total)


def _without_statistics(forward: Plan, *operands: Tensor | None) -> Any:
    y, total, _ = forward(*operands)
    return y if operands[1] is None else (y, total)


def plan(path: Path, operands: RowOperands, spec: RowSpec) -> Plan:
    if path is Path.KERNELS:
        return RowPlan(operands, spec)
    return partial(_without_statistics, rows.FORWARD.plan(path, operands, spec))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None, Tensor]) -> None:
    (operands, (spec,)), (_, total, stats) = rows.FORWARD.parse(inputs), output
    derivative = RowDerivative(operands, spec)
    derivative.save(ctx, operands.x, operands.weight, operands.bias, operands.gate, total, stats)
    ctx.mark_non_differentiable(*([stats, total] if total is not None and derivative.has_constant_sum else [stats]))


def _backward_of_op(ctx: Any, dy: Tensor | None, dtotal: Tensor | None, dstats: None) -> tuple[Tensor | None, ...]:
    return *ctx.derivative.gradients(ctx, dy, dtotal), *[None] * len(RowSpec._fields)


rows.FORWARD.op.register_autograd(_backward_of_op, setup_context=_setup_context)


class _SumFunction(torch.autograd.Function):
    """Gives a sum that is computed already its place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, made: Sequence[Tensor]) -> Tensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, Tensor, None]:
        return dtotal, dtotal, None


class _Computed(NamedTuple):
    """Stands in for the plan of a norm whose results are computed already."""

    y: Tensor
    stats: Tensor
    derivative: RowDerivative

    def forward(self, *_: Tensor | None) -> tuple[Tensor, None, Tensor]:
        return self.y, None, self.stats


class ExposedSumPlan:
    """One kernel in forward, but two nodes in the autograd graph, so that a hook on the sum sees all its gradient."""

    def __init__(self, operands: RowOperands, spec: RowSpec) -> None:
        x, residual, self.forward = operands.x, operands.residual, RowForward(operands, spec)
        assert residual is not None
        total = x.new_empty(0, dtype=self.forward.total_dtype, requires_grad=True)
        self.derivative = RowDerivative(operands._replace(x=total, residual=None), spec, (x.dtype, residual.dtype))

    def __call__(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            y, total, stats = self.forward(x, residual, weight, bias, gate)
        exposed = _SumFunction.apply(x, residual, [total])
        return _apply(exposed, None, weight, bias, gate, _Computed(y, stats, self.derivative)), exposed

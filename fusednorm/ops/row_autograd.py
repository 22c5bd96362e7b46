"""LayerNorm and RMSNorm in autograd's graph: what they save, and how their gradients are planned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import RowBackwardOperands, RowNorm, RowOperands, RowRebuildOperands
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import dispatch, reference, rows
from fusednorm.ops.dispatch import Path
from fusednorm.ops.plans import Detour, Known, Plan, Plans, any_sizes, nothing_known, wants_grad
from fusednorm.ops.rebuilding import NORM_NODES, LaterSteps, Rebuilder, recording
from fusednorm.ops.rows import Wanted
from fusednorm.ops.saving import Gradients, gradient_dtypes, only_wanted, saved_tensors
from fusednorm.ops.second_order import Backward


@dataclass
class _SharingOneGradient(Plan):
    """x and the residual get the same tensor."""

    backward: Plan
    wants_dx: bool

    def __call__(self, operands: RowBackwardOperands) -> Gradients:
        dx, _, dweight, dbias, dgate = self.backward(operands)
        return dx if self.wants_dx else None, dx, dweight, dbias, dgate

    def prepare(self, operands: RowBackwardOperands) -> Plan:
        return _SharingOneGradient(self.backward.prepare(operands), self.wants_dx)


class RowDerivative:
    """What one kind of call saves, and the plans that make gradients from that.

    A hook or a sharding library may have changed a saved tensor, so backward guards its operands as forward does.
    """

    def __init__(self, norm: RowNorm, operands: RowOperands) -> None:
        x, residual, _, _, gate = operands
        self.norm, self.wanted = norm, Wanted(*gradient_dtypes(*operands))
        self.saves_bias = norm.activation is not None or gate is not None  # only they depend on it
        self.has_constant_sum = self.wanted.dx_dtype is None and self.wanted.dresidual_dtype is None
        wants_only_a_sum = self.wanted._replace(dbias_dtype=None) == (None,) * 5 and not self.saves_bias
        dy_can_stand_in = residual is None and accumulator(norm.out_dtype or x.dtype) == accumulator(x.dtype)
        self.saves_input = not (wants_only_a_sum and dy_can_stand_in)
        self.plans, self.rebuilds = Plans(self._plan, any_sizes), Plans(self._plan_rebuild)
        reads = tuple(map(RowBackwardOperands._fields.index, ("x", "gate", "stats")))
        has_columns = norm.order[-1:] != (x.dim() - 1,)
        rebuild = self.rebuild if self.saves_input else None
        self.rebuilder = Rebuilder(rebuild, reads, norm.backend, takes_a_dtype=not has_columns, measures=has_columns)

    def save(self, ctx: Any, known: Known, operands: RowOperands, total: Tensor | None, stats: Tensor) -> None:
        x, _, weight, bias, gate = operands
        ctx.derivative, ctx.known = self, known
        ctx.set_materialize_grads(False)
        normalized = x if total is None else total
        ctx.save_for_backward(
            normalized if self.saves_input else None, weight, bias if self.saves_bias else None, gate, stats
        )

    def gradients(self, ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Gradients:
        """Returns those of x, the residual, the weight, the bias and the gate."""
        x, weight, bias, gate, stats = saved_tensors(ctx, self.norm.op)
        if dy is None:
            return only_wanted(self.wanted, (dtotal, dtotal, None, None, None))
        if x is None:  # no wanted gradient depends on it, so dy can stand in
            x = dy.detach()
        return self.plans.run_backward(ctx.known, None, RowBackwardOperands(x, weight, bias, gate, stats, dy, dtotal))

    def _plan(self, _: None, operands: RowBackwardOperands) -> Plan:
        norm, wanted = self.norm, self.wanted
        path = dispatch.route_backward(norm.op, norm.backend, operands).path
        if path is Path.REFERENCE:
            return self._plan_differentiable(operands)
        if wanted.dresidual_dtype is None or wanted.dx_dtype not in (None, wanted.dresidual_dtype):
            return rows.BACKWARD.plan(path, norm, wanted)
        shared = wanted._replace(dx_dtype=wanted.dresidual_dtype, dresidual_dtype=None)
        return _SharingOneGradient(rows.BACKWARD.plan(path, norm, shared), wanted.dx_dtype is not None)

    def _plan_differentiable(self, operands: RowBackwardOperands) -> Plan:
        rows.check_backward(operands, self.norm)
        in_plain_torch = Detour(RowDerivative._in_plain_torch, self)
        if not dispatch.has_plain_operands(operands):
            return in_plain_torch
        # The longest of the dimensions along which rows share their parameters.
        dim = max(range(operands.x.dim() - len(self.norm.parameter_shape)), key=operands.x.size, default=None)
        return Backward(
            on_kernels=Detour(self.plans.run, None),
            differentiably=in_plain_torch,
            record=RowBackwardOperands,
            operand_dims=(dim, None, None, dim, None, dim, dim),
            gradient_dims=(dim, dim, None, None, dim),
        )

    def _in_plain_torch(self, operands: RowBackwardOperands) -> Gradients:
        """Autograd casts each gradient to its input's dtype, so only the kernels need to."""
        dx, dweight, dbias, dgate = reference.row_norm_backward(self.norm, operands)
        dx = dx if operands.dtotal is None else dx + operands.dtotal
        return only_wanted(self.wanted, (dx, dx, dweight, dbias, dgate))

    def _plan_rebuild(self, dtype: torch.dtype | None, operands: RowRebuildOperands) -> Plan:
        return rows.rebuilding(self.norm, dtype, operands)

    def rebuild(self, saved: Sequence[Any], weight: Any, bias: Any, steps: LaterSteps) -> Sequence[Any]:
        x, gate, stats = saved
        return self.rebuilds.run(steps.dtype, RowRebuildOperands(x, weight, bias, gate, stats))


class RowNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: "RowPlan", operands: RowOperands, *_: Tensor | None) -> Any:
        """Autograd sees only tensors that are arguments themselves, so the operands follow once more."""
        y, total, stats = plan.forward(operands)
        derivative: Any = plan.derivative
        derivative.save(ctx, plan.backward, operands, total, stats)
        if recording.observer is not None:
            recording.observer(ctx, derivative.rebuilder, operands, operands.weight, operands.bias, y)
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
        return None, None, *ctx.derivative.gradients(ctx, dy, dtotal)


NORM_NODES.add(compat.node_class_of(RowNormFunction))
_apply = compat.direct_apply(RowNormFunction)


@dataclass
class RowPlan(Plan):
    """The `forward` pass, as a node of autograd's graph if it has a `derivative`. The custom op makes its own."""

    forward: Plan
    derivative: RowDerivative | None
    backward: Known = field(default_factory=nothing_known)  # the calls that have been prepared for it

    def __call__(self, operands: RowOperands) -> Any:
        """Returns y; with a residual, y and the sum."""
        if self.derivative is not None:
            return _apply(self, operands, *operands)
        y, total, _ = self.forward(operands)
        return y if operands.residual is None else (y, total)

    def prepare(self, operands: RowOperands) -> Plan:
        return RowPlan(self.forward.prepare(operands), self.derivative)


def plan(path: Path, norm: RowNorm, operands: RowOperands) -> Plan:
    is_a_node = path is Path.KERNELS and wants_grad(*operands)
    return RowPlan(rows.FORWARD.plan(path, norm), RowDerivative(norm, operands) if is_a_node else None)


def _setup_context(ctx: Any, operands: RowOperands, norm: RowNorm, results: Any) -> None:
    (_, total, stats), derivative = results, RowDerivative(norm, operands)
    derivative.save(ctx, nothing_known(), operands, total, stats)
    ctx.mark_non_differentiable(*([stats, total] if total is not None and derivative.has_constant_sum else [stats]))


rows.FORWARD.register_derivative(_setup_context, lambda ctx, dy, dtotal, _: ctx.derivative.gradients(ctx, dy, dtotal))


class _SumFunction(torch.autograd.Function):
    """Gives a sum that is computed already its place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, made: Sequence[Tensor]) -> Tensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, Tensor, None]:
        return dtotal, dtotal, None


@dataclass
class _Computed(Plan):
    """Stands in for a forward pass that has run already."""

    y: Tensor
    stats: Tensor

    def __call__(self, operands: RowOperands) -> tuple[Tensor, None, Tensor]:
        return self.y, None, self.stats


@dataclass
class _ExposedSumPlan(Plan):
    """One kernel in forward, but two nodes in the autograd graph, so that a hook on the sum sees all its gradient."""

    forward: Plan
    derivative: RowDerivative
    backward: Known = field(default_factory=nothing_known)

    def __call__(self, operands: RowOperands) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            y, total, stats = self.forward(operands)
        exposed = _SumFunction.apply(operands.x, operands.residual, [total])
        node = RowPlan(_Computed(y, stats), self.derivative, self.backward)
        return node(operands._replace(x=exposed, residual=None)), exposed

    def prepare(self, operands: RowOperands) -> Plan:
        return _ExposedSumPlan(self.forward.prepare(operands), self.derivative)


def plan_exposed_sum(norm: RowNorm, operands: RowOperands) -> Plan:
    x, residual = operands.x, operands.residual
    assert residual is not None
    total = x.new_empty(0, dtype=torch.promote_types(x.dtype, residual.dtype), requires_grad=True)
    derivative = RowDerivative(norm, operands._replace(x=total, residual=None))
    return _ExposedSumPlan(rows.FORWARD.plan(Path.KERNELS, norm), derivative)

"""The passes of LayerNorm and RMSNorm, with an optional residual, gate and activation."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import (
    Activation,
    ColumnNorm,
    RowBackwardOperands,
    RowGradients,
    RowNorm,
    RowOperands,
    RowResults,
)
from fusednorm.kernels.layout import (
    ChannelView,
    Strides,
    accumulator,
    has_whole_rows,
    plain_rows,
    row_view,
    strides_in_order,
)
from fusednorm.ops import checks, dispatch, reference
from fusednorm.ops.cache import Run, planned, wrapped
from fusednorm.ops.define import Binding, Launch, Operation, Pass, Saving, gradient_dtypes, only_wanted
from fusednorm.ops.dispatch import Path
from fusednorm.ops.rebuilding import Rebuilder
from fusednorm.ops.second_order import Backward, differentiable


class RowSpec(NamedTuple):
    op: str
    center: bool
    rank: int  # of what is normalised
    parameter_shape: tuple[int, ...]  # of the weight and the bias, which broadcast to the input
    order: tuple[int, ...]  # of the results' dimensions in memory, outermost first
    eps: float
    weight_offset: float
    activation: str | None
    negative_slope: float
    out_dtype: torch.dtype
    backend: str
    floor: float = 0.0  # the least root mean square that a row counts as having

    @property
    def formula(self) -> reference.RowFormula:
        activation = Activation(self.activation, self.negative_slope)
        return reference.RowFormula(self.rank, self.center, self.eps, self.weight_offset, activation, self.floor)


class Wanted(NamedTuple):
    """The dtype of each gradient that is wanted."""

    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None
    dgate_dtype: torch.dtype | None


def varying_dims(dims: int, parameter_shape: Sequence[int], rank: int) -> list[int]:
    """Those of the input's leading dimensions along which the parameters differ."""
    return [d for d, size in enumerate(parameter_shape[:-rank], dims - len(parameter_shape)) if size != 1]


def _new_like_input(x: Tensor, spec: RowSpec, dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(x.shape, strides_in_order(x.shape, spec.order), dtype=dtype)


def _stats_shape(x: Tensor, spec: RowSpec) -> tuple[int, int]:
    return math.prod(x.shape[: -spec.rank]), 3 if spec.center else 1


def _norm(
    spec: RowSpec, x: Tensor, gate: Tensor | None, dy: Tensor | None
) -> tuple[RowNorm | ColumnNorm, Any, dict[str, Strides]]:
    """How the kernels will walk the tensors, and the strides that each must then have."""
    shape, rank = x.shape, spec.rank
    dense = strides_in_order(shape, spec.order)
    strides = dict.fromkeys(("x", "residual", "gate", "dy", "dtotal"), dense)
    largest_rstd = 1 / spec.floor if spec.floor else math.inf
    if not has_whole_rows(shape, dense, rank):
        view = ChannelView(x.numel() // (shape[-1] * dense[-1]), shape[-1], dense[-1], 1)
        return ColumnNorm(spec.center, spec.eps, spec.weight_offset, largest_rstd), view, strides
    given = {"x": x, "gate": gate, "dy": dy}
    own = {name: t.stride() for name, t in given.items() if t is not None and has_whole_rows(shape, t.stride(), rank)}
    varying = varying_dims(len(shape), spec.parameter_shape, rank)
    for tried in strides | own, strides:
        if rows := row_view(shape, rank, varying, [dense, tried["x"], tried["gate"], tried["dy"]]):
            activation = Activation(spec.activation, spec.negative_slope)
            return RowNorm(spec.center, spec.eps, spec.weight_offset, activation, largest_rstd), rows, tried
    raise RuntimeError(f"{spec.op}: parameters of shape {list(spec.parameter_shape)} do not suit the input's layout")


def _check_parameters(op: str, x: Tensor, spec: RowSpec, **parameters: Tensor | None) -> None:
    checks.trailing_shape(op, x, spec.parameter_shape[-spec.rank :])
    checks.parameter_shape(op, "weight", x, spec.parameter_shape, spec.rank, broadcasts=True)
    checks.operands(op, x, spec.parameter_shape, **parameters)


def _allocate_forward(given: RowOperands, spec: RowSpec) -> RowResults:
    x, residual, weight, bias, gate = given
    _check_parameters(spec.op, x, spec, weight=weight, bias=bias)
    checks.operands(spec.op, x, x.shape, residual=residual, gate=gate)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return RowResults(
        y=_new_like_input(x, spec, spec.out_dtype),
        total=None if residual is None else _new_like_input(x, spec, dtype),
        stats=x.new_empty(_stats_shape(x, spec), dtype=accumulator(dtype)),
    )


def _binding(direction: str, given: Any, results: Any, spec: RowSpec, dy: Tensor | None) -> Binding:
    (norm, view, strides), backend = _norm(spec, given.x, given.gate, dy), kernels.load(spec.backend)
    if isinstance(norm, ColumnNorm):
        return Binding(partial(getattr(backend, f"columns_{direction}")(norm, given, results), view), strides)
    launch = getattr(backend, f"rows_{direction}")(norm, given, results)

    def resize(shape: tuple[int, ...], strides: Strides, *examples: Any) -> tuple[Launch, tuple[int, int]] | None:
        if shape[-spec.rank :] != spec.parameter_shape or not (rows := math.prod(shape[: -spec.rank])):
            return None
        return partial(launch, plain_rows(rows, view.width)), (rows, 3 if spec.center else 1)

    is_plain = view.is_plain and len(spec.parameter_shape) == spec.rank and spec.order == tuple(sorted(spec.order))
    return Binding(partial(launch, view), strides, resize if is_plain else None)


def _bind_forward(given: RowOperands, results: RowResults, spec: RowSpec) -> Binding:
    return _binding("forward", given, results, spec, None)


def _check_backward(given: RowBackwardOperands, spec: RowSpec) -> None:
    x, weight, bias, gate, stats, dy, dtotal = given
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, _stats_shape(dy, spec))
    _check_parameters(op, x, spec, weight=weight, bias=bias)
    checks.operands(op, x, x.shape, gate=gate, dy=dy, dtotal=dtotal)


def _allocate_backward(given: RowBackwardOperands, spec: RowSpec, wanted: Wanted) -> RowGradients:
    _check_backward(given, spec)

    def like_input(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else _new_like_input(given.x, spec, dtype)

    def like_parameters(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else given.x.new_empty(spec.parameter_shape, dtype=dtype)

    return RowGradients(
        dx=like_input(wanted.dx_dtype),
        dresidual=like_input(wanted.dresidual_dtype),
        dweight=like_parameters(wanted.dweight_dtype),
        dbias=like_parameters(wanted.dbias_dtype),
        dgate=like_input(wanted.dgate_dtype),
    )


def _bind_backward(given: RowBackwardOperands, gradients: RowGradients, spec: RowSpec, wanted: Wanted) -> Binding:
    return _binding("backward", given, gradients, spec, given.dy)


_FORWARD = Pass("row_norm", RowOperands, RowResults, [RowSpec], _allocate_forward, _bind_forward)
_BACKWARD = Pass(
    "row_norm_backward", RowBackwardOperands, RowGradients, [RowSpec, Wanted], _allocate_backward, _bind_backward
)


forward_alone = planned(lambda spec, given: _FORWARD.plan(Path.KERNELS, given, spec))


def _rebuild(
    spec: RowSpec, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor, None]:
    return forward_alone(spec, RowOperands(x, None, weight, bias, gate))[0], None


def _rebuild_of_a_sum(
    spec: RowSpec, dtypes: tuple[torch.dtype, torch.dtype],
    total: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Triton may order a row's sums otherwise in another build, so the same one adds zeros to the sum."""
    if total.dtype == dtypes[0]:
        x, residual = total, torch.full_like(total, -0.0, dtype=dtypes[1])
    else:
        x, residual = torch.full_like(total, -0.0, dtype=dtypes[0]), total
    return forward_alone(spec, RowOperands(x, residual, weight, bias, gate))[0], None


def _rebuilder(given: RowOperands, spec: RowSpec) -> Rebuilder | None:
    """It normalises the saved input, or sum, again."""
    place_of_gate = RowBackwardOperands._fields.index("gate")
    if given.residual is None or spec.backend == "cpu":
        return Rebuilder(partial(_rebuild, spec), place_of_gate, spec.backend)
    dtypes = given.x.dtype, given.residual.dtype
    if torch.promote_types(*dtypes) not in dtypes:
        return None
    return Rebuilder(partial(_rebuild_of_a_sum, spec, dtypes), place_of_gate, spec.backend)


def _saving(given: RowOperands, spec: RowSpec) -> Saving:
    options = (spec, Wanted(*gradient_dtypes(given)))
    bias = None if spec.activation is None and given.gate is None else "bias"  # only they depend on it
    source = "x" if given.residual is None else "total"
    is_constant = given.residual is not None and not (given.x.requires_grad or given.residual.requires_grad)
    needs_input = any(t is not None and t.requires_grad for t in given._replace(bias=None))
    if (
        not needs_input
        and bias is None
        and given.residual is None
        and accumulator(spec.out_dtype) == accumulator(given.x.dtype)
    ):
        return Saving((None, "weight", None, None, "stats"), options, rebuilder=Rebuilder(None, 0, spec.backend))
    return Saving(
        (source, "weight", bias, "gate", "stats"),
        options,
        returned=1 if given.residual is None else 2,
        constant="total" if is_constant else None,
        rebuilder=_rebuilder(given, spec),
    )


def _plan_backward(options: tuple[RowSpec, Wanted], given: RowBackwardOperands) -> Run:
    """Autograd casts each gradient to its input's dtype, so only the kernels need to."""
    spec, wanted = options
    if given.dy is None:
        return lambda given: only_wanted(wanted, (given.dtotal, given.dtotal, None, None, None))
    path = dispatch.route_backward(spec.op, spec.backend, given).path

    def differentiably(given: RowBackwardOperands) -> Sequence[Tensor | None]:
        dx, dweight, dbias, dgate = reference.row_norm_backward(given, spec.parameter_shape, spec.formula)
        dx = dx if given.dtotal is None else dx + given.dtotal
        return only_wanted(wanted, (dx, dx, dweight, dbias, dgate))

    if path is Path.REFERENCE:
        _check_backward(given, spec)
        if not dispatch.has_plain_operands(given):
            return differentiably
        # The longest of the dimensions along which rows share their parameters.
        dim = max(range(given.x.dim() - len(spec.parameter_shape)), key=given.x.size, default=None)
        dims = (dim, None, None, dim, None, dim, dim), (dim, dim, None, None, dim)
        return partial(differentiable, Backward(partial(_backward, options), differentiably, *dims))
    if wanted.dresidual_dtype is None or wanted.dx_dtype not in (None, wanted.dresidual_dtype):
        return _BACKWARD.plan(path, given, spec, wanted)

    def sharing_one_gradient(run: Run, given: RowBackwardOperands) -> Sequence[Tensor | None]:
        dx, _, dweight, dbias, dgate = run(given)
        return None if wanted.dx_dtype is None else dx, dx, dweight, dbias, dgate

    shared = wanted._replace(dx_dtype=wanted.dresidual_dtype, dresidual_dtype=None)
    return wrapped(_BACKWARD.plan(path, given, spec, shared), lambda run: partial(sharing_one_gradient, run))


_backward = planned(_plan_backward)
OPERATION = Operation("FusedRowNorm", _FORWARD, _saving, _backward, RowBackwardOperands, differentiable=5)


class _Sum(torch.autograd.Function):
    """Gives a sum that is computed already its place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, made: Sequence[Tensor]) -> Tensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, Tensor, None]:
        return dtotal, dtotal, None


def plan_with_exposed_sum(given: RowOperands, spec: RowSpec) -> Run:
    """One kernel in forward, but two nodes in the autograd graph, so that a hook on the sum sees all its gradient."""
    forward = _FORWARD.plan(Path.KERNELS, given, spec)
    _, example, _ = _allocate_forward(given, spec)
    assert example is not None
    recipe = OPERATION.recipe(given._replace(x=example.requires_grad_(), residual=None), spec)
    recipe = recipe._replace(rebuilder=_rebuilder(given, spec))

    def run(given: RowOperands) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            y, total, stats = forward(given)
        of_the_sum = given._replace(x=_Sum.apply(given.x, given.residual, [total]), residual=None)
        return OPERATION.apply((lambda _: (y, None, stats), recipe, of_the_sum), *of_the_sum), of_the_sum.x

    return run

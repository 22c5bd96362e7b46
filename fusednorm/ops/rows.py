"""The passes of LayerNorm and RMSNorm, with an optional residual, gate and activation."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import (
    Activation,
    ColumnNorm,
    RowBackwardOperands,
    RowGradients,
    RowNorm,
    RowOperands,
    RowResults,
)
from fusednorm.kernels.launches import SIZES_KEPT
from fusednorm.kernels.layout import (
    ChannelView,
    RowView,
    Strides,
    accumulator,
    has_whole_rows,
    plain_rows,
    row_view,
    strides_in_order,
)
from fusednorm.ops import checks, reference
from fusednorm.ops.custom_ops import CustomOp
from fusednorm.ops.launching import are_contiguous, contiguous, examples_of, laid_out, launch_scope, refuse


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


def _stats_shape(shape: Sequence[int], spec: RowSpec) -> tuple[int, int]:
    return math.prod(shape[: -spec.rank]), 3 if spec.center else 1


def _check_parameters(op: str, x: Tensor, spec: RowSpec, **parameters: Tensor | None) -> None:
    checks.trailing_shape(op, x, spec.parameter_shape[-spec.rank :])
    checks.parameter_shape(op, "weight", x, spec.parameter_shape, spec.rank, broadcasts=True)
    checks.operands(op, x, spec.parameter_shape, **parameters)


def _check_forward(operands: RowOperands, spec: RowSpec) -> None:
    x, residual, weight, bias, gate = operands
    _check_parameters(spec.op, x, spec, weight=weight, bias=bias)
    checks.operands(spec.op, x, x.shape, residual=residual, gate=gate)


def _allocate_forward(operands: RowOperands, spec: RowSpec) -> RowResults:
    _check_forward(operands, spec)
    x, residual = operands.x, operands.residual
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return RowResults(
        y=_new_like_input(x, spec, spec.out_dtype),
        total=None if residual is None else _new_like_input(x, spec, dtype),
        stats=x.new_empty(_stats_shape(x.shape, spec), dtype=accumulator(dtype)),
    )


def check_backward(operands: RowBackwardOperands, spec: RowSpec) -> None:
    x, weight, bias, gate, stats, dy, dtotal = operands
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, _stats_shape(dy.shape, spec))
    _check_parameters(op, x, spec, weight=weight, bias=bias)
    checks.operands(op, x, x.shape, gate=gate, dy=dy, dtotal=dtotal)


def _allocate_backward(operands: RowBackwardOperands, spec: RowSpec, wanted: Wanted) -> RowGradients:
    check_backward(operands, spec)

    def like_input(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else _new_like_input(operands.x, spec, dtype)

    def like_parameters(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else operands.x.new_empty(spec.parameter_shape, dtype=dtype)

    return RowGradients(
        dx=like_input(wanted.dx_dtype),
        dresidual=like_input(wanted.dresidual_dtype),
        dweight=like_parameters(wanted.dweight_dtype),
        dbias=like_parameters(wanted.dbias_dtype),
        dgate=like_input(wanted.dgate_dtype),
    )


class Geometry(NamedTuple):
    """How the kernels walk tensors of one shape."""

    view: RowView | ChannelView
    shape: tuple[int, ...]
    dense: Strides  # of the results, the residual and the sum's gradient
    stats_shape: tuple[int, int]
    # These three keep their own strides if the kernels can follow them.
    x: Strides
    gate: Strides
    dy: Strides


class _RowPass:
    def __init__(self, name: str, x: Tensor, spec: RowSpec, *parameters: Tensor | None) -> None:
        self.spec, self.scope, self.empty = spec, launch_scope(name, x.device), compat.empty_strided(x.device)
        self.geometry = lru_cache(SIZES_KEPT)(self._geometry)
        self.has_strided_parameters = not are_contiguous(*parameters)
        self.width = math.prod(spec.parameter_shape[-spec.rank :])
        self.by_columns = not has_whole_rows(x.shape, strides_in_order(x.shape, spec.order), spec.rank)
        self.is_plain = len(spec.parameter_shape) == spec.rank and spec.order == tuple(range(x.dim()))
        largest_rstd = 1 / spec.floor if spec.floor else math.inf
        self.norm: Any = RowNorm(spec.center, spec.eps, spec.weight_offset, spec.formula.activation, largest_rstd)
        if self.by_columns:
            self.norm = ColumnNorm(spec.center, spec.eps, spec.weight_offset, largest_rstd)

    def _geometry(self, size: torch.Size, x: Strides, gate: Strides | None, dy: Strides | None) -> Geometry | None:
        """Takes a shape and three operands' strides. Returns None if the parameters do not suit that shape."""
        spec, shape, rank = self.spec, tuple(size), self.spec.rank
        parameters = spec.parameter_shape
        if shape[-len(parameters) :] != parameters and not _broadcasts(parameters, shape, rank):
            return None
        dense, stats_shape = strides_in_order(shape, spec.order), _stats_shape(shape, spec)
        if self.by_columns:
            columns = ChannelView(stats_shape[0] // dense[-1], shape[-1], dense[-1], 1)
            return Geometry(columns, shape, dense, stats_shape, dense, dense, dense)
        if self.is_plain and x == dense and gate in (None, dense) and dy in (None, dense):
            return Geometry(plain_rows(stats_shape[0], self.width), shape, dense, stats_shape, dense, dense, dense)
        own = [dense if s is None or not has_whole_rows(shape, s, rank) else s for s in (x, gate, dy)]
        for strides in own, [dense] * 3:
            if view := row_view(shape, rank, varying_dims(len(shape), parameters, rank), [dense, *strides]):
                return Geometry(view, shape, dense, stats_shape, *strides)
        raise RuntimeError(f"{spec.op}: parameters of shape {list(parameters)} do not suit the input's layout")


def _broadcasts(parameter_shape: tuple[int, ...], shape: tuple[int, ...], rank: int) -> bool:
    leading = zip(reversed(parameter_shape[:-rank]), reversed(shape[:-rank]), strict=False)
    return shape[-rank:] == parameter_shape[-rank:] and all(own in (1, size) for own, size in leading)


class RowForward(_RowPass):
    def __init__(self, operands: RowOperands, spec: RowSpec) -> None:
        _check_forward(operands, spec)
        x, residual, weight, bias, _ = operands
        super().__init__(spec.op, x, spec, weight, bias)
        self.total_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        self.stats_dtype, backend = accumulator(self.total_dtype), kernels.load(spec.backend)
        dtypes = spec.out_dtype, None if residual is None else self.total_dtype, self.stats_dtype
        primitive = backend.columns_forward if self.by_columns else backend.rows_forward
        self.launch = primitive(self.norm, operands, RowResults(*examples_of(x, dtypes)))

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns y, the sum if there is a residual, and the statistics."""
        size = x.shape
        geometry = self.geometry(size, x.stride(), None if gate is None else gate.stride(), None)
        if (
            geometry is None
            or (residual is not None and residual.shape != size)
            or (gate is not None and gate.shape != size)
        ):
            refuse(_check_forward, RowOperands(x, residual, weight, bias, gate), self.spec)
        view, shape, dense, stats_shape, x_strides, gate_strides, _ = geometry
        with self.scope():
            x, total = laid_out(x, x_strides), None
            if residual is not None:
                residual, total = laid_out(residual, dense), self.empty(shape, dense, self.total_dtype)
            if gate is not None:
                gate = laid_out(gate, gate_strides)
            if self.has_strided_parameters:
                weight, bias = contiguous(weight, bias)
            y = self.empty(shape, dense, self.spec.out_dtype)
            stats = self.empty(stats_shape, (stats_shape[1], 1), self.stats_dtype)
            self.launch(view, x, residual, weight, bias, gate, y, total, stats)
        return y, total, stats


class RowBackward(_RowPass):
    def __init__(self, operands: RowBackwardOperands, spec: RowSpec, wanted: Wanted) -> None:
        check_backward(operands, spec)
        super().__init__(f"{spec.op}_backward", operands.x, spec, operands.weight, operands.bias)
        self.wanted, backend = wanted, kernels.load(spec.backend)
        self.parameter_strides = strides_in_order(spec.parameter_shape, range(len(spec.parameter_shape)))
        primitive = backend.columns_backward if self.by_columns else backend.rows_backward
        self.launch = primitive(self.norm, operands, RowGradients(*examples_of(operands.x, wanted)))

    def __call__(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, stats: Tensor, dy: Tensor,
        dtotal: Tensor | None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """Returns the gradients of x, the residual, the weight, the bias and the gate."""
        size = x.shape
        geometry = (
            self.geometry(size, x.stride(), None if gate is None else gate.stride(), dy.stride())
            if dy.shape == size
            else None
        )
        if (
            geometry is None
            or stats.shape != geometry.stats_shape
            or (gate is not None and gate.shape != size)
            or (dtotal is not None and dtotal.shape != size)
        ):
            refuse(check_backward, RowBackwardOperands(x, weight, bias, gate, stats, dy, dtotal), self.spec)
        view, shape, dense, _, x_strides, gate_strides, dy_strides = geometry
        dx_dtype, dresidual_dtype, dweight_dtype, dbias_dtype, dgate_dtype = self.wanted
        empty, parameter_shape = self.empty, self.spec.parameter_shape
        with self.scope():
            x, dy, stats = laid_out(x, x_strides), laid_out(dy, dy_strides), stats.contiguous()
            if gate is not None:
                gate = laid_out(gate, gate_strides)
            if dtotal is not None:
                dtotal = laid_out(dtotal, dense)
            if self.has_strided_parameters:
                weight, bias = contiguous(weight, bias)
            dx = None if dx_dtype is None else empty(shape, dense, dx_dtype)
            dresidual = None if dresidual_dtype is None else empty(shape, dense, dresidual_dtype)
            dweight = None if dweight_dtype is None else empty(parameter_shape, self.parameter_strides, dweight_dtype)
            dbias = None if dbias_dtype is None else empty(parameter_shape, self.parameter_strides, dbias_dtype)
            dgate = None if dgate_dtype is None else empty(shape, dense, dgate_dtype)
            self.launch(view, x, weight, bias, gate, stats, dy, dtotal, dx, dresidual, dweight, dbias, dgate)
        return dx, dresidual, dweight, dbias, dgate


FORWARD = CustomOp("row_norm", RowOperands, [RowSpec], 3, _allocate_forward, RowForward)
BACKWARD = CustomOp("row_norm_backward", RowBackwardOperands, [RowSpec, Wanted], 5, _allocate_backward, RowBackward)

"""LayerNorm and RMSNorm, with an optional residual."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import Gradients, RowBackwardOperands, RowNorm, RowOperands, RowResults
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import checks, dispatch, distributed, native, reference
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.define import Binding, Operation, Pass, Saving, Wanted, gradients_wanted, wants_grad
from fusednorm.ops.dispatch import Path


class RowSpec(NamedTuple):
    op: str
    normalized_shape: tuple[int, ...]
    eps: float
    weight_offset: float
    out_dtype: torch.dtype
    backend: str

    @property
    def center(self) -> bool:
        return _centers(self.op)


def _centers(op: str) -> bool:
    return op.endswith("layer_norm")


def _stats_shape(x: Tensor, spec: RowSpec) -> tuple[int, int]:
    return math.prod(x.shape[: -len(spec.normalized_shape)]), 3 if spec.center else 1


def _norm(stats: Tensor, spec: RowSpec) -> RowNorm:
    return RowNorm(stats.shape[0], math.prod(spec.normalized_shape), spec.center, spec.eps, spec.weight_offset)


def _check_forward(op: str, given: RowOperands, normalized_shape: Sequence[int]) -> torch.dtype:
    """The dtype of what is normalised."""
    x, residual, weight, bias = given
    checks.operands(op, x, checks.trailing_shape(op, x, normalized_shape), weight=weight, bias=bias)
    if residual is None:
        return x.dtype
    checks.operands(op, x, x.shape, residual=residual)
    return torch.promote_types(x.dtype, residual.dtype)


def _allocate_forward(given: RowOperands, spec: RowSpec) -> RowResults:
    x, dtype = given.x, _check_forward(spec.op, given, spec.normalized_shape)
    return RowResults(
        y=x.new_empty(x.shape, dtype=spec.out_dtype),
        total=None if given.residual is None else x.new_empty(x.shape, dtype=dtype),
        stats=x.new_empty(_stats_shape(x, spec), dtype=accumulator(dtype)),
    )


def _bind_forward(given: RowOperands, results: RowResults, spec: RowSpec) -> Binding:
    return Binding(kernels.load(spec.backend).rows_forward(_norm(results.stats, spec), given, results), {})


def _check_backward(given: RowBackwardOperands, spec: RowSpec) -> None:
    x, weight, stats, dy, dtotal = given
    op = f"{spec.op}_backward"
    checks.saved(op, x, dy.shape, stats, _stats_shape(dy, spec))
    checks.operands(op, x, checks.trailing_shape(op, x, spec.normalized_shape), weight=weight)
    checks.operands(op, x, x.shape, dy=dy, dtotal=dtotal)


def _allocate_backward(given: RowBackwardOperands, spec: RowSpec, wanted: Wanted) -> Gradients:
    _check_backward(given, spec)
    shapes = (given.x.shape, given.x.shape, spec.normalized_shape, spec.normalized_shape)
    return Gradients(
        *(None if dtype is None else given.x.new_empty(s, dtype=dtype) for s, dtype in zip(shapes, wanted, strict=True))
    )


def _bind_backward(given: RowBackwardOperands, gradients: Gradients, spec: RowSpec, wanted: Wanted) -> Binding:
    return Binding(kernels.load(spec.backend).rows_backward(_norm(given.stats, spec), given, gradients), {})


_FORWARD = Pass("row_norm", RowOperands, RowResults, [RowSpec], _allocate_forward, _bind_forward)
_BACKWARD = Pass(
    "row_norm_backward", RowBackwardOperands, Gradients, [RowSpec, Wanted], _allocate_backward, _bind_backward
)


def _saving(given: RowOperands, spec: RowSpec) -> Saving:
    options = (spec, gradients_wanted(*given))
    if given.residual is None:
        return Saving(("x", "weight", "stats"), options)
    is_constant = not (given.x.requires_grad or given.residual.requires_grad)
    return Saving(("total", "weight", "stats"), options, "total" if is_constant else None)


def _plan_backward(
    options: tuple[RowSpec, Wanted],
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    dy: Tensor | None,
    dtotal: Tensor | None,
) -> Run:
    """Autograd casts each gradient to its input's dtype, so only the kernels need to."""
    spec, wanted = options
    if dy is None:
        return lambda x, weight, stats, dy, dtotal: wanted.only(dtotal, dtotal, None, None)
    given = RowBackwardOperands(x, weight, stats, dy, dtotal)
    path = dispatch.route_backward(spec.op, spec.backend, *given).path

    def differentiably(
        x: Tensor, weight: Tensor | None, stats: Tensor, dy: Tensor, dtotal: Tensor | None
    ) -> Sequence[Tensor | None]:
        rank = len(spec.normalized_shape)
        dx, dweight, dbias = reference.row_norm_backward(x, weight, dy, rank, spec.eps, spec.center, spec.weight_offset)
        dx = dx if dtotal is None else dx + dtotal
        return wanted.only(dx, dx, dweight, dbias)

    if path is Path.REFERENCE:
        _check_backward(given, spec)
        return differentiably
    if wanted.dresidual_dtype is None or wanted.dx_dtype not in (None, wanted.dresidual_dtype):
        return _BACKWARD.plan(path, given, spec, wanted)
    run = _BACKWARD.plan(
        path, given, spec, Wanted(wanted.dresidual_dtype, None, wanted.dweight_dtype, wanted.dbias_dtype)
    )

    def sharing_one_gradient(*operands: Tensor | None) -> Sequence[Tensor | None]:
        dx, _, dweight, dbias = run(*operands)
        return None if wanted.dx_dtype is None else dx, dx, dweight, dbias

    return sharing_one_gradient


_OPERATION = Operation("FusedRowNorm", _FORWARD, _saving, planned(_plan_backward), differentiable=4)

# op, normalized_shape, eps, weight_offset, out_dtype: as the caller gave them. A named tuple would slow every call.
Options = tuple[str, Sequence[int], float | None, float, torch.dtype | None]


def _plan_for_torch(options: Options, given: RowOperands) -> Run:
    op, normalized_shape, eps, weight_offset, out_dtype = options

    def by_torch(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Sequence[Any]:
        total = x if residual is None else x + residual
        return (
            native.row_norm(total, normalized_shape, weight, bias, eps, _centers(op), weight_offset, out_dtype),
            total,
            None,
        )

    def by_shard(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Sequence[Any]:
        y, total = distributed.on_local_rows(
            lambda *shards: row_norm(options, *shards), len(normalized_shape), x, residual, weight, bias
        )
        return y, total, None

    # Any other mix of DTensors and plain ones is for torch to accept or refuse.
    return by_shard if all(tensor is None or distributed.is_dtensor(tensor) for tensor in given) else by_torch


def _plan(options: Options, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Run:
    op, normalized_shape, eps, weight_offset, out_dtype = options
    checks.tensors(op, x, residual=residual, weight=weight, bias=bias)
    checks.out_dtype(op, out_dtype)
    given = RowOperands(x, residual, weight, bias)
    path, backend, _ = dispatch.route(op, *given)
    if path is Path.TORCH:
        return _plan_for_torch(options, given)
    dtype, center = _check_forward(op, given, normalized_shape), _centers(op)
    if out_dtype is None:
        out_dtype = native.autocast_dtype(x, dtype) if center or compat.CUDA_AUTOCASTS_RMS_NORM else dtype
    spec = RowSpec(
        op=op,
        normalized_shape=tuple(x.shape[-len(normalized_shape) :]),
        eps=torch.finfo(accumulator(dtype)).eps if eps is None and not center else checks.epsilon(op, eps),
        weight_offset=checks.number(op, "weight_offset", weight_offset),
        out_dtype=out_dtype,
        backend=backend,
    )

    def differentiably(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Sequence[Any]:
        total = x if residual is None else (x + residual).contiguous()
        y = reference.row_norm(total, weight, bias, len(spec.normalized_shape), spec.eps, center, spec.weight_offset)
        return y.to(spec.out_dtype), total, None

    if path is Path.REFERENCE:
        return differentiably
    if path is Path.KERNELS and residual is None and not x.is_contiguous() and wants_grad(*given):
        return lambda x, *others: row_norm(options, x.contiguous(), *others)  # one copy then serves backward too
    return _OPERATION.plan(path, given, spec)


# (options, x, residual, weight, bias) -> y, x + residual if there is one, and a value of no use to the caller.
row_norm = planned(_plan)

"""The variance, or its root, and the mean over any dimensions."""

import math
import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import SHORT_REDUCTION, STATE_PLANES, MomentGradientTensors, MomentTensors, Report
from fusednorm.kernels.layout import ChannelView, Strides, accumulator, has_strides, memory_order, reduction_view
from fusednorm.ops import checks, dispatch, reference
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.calls import MomentsCall
from fusednorm.ops.define import Binding, Operation, Pass, Saving
from fusednorm.ops.dispatch import Path


class MomentSpec(NamedTuple):
    op: str
    shape: tuple[int, ...]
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


class Results(NamedTuple):
    spread: Tensor
    mean: Tensor
    stats: Tensor | None


class BackwardOperands(NamedTuple):
    x: Tensor
    stats: Tensor | None
    dspread: Tensor | None
    dmean: Tensor | None


class Gradients(NamedTuple):
    dx: Tensor


class _Arrangement(NamedTuple):
    """A layout of x that the kernels can reduce."""

    strides: Strides
    view: ChannelView
    order: list[int]  # in which it holds the kept dimensions that are longer than 1

    @property
    def is_shuffled(self) -> bool:
        return self.order != sorted(self.order)


def _arrange(x: Tensor, dims: tuple[int, ...]) -> _Arrangement:
    strides = torch.empty_like(x, device="meta").stride()
    if (view := reduction_view(x.shape, strides, dims)) is None:
        reduced_last = [d for d in range(x.dim()) if d not in dims] + list(dims)
        return _arrange(torch.empty_permuted(x.shape, reduced_last, device="meta"), dims)
    kept = [d for d in memory_order(x.shape, strides) if d not in dims]
    return _Arrangement(strides, view, [sorted(kept).index(d) for d in kept])


def _result_shape(spec: MomentSpec) -> tuple[int, ...]:
    return tuple(1 if d in spec.dims else n for d, n in enumerate(spec.shape) if spec.keepdim or d not in spec.dims)


def _allocate_forward(given: Operands, spec: MomentSpec) -> Results:
    x, shape = given.x, _result_shape(spec)
    checks.operands(spec.op, x, spec.shape, input=x)
    stats = x.new_empty((STATE_PLANES, math.prod(shape)), dtype=accumulator(x.dtype)) if spec.keeps_stats else None
    return Results(x.new_empty(shape), x.new_empty(shape), stats)


def _bind_forward(given: Operands, results: Results, spec: MomentSpec) -> Binding:
    arrangement = _arrange(given.x, spec.dims)
    tensors = MomentTensors(given.x, None, results.mean, results.spread, results.stats)
    reduce = partial(kernels.load(spec.backend).moments(spec.report, tensors), arrangement.view)
    is_shuffled = arrangement.is_shuffled

    def launch(x: Tensor, spread: Tensor, mean: Tensor, stats: Tensor | None) -> None:
        reduce(x, None, mean, spread, stats)
        # The statistics too: a hook on saved tensors may hand x to backward in another layout.
        for result in (spread, mean, *(() if stats is None else stats)) if is_shuffled else ():
            by_slot = result.view_as(mean).squeeze().permute(arrangement.order)
            by_slot.copy_(result.clone().view(by_slot.shape))

    return Binding(launch, {"x": arrangement.strides})


def _check_backward(given: BackwardOperands, spec: MomentSpec) -> None:
    op, shape = f"{spec.op}_backward", _result_shape(spec)
    checks.saved(op, given.x, spec.shape, given.stats, (STATE_PLANES, math.prod(shape)))
    checks.operands(op, given.x, shape, dspread=given.dspread, dmean=given.dmean)


def _allocate_backward(given: BackwardOperands, spec: MomentSpec) -> Gradients:
    _check_backward(given, spec)
    return Gradients(torch.empty_like(given.x))


def _bind_backward(given: BackwardOperands, gradients: Gradients, spec: MomentSpec) -> Binding:
    arrangement = _arrange(given.x, spec.dims)
    strides, view, order = arrangement
    tensors = MomentGradientTensors(*given, gradients.dx)
    differentiate = partial(kernels.load(spec.backend).moments_backward(spec.report, tensors), view)
    writes_directly, kept_shape = has_strides(gradients.dx, strides), [n for n in _result_shape(spec) if n > 1]
    if writes_directly and not arrangement.is_shuffled:
        return Binding(differentiate, {"x": strides})

    def by_slot(values: Tensor) -> Tensor:
        return values.reshape(kept_shape).permute(order).contiguous().view(-1)

    def launch(x: Tensor, stats: Tensor | None, dspread: Tensor | None, dmean: Tensor | None, dx: Tensor) -> None:
        written = dx if writes_directly else x.new_empty_strided(x.shape, strides)
        stats = None if stats is None else torch.stack([by_slot(plane) for plane in stats])
        differentiate(x, stats, *(None if g is None else by_slot(g) for g in (dspread, dmean)), written)
        if not writes_directly:
            dx.copy_(written)

    return Binding(launch, {"x": strides})


_FORWARD = Pass("moments", Operands, Results, [MomentSpec], _allocate_forward, _bind_forward)
_BACKWARD = Pass("moments_backward", BackwardOperands, Gradients, [MomentSpec], _allocate_backward, _bind_backward)


def _plan_backward(options: tuple[MomentSpec], given: BackwardOperands) -> Run:
    (spec,) = options
    if given.dspread is None and given.dmean is None:
        return lambda _: (None,)
    path = dispatch.route_backward(spec.op, spec.backend, given).path
    if path is not Path.REFERENCE:
        return _BACKWARD.plan(path, given, spec)
    _check_backward(given, spec)
    return lambda given: (
        reference.moments_backward(given.x, spec.dims, spec.correction, spec.root, given.dspread, given.dmean),
    )


def _saving(given: Operands, spec: MomentSpec) -> Saving:
    return Saving(("x", "stats"), (spec,), returned=2)


_OPERATION = Operation("FusedMoments", _FORWARD, _saving, planned(_plan_backward), BackwardOperands, differentiable=1)


def _by_torch(call: MomentsCall, given: Operands) -> tuple[Tensor, Tensor | None]:
    result = getattr(torch, call.op)(given.x, call.dims or None, correction=call.correction, keepdim=call.keepdim)
    return result if call.op.endswith("mean") else (result, None)


def _by_parts(call: MomentsCall, dims: tuple[int, ...], given: Operands) -> tuple[Tensor, Tensor]:
    """A complex variance is the sum of the real part's and the imaginary part's."""
    x, root = given.x.resolve_conj(), call.op.startswith("std")
    parts = torch.view_as_real(x if dims else x.unsqueeze(0))
    of_parts = MomentsCall(
        "std_mean" if root else "var_mean", dims or (0,), call.correction, call.keepdim and bool(dims)
    )
    spreads, means = moments(of_parts, Operands(parts))
    spread = torch.view_as_complex(spreads.to(accumulator(parts.dtype)).contiguous()).abs() if root else spreads.sum(-1)
    return spread.to(spreads.dtype), torch.complex(*means.unbind(-1))


def _warning_of_no_freedom(run: Run, op: str, count: int, given: Operands) -> tuple[Tensor, Tensor]:
    message = f"{op}(): degrees of freedom is <= 0. Correction should be less than the {count} values reduced."
    warnings.warn(message, UserWarning, stacklevel=6)
    return run(given)


def _plan(call: MomentsCall, given: Operands) -> Run:
    op, x = call.op, given.x
    path, backend, _ = dispatch.route(op, given, takes_complex=True)
    if path is Path.TORCH:
        return partial(_by_torch, call)
    dims = checks.reduced_dims(op, call.dims, x.dim())
    if x.is_complex():
        return partial(_by_parts, call, dims)
    if x.dtype not in checks.FLOATS:
        raise RuntimeError(f"{op}: input must have a floating point or complex dtype, but got {x.dtype}")
    if not dims:
        return lambda given: moments(MomentsCall(op, (0,), call.correction, False), Operands(given.x.unsqueeze(0)))
    count, root = math.prod([x.shape[d] for d in dims]), op.startswith("std")
    keeps_stats = not (compat.surely(count > 0) and compat.always(count <= SHORT_REDUCTION.get(backend, 0)))
    spec = MomentSpec(op, tuple(x.shape), dims, call.correction, root, call.keepdim, backend, keeps_stats)
    run: Run = lambda given: reference.moments(given.x, dims, call.correction, root, call.keepdim)  # noqa: E731
    if path is not Path.REFERENCE:
        run = _OPERATION.plan(path, given, spec)
    has_no_freedom = not torch.compiler.is_compiling() and count <= call.correction
    return partial(_warning_of_no_freedom, run, op, count) if has_no_freedom else run


moments = planned(_plan)

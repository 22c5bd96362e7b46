"""The passes of the variance, or its root, and the mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import STATE_PLANES, MomentBackwardOperands, Report, Reported
from fusednorm.kernels.description import Buffer, Copies, Launch, Launches, dense
from fusednorm.kernels.layout import ChannelView, Strides, accumulator, order_of, reduction_view, strides_in_order
from fusednorm.ops import checks
from fusednorm.ops.passes import Pass


class Moments(NamedTuple):
    """var, std or their forms with the mean. The planner checks a caller's record, and completes it."""

    op: str  # the public function's name
    dims: tuple[int, ...]  # from a caller, none means all
    correction: float
    keepdim: bool
    # Only the planner sets these.
    backend: str = ""
    keeps_stats: bool = True  # else backward measures x again

    @property
    def root(self) -> bool:
        return self.op.startswith("std")

    @property
    def report(self) -> Report:
        # A variance too small to sum is also too small to return, but its root is not.
        return Report(self.correction, self.root, eps=0.0 if self.root else 1.0)


class MomentOperands(NamedTuple):
    x: Tensor


class _Results(NamedTuple):
    spread: Buffer
    mean: Buffer
    stats: Buffer | None


def _result_shape(shape: Sequence[int], moments: Moments) -> tuple[int, ...]:
    dims = moments.dims
    return tuple([1 if d in dims else size for d, size in enumerate(shape) if moments.keepdim or d not in dims])


def _allocate_forward(operands: MomentOperands, moments: Moments) -> _Results:
    x, shape = operands.x, _result_shape(operands.x.shape, moments)
    checks.operands(moments.op, x, ())
    stats = dense((STATE_PLANES, math.prod(shape)), accumulator(x.dtype), x.device) if moments.keeps_stats else None
    return _Results(spread=dense(shape, x.dtype, x.device), mean=dense(shape, x.dtype, x.device), stats=stats)


def check_backward(operands: MomentBackwardOperands, moments: Moments) -> None:
    op, x, shape = f"{moments.op}_backward", operands.x, _result_shape(operands.x.shape, moments)
    checks.saved(op, x, x.shape, operands.stats, (STATE_PLANES, math.prod(shape)))
    checks.operands(op, x, shape, dspread=operands.dspread, dmean=operands.dmean)


def _allocate_backward(operands: MomentBackwardOperands, moments: Moments) -> tuple[Buffer]:
    check_backward(operands, moments)
    x = operands.x
    return (Buffer(tuple(x.shape), torch.empty_like(x, device="meta").stride(), x.dtype, x.device),)


@dataclass
class _Slots:
    """The kernels hold the statistics in the order in which x has its kept dimensions, and the results in their own."""

    sizes: list[int]  # of the kept dimensions that are longer than 1
    order: list[int]  # of those, for the kernels

    def _by_slot(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *self.sizes).permute(0, *[d + 1 for d in self.order])

    def sort_out(self, *results: Tensor | None) -> None:
        for result in results:
            if result is not None:
                by_slot = self._by_slot(result)
                by_slot.copy_(result.clone().view(by_slot.shape))

    def _gather(self, copy: Tensor, values: Tensor) -> None:
        by_slot = self._by_slot(values)
        copy.view(by_slot.shape).copy_(by_slot)

    def for_the_kernels(self, copies: Copies, values: Tensor | None) -> Any:
        if values is None or self.order == sorted(self.order):
            return copies.contiguous(values)
        copies.append(Launch(self._gather, (copy := dense(values.shape, values.dtype, values.device), values)))
        return copy


def _walk(x: Tensor, dims: tuple[int, ...]) -> tuple[ChannelView, Strides, _Slots]:
    """Returns the view, the strides in which the kernels read x, and the order of their statistics."""
    shape, order = tuple(x.shape), order_of(torch.empty_like(x, device="meta"))
    if (view := reduction_view(shape, strides := strides_in_order(shape, order), dims)) is None:
        order = (*[d for d in range(x.dim()) if d not in dims], *dims)
        view = reduction_view(shape, strides := strides_in_order(shape, order), dims)
        assert view is not None
    kept = [d for d in order if d not in dims and shape[d] != 1]
    return view, strides, _Slots([shape[d] for d in sorted(kept)], [sorted(kept).index(d) for d in kept])


def _describe_forward(operands: MomentOperands, results: _Results, moments: Moments) -> Launches:
    (view, strides, slots), copies = _walk(operands.x, moments.dims), Copies()
    x, reported = copies.laid_out(operands.x, strides), Reported(**results._asdict())
    launches = copies + kernels.load(moments.backend).moments(moments.report, view, x, reported)
    if slots.order != sorted(slots.order):
        # The statistics too: a hook on saved tensors may hand x to backward in another layout.
        launches.append(Launch(slots.sort_out, results))
    return launches


def _describe_backward(operands: MomentBackwardOperands, results: tuple[Buffer], moments: Moments) -> Launches:
    (view, strides, slots), copies, (dx,) = _walk(operands.x, moments.dims), Copies(), results
    given = MomentBackwardOperands(
        x=copies.laid_out(operands.x, strides),
        stats=slots.for_the_kernels(copies, operands.stats),
        dspread=slots.for_the_kernels(copies, operands.dspread),
        dmean=slots.for_the_kernels(copies, operands.dmean),
    )
    lies_alike = all(size == 1 or a == b for size, a, b in zip(dx.shape, dx.strides, strides, strict=True))
    written = dx if lies_alike else Buffer(dx.shape, strides, dx.dtype, dx.device)
    launches = copies + kernels.load(moments.backend).moments_backward(moments.report, view, given, written)
    return launches if lies_alike else [*launches, Launch(Tensor.copy_, (dx, written))]


FORWARD = Pass(
    "moments",
    operands=MomentOperands,
    options=[Moments],
    results=3,
    allocate=_allocate_forward,
    describe=_describe_forward,
)
BACKWARD = Pass(
    "moments_backward",
    operands=MomentBackwardOperands,
    options=[Moments],
    results=1,
    allocate=_allocate_backward,
    describe=_describe_backward,
)

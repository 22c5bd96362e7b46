"""The variance, or its root, and the mean over any dimensions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusednorm import kernels, routing
from fusednorm.kernels import M2, ChannelNorm, Report
from fusednorm.kernels.layout import SHAPES_CACHED, ChannelView, accumulator, densified, memory_order, reduction_view
from fusednorm.ops import reference


def _arranged(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, ChannelView]:
    """x in a layout that the kernels can reduce, and its view."""
    dense = densified(x)
    if (view := reduction_view(dense.shape, dense.stride(), dims)) is not None:
        return dense, view
    order = [d for d in range(x.dim()) if d not in dims] + list(dims)
    return _arranged(torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(dense), dims)


@lru_cache(SHAPES_CACHED)
def _slot_order(shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...]) -> list[int] | None:
    """How the kernels order the kept dimensions longer than 1; None if as the output does."""
    kept = [d for d in memory_order(shape, strides) if d not in dims]
    return None if kept == sorted(kept) else [sorted(kept).index(d) for d in kept]


def _new_result(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    return x.new_empty([1 if d in dims else size for d, size in enumerate(x.shape) if keepdim or d not in dims])


def _forward(
    x: Tensor, dims: Sequence[int], correction: float, root: bool, keepdim: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The spread, the mean and the statistics."""
    dims = tuple(dims)
    x, view = _arranged(x, dims)
    spread = _new_result(x, dims, keepdim)
    mean = torch.empty_like(spread)
    stats = kernels.load(backend).moments(x, view, Report(mean, spread, correction, root))
    if (order := _slot_order(x.shape, x.stride(), dims)) is not None:
        # The statistics too: a hook on saved tensors may hand x to backward in another layout.
        for result in spread, mean, *stats:
            by_slot = result.view_as(mean).squeeze().permute(order)
            by_slot.copy_(result.clone().view(by_slot.shape))
    return spread, mean, stats


def _backward(
    x: Tensor,
    stats: Tensor,
    dspread: Tensor | None,
    dmean: Tensor | None,
    dims: Sequence[int],
    correction: float,
    root: bool,
    backend: str,
) -> Tensor:
    dims = tuple(dims)
    dense, view = _arranged(x, dims)
    order, count = _slot_order(dense.shape, dense.stride(), dims), view.outer * view.inner

    def by_slot(values: Tensor) -> Tensor:
        if order is not None:
            values = values.reshape([n for d, n in enumerate(x.shape) if n > 1 and d not in dims]).permute(order)
        return values.reshape(-1).to(stats.dtype)

    if order is not None:
        stats = torch.stack([by_slot(plane) for plane in stats])
    dx, constant = torch.empty_like(dense), None if dmean is None else by_slot(dmean) / count
    if dspread is None:  # x plays no part, and an inf in it must not become a NaN
        assert constant is not None
        shape = view[:4]
        dx.as_strided((x.numel(),), (1,)).view(shape).copy_(constant.view(shape[0], 1, shape[2], 1))
    else:
        slope = reference.spread_slope(by_slot(dspread), stats[M2], count - correction, root)
        kernels.load(backend).channels_forward(ChannelNorm(dense, view, stats, None, slope, constant), dx)
    if dense is x or (expected := torch.empty_like(x)).stride() == dx.stride():
        return dx
    return expected.copy_(dx)


_forward_op = torch.library.custom_op("fusednorm::moments", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fusednorm::moments_backward", _backward, mutates_args=())
_backward_op.register_fake(lambda x, *rest: torch.empty_like(x))


@_forward_op.register_fake
def _(x: Tensor, dims: Sequence[int], correction: float, root: bool, keepdim: bool, backend: str) -> Any:
    spread = _new_result(x, dims, keepdim)
    return spread, torch.empty_like(spread), x.new_empty((4, spread.numel()), dtype=accumulator(x.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[1:]


def _differentiate(ctx: Any, dspread: Tensor | None, dmean: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    x, stats = ctx.saved_tensors
    dims, correction, root, _, backend = ctx.settings
    if dspread is None and dmean is None:
        dx = None
    elif (path := routing.route_backward(dspread, dmean)) == "reference":
        dx = reference.moments_backward(x, tuple(dims), correction, root, dspread, dmean)
    else:
        dx = (_backward_op if path == "op" else _backward)(x, stats, dspread, dmean, dims, correction, root, backend)
    return dx, None, None, None, None, None


_forward_op.register_autograd(_differentiate, setup_context=_save)


class FusedMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


_apply = routing.direct_apply(FusedMoments)


def moments(as_op: bool, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The spread and the mean. Takes `_forward`'s arguments."""
    spread, mean, _ = (_forward_op if as_op else _apply if routing.wants_grad(x) else _forward)(x, *rest)
    return spread, mean

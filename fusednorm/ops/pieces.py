"""Takes moments a piece at a time, where the statistics of all at once would outweigh the input."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import STATE_PLANES
from fusednorm.kernels.layout import accumulator, memory_order

MOST_PIECES = 24
SMALL_STATISTICS = 2**18  # bytes; a smaller piece would spend its time in calls
SHARE_OF_INPUT = 1 / 8


class Cut(NamedTuple):
    dim: int
    size: int


def cut_for(x: Tensor, dims: Sequence[int]) -> Cut | None:
    """Along the outermost kept dimension that is long enough, so that a piece is dense where it can be."""
    kept = [d for d in memory_order(tuple(x.shape), x.stride()) if d not in dims]
    statistics = STATE_PLANES * accumulator(x.dtype).itemsize * math.prod(x.shape[d] for d in kept)
    pieces = min(MOST_PIECES, int(statistics / max(SMALL_STATISTICS, SHARE_OF_INPUT * x.nbytes)))
    if pieces < 2:
        return None
    dim = next((d for d in kept if x.shape[d] >= pieces), max(kept, key=x.size))
    return Cut(dim, -(-x.shape[dim] // pieces))


class InPieces(torch.autograd.Function):
    """`whole(x)` gives the spread and the mean, and keeps dimensions. Nothing but x is saved."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, whole: Callable[[Tensor], Sequence[Tensor]], cut: Cut, dims: Sequence[int], keepdim: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.whole, ctx.cut, ctx.kept = whole, cut, [1 if d in dims else n for d, n in enumerate(x.shape)]
        shape = [n for d, n in enumerate(ctx.kept) if keepdim or d not in dims]
        results = x.new_empty(shape), x.new_empty(shape)
        for piece, *places in _pieces(cut, x, *(result.view(ctx.kept) for result in results)):
            for place, values in zip(places, whole(piece), strict=True):
                place.copy_(values)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (x,), differentiable = ctx.saved_tensors, torch.is_grad_enabled()
        given = {place: g.reshape(ctx.kept) for place, g in enumerate(gradients) if g is not None}

        def gradient(piece: Tensor, *shares: Tensor) -> Tensor:
            with torch.enable_grad():
                results = ctx.whole(piece)
            return torch.autograd.grad([results[place] for place in given], piece, shares, create_graph=differentiable)[
                0
            ]

        if not given:
            dx = None
        elif differentiable or not all(map(compat.has_storage, given.values())):
            dx = gradient(x, *given.values())
        else:
            dx = torch.empty_like(x)
            for piece, place, *shares in _pieces(ctx.cut, x.detach(), dx, *given.values()):
                place.copy_(gradient(piece.requires_grad_(), *shares))
        return dx, None, None, None, None


def _pieces(cut: Cut, *tensors: Tensor) -> Any:
    return zip(*(tensor.split(cut.size, cut.dim) for tensor in tensors), strict=True)

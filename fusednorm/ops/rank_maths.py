"""SyncBatchNorm's maths in plain torch. It exchanges just what the kernels do, so ranks on either path can meet."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels.contracts import GROW, LEAST_VARIANCE, MOST_SQUARES, SHRINK, ChannelBackwardOperands, ChannelNorm
from fusednorm.ops import distributed, reference
from fusednorm.ops.activations import activate
from fusednorm.ops.channel_autograd import saved_for_the_residual
from fusednorm.ops.channels import moments_in


def _batch_dims(x: Tensor) -> tuple[int, ...]:
    return 0, *range(2, x.dim())


def _state(count: Tensor, hi: Tensor, lo: Tensor, squares: Callable[[Any], Tensor], eps: float) -> Tensor:
    """`squares(scale)` is m2 at that scale."""
    m2, one = squares(1.0), torch.ones_like(count)
    scale = (one * GROW).where(m2 / count + eps < LEAST_VARIANCE, one).where(m2 < MOST_SQUARES, one * SHRINK)
    return torch.stack([count, hi, lo.where(count > 0, 0), squares(scale), scale])


def local_state(x: Tensor, eps: float) -> Tensor:
    dims = _batch_dims(x)
    d, hi, lo = reference.centred(reference.widened(x.detach()), dims)
    count, last = d.new_full((x.shape[1],), math.prod([x.shape[dim] for dim in dims])), d.movedim(1, -1)
    return _state(count, hi.flatten(), lo.flatten(), lambda scale: (last * scale).square().flatten(0, -2).sum(0), eps)


def merged(states: Tensor, eps: float) -> Tensor:
    counts, his, los, m2s, scales = states.unbind(1)
    count = counts.sum(0)
    shares, pivot = counts / count.clamp(min=1), his.where(counts > 0, -math.inf).amax(0).nan_to_num(0, 0, 0)
    hi = (pivot + (shares * ((his - pivot) + los)).sum(0)).nan_to_num(0, 0, 0)
    deltas = ((his - hi) + los).where(counts > 0, 0)
    lo = (shares * deltas).sum(0)

    def squares(scale: Any) -> Tensor:
        change = scale / scales
        return (m2s * change * change + counts * ((deltas - lo) * scale).square()).sum(0)

    return _state(count, hi, lo, squares, eps)


def _standardized(x: Tensor, stats: Tensor, eps: float, ranks: str) -> reference.Standardized:
    """By the merged `stats`, yet differentiable as if it had measured them. Only `pull_back` takes a collective."""
    dims, (count, hi, lo, m2, stored_scale) = _batch_dims(x), (reference.by_channel(plane, x) for plane in stats)
    count = count.clamp(min=1)
    scale = reference.unit_scale((m2 / count).sqrt() / stored_scale + eps**0.5)
    d, change = ((reference.widened(x) - hi) - lo) * scale, scale / stored_scale
    d = d - distributed.summed(d.sum(dims, True), ranks, known=torch.zeros_like(hi)) / count
    variance = distributed.summed((d * d).sum(dims, True), ranks, known=m2 * change * change) / count
    rstd = (variance + scale * eps * scale).rsqrt()
    xhat = d * rstd

    def pull_back(g: Tensor) -> Tensor:
        sums = distributed.summed(torch.stack([g.sum(dims), (g * xhat).sum(dims)]), ranks)
        total, products = (reference.by_channel(plane, x) / count for plane in sums)
        return ((g - total) - xhat * products) * rstd * scale

    return reference.Standardized(xhat, pull_back, moments_in(stats))


def gradients(norm: ChannelNorm, wants_dx: bool, operands: ChannelBackwardOperands) -> Sequence[Tensor]:
    assert norm.ranks is not None
    standardized = _standardized(operands.x, operands.stats, norm.eps, norm.ranks)
    if not wants_dx:  # the kernels then take no collective either
        standardized = standardized._replace(pull_back=lambda g: g)
    return reference.channel_norm_backward(standardized, operands, norm.applied)


class Normalized(torch.autograd.Function):
    """One node in the autograd graph, as the kernels are, so that higher derivatives meet theirs too."""

    @staticmethod
    def forward(x: Tensor, residual: Any, weight: Any, bias: Any, stats: Tensor, norm: ChannelNorm) -> Tensor:
        assert norm.ranks is not None
        z = reference.channel_affine(_standardized(x, stats, norm.eps, norm.ranks).xhat, weight, bias, residual)
        return activate(z, norm.applied).to(norm.out_dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, residual, weight, bias, stats, ctx.norm = inputs
        kept = {"residual": residual, "y": output, None: None}[saved_for_the_residual(residual, ctx.norm)]
        ctx.save_for_backward(x, kept, weight, bias, stats)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        found = gradients(ctx.norm, ctx.needs_input_grad[0], ChannelBackwardOperands(*ctx.saved_tensors, dy=dy))  # type: ignore[misc]
        return (
            *[g if is_wanted else None for g, is_wanted in zip(found, ctx.needs_input_grad, strict=False)],
            None,
            None,
        )

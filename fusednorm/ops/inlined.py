"""The norms as maths for a compiler, which fuses their neighbours into them as it cannot with a custom op.

They keep the two-float mean and the range, and have no more sweeps that must be kernels of their own than torch's
decompositions have.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels.contracts import GROW, LEAST_VARIANCE, MOST_SQUARES, SHRINK
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import reference

Dims = tuple[int, ...]


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod([x.shape[dim] for dim in dims])


def _row_pivot(x: Tensor, dims: Dims) -> Tensor:
    """A rough mean. Reading one element instead would keep whatever computes x out of the row's kernel."""
    return (x * (1 / _count(x, dims))).sum(dims, True)


def _channel_pivot(x: Tensor, dims: Dims) -> Tensor:
    """The median of three elements, since a mean would take a sweep of its own and one element may be an outlier."""

    def element(share: int) -> Tensor:
        values = x
        for dim in dims:
            values = values.narrow(dim, x.shape[dim] * share // 4, 1)
        return values

    a, b, c = element(1), element(2), element(3)
    return a.minimum(b).maximum(a.maximum(b).minimum(c))


def _measure(x: Tensor, pivot: Tensor | None, dims: Dims, eps: float, scales: bool) -> tuple[Any, Tensor, Tensor]:
    """The mean's distance from the pivot, the variance and rstd. With no pivot, x is not centred."""
    # The pivot comes first: Inductor fuses the next sweep into this one only if its last read of x is the whole one.
    d = x if pivot is None else -pivot + x
    variance, shift = ((d * d).mean(dims, True), None) if pivot is None else torch.var_mean(d, dims, False, True)
    rstd = (variance + eps).rsqrt()
    # No branch on values is possible, so the scaled sums are always taken, in the same sweep.
    unfit = {SHRINK: ~(variance < MOST_SQUARES), GROW: variance + eps < LEAST_VARIANCE}
    for scale in (SHRINK, GROW)[: scales * (1 + (eps < LEAST_VARIANCE))]:
        scaled = (d * scale).square().mean(dims, True)
        scaled = scaled if shift is None else (scaled - (shift * scale).square()).clamp(min=0)
        rstd = torch.where(unfit[scale], (scaled + eps * scale * scale).rsqrt() * scale, rstd)
        variance = torch.where(unfit[scale], scaled / scale / scale, variance)
    return shift, variance, rstd


def _kept(values: Tensor) -> Tensor:
    """The same values, as a reduction. AOTAutograd saves one, but would make anything cheaper again from x."""
    return values.expand(5, *values.shape).amax(0)


def _standardized(x: Tensor, hi: Tensor | None, lo: Tensor | None, rstd: Tensor) -> Tensor:
    return (x if hi is None or lo is None else (x - hi) - lo) * rstd


def _summed(values: Tensor, dims: Dims) -> Tensor:
    return values.sum(dims, True) if dims else values


class _Affine(torch.autograd.Function):
    """x̂ * weight + bias, where the statistics are those of x over `dims`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, hi: Any, lo: Any, rstd: Tensor, dims: Dims) -> Tensor:
        ctx.save_for_backward(x, weight, hi, lo, rstd)
        ctx.dims, ctx.shapes = dims, [None if parameter is None else parameter.shape for parameter in (weight, bias)]
        return reference.row_affine(_standardized(x, hi, lo, rstd), weight, bias, 0.0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, hi, lo, rstd = ctx.saved_tensors
        xhat, gain = _standardized(x, hi, lo, rstd), 1.0 if weight is None else weight
        shapes = [shape for shape in ctx.shapes if shape is not None]
        shared = tuple(d for d in ctx.dims if all(len(shape) < -d or shape[d] == 1 for shape in shapes))
        g, count = dy * gain, _count(x, ctx.dims)
        products, total = _summed(dy * xhat, shared), _summed(dy, shared)
        if shared:  # the parameters do not vary there, so one pair of sums serves them and dx
            others = tuple(d for d in ctx.dims if d not in shared)
            slope, constant = _summed(products * gain, others), _summed(total * gain, others)
        else:  # given a second use, Inductor would store `dy * xhat` in float32
            slope, constant = _summed(g * xhat, ctx.dims), _summed(g, ctx.dims)
        dx = g - xhat * (slope / count)
        if shared and hi is not None:  # x̂ should sum to 0, and its rounding would count as often as dy has a mean
            products = products - total * (_summed(xhat, ctx.dims) / count)
        dweight, dbias = (
            None if shape is None else sums.sum_to_size(shape)
            for sums, shape in zip((products, total), ctx.shapes, strict=True)
        )
        return (dx if hi is None else dx - constant / count) * rstd, dweight, dbias, None, None, None, None


def _normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dims: Dims, eps: float, find_pivot: Any
) -> tuple[Tensor, reference.Moments]:
    """`dims` count from the end."""
    wide = x.to(accumulator(x.dtype))
    pivot = find_pivot and find_pivot(wide.detach(), dims)
    shift, variance, rstd = _measure(wide.detach(), pivot, dims, eps, x.dtype in (torch.float32, torch.bfloat16))
    hi = None if pivot is None else _kept(pivot + shift)
    lo = None if pivot is None else _kept((pivot - hi) + shift)
    weight, bias = (None if parameter is None else parameter.to(wide.dtype) for parameter in (weight, bias))
    z = _Affine.apply(wide, weight, bias, hi, lo, rstd, dims)
    return z, reference.Moments(variance if hi is None else hi, variance, _count(x, dims))


def row_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, formula: reference.RowFormula
) -> Tensor:
    if weight is not None and formula.weight_offset:
        weight = weight.to(accumulator(x.dtype)) + formula.weight_offset
    dims = tuple(range(-formula.rank, 0))
    z, _ = _normalized(x, weight, bias, dims, formula.eps, _row_pivot if formula.center else None)
    return reference.row_activation(z, gate, formula.activation)


def channel_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, reference.Moments]:
    """By groups, or (`groups` is 0) by the batch."""
    channels = (groups, x.shape[1] // groups) if groups else (x.shape[1],)
    weight, bias = (None if p is None else p.view(*channels, *[1] * (x.dim() - 2)) for p in (weight, bias))
    dims = tuple(range(1 - x.dim(), 0)) if groups else (-x.dim(), *range(2 - x.dim(), 0))
    z, moments = _normalized(x.unflatten(1, channels), weight, bias, dims, eps, _channel_pivot)
    return z.flatten(1, len(channels)), moments

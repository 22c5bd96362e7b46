"""The row norms as maths for a compiler, which fuses their neighbours into them as it cannot with a custom op.

They keep the two-float mean and the range, and have no more sweeps that must be kernels of their own than torch's
decompositions have.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels.contracts import GROW, LEAST_VARIANCE, MOST_SQUARES, SHRINK, RowNorm
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import reference

Dims = tuple[int, ...]


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod([x.shape[dim] for dim in dims])


def _measure(x: Tensor, pivot: Tensor | None, dims: Dims, eps: float, has_float32_range: bool) -> tuple[Any, Tensor]:
    """Returns the mean's distance from the pivot, and rstd. With no pivot, x is not centred."""
    # The pivot comes first: Inductor fuses the next sweep into this one only if its last read of x is the whole one.
    d = x if pivot is None else -pivot + x
    variance, shift = ((d * d).mean(dims, True), None) if pivot is None else torch.var_mean(d, dims, False, True)
    rstd = (variance + eps).rsqrt()
    # No branch on values is possible, so the scaled sums are always taken, in the same sweep.
    rows_by_scale = {}
    if has_float32_range:
        rows_by_scale[SHRINK] = ~(variance < MOST_SQUARES)
    if has_float32_range and eps < LEAST_VARIANCE:
        rows_by_scale[GROW] = variance + eps < LEAST_VARIANCE
    for scale, rows in rows_by_scale.items():
        scaled = (d * scale).square().mean(dims, True)
        scaled = scaled if shift is None else (scaled - (shift * scale).square()).clamp(min=0)
        rstd = torch.where(rows, (scaled + eps * scale * scale).rsqrt() * scale, rstd)
    return shift, rstd


def _kept(values: Tensor) -> Tensor:
    """The same values, as a reduction. AOTAutograd saves one, but would make anything cheaper again from x."""
    return values.expand(5, *values.shape).amax(0)


def _standardized(x: Tensor, hi: Tensor | None, lo: Tensor | None, rstd: Tensor) -> Tensor:
    return (x if hi is None or lo is None else (x - hi) - lo) * rstd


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
        xhat, g, count = _standardized(x, hi, lo, rstd), dy if weight is None else dy * weight, _count(x, ctx.dims)
        # Given a second use, Inductor would store `dy * xhat` in float32.
        dx = g - xhat * ((g * xhat).sum(ctx.dims, True) / count)
        dx = dx if hi is None else dx - g.sum(ctx.dims, True) / count
        dweight, dbias = (
            None if shape is None else terms.sum_to_size(shape)
            for terms, shape in zip((dy * xhat, dy), ctx.shapes, strict=True)
        )
        return dx * rstd, dweight, dbias, None, None, None, None


def row_norm(norm: RowNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None) -> Tensor:
    dims, wide = tuple(range(-norm.rank, 0)), x.to(accumulator(x.dtype))
    weight, bias = (None if parameter is None else parameter.to(wide.dtype) for parameter in (weight, bias))
    if weight is not None and norm.weight_offset:
        weight = weight + norm.weight_offset
    # It is a rough mean. Reading one element instead would keep whatever computes x out of the row's kernel.
    pivot = (wide.detach() * (1 / _count(x, dims))).sum(dims, True) if norm.center else None
    shift, rstd = _measure(wide.detach(), pivot, dims, norm.eps, x.dtype in (torch.float32, torch.bfloat16))
    hi = None if pivot is None else _kept(pivot + shift)
    lo = None if pivot is None or hi is None else _kept((pivot - hi) + shift)
    return reference.row_activation(_Affine.apply(wide, weight, bias, hi, lo, rstd, dims), gate, norm.applied)

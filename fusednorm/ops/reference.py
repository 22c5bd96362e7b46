"""The maths in plain torch, differentiable to any order and safe under torch.func."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, ChannelBackwardOperands, RowBackwardOperands, RowNorm
from fusednorm.kernels.layout import accumulator
from fusednorm.kernels.slopes import spread_slope
from fusednorm.ops.activations import activate, through_activation


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    population: Tensor | int


class Standardized(NamedTuple):
    xhat: Tensor
    pull_back: Callable[[Tensor], Tensor]  # from the gradient of xhat to that of x
    moments: Moments
    drift: Tensor | float = 0.0  # the mean of xhat by channel, where only rounding keeps that from 0


def widened(x: Tensor) -> Tensor:
    return x.to(accumulator(x.dtype))


def centred(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """x less its mean, and that mean as hi and lo."""
    pivot = constant = x.detach()
    if x.numel():
        for dim in dims:
            pivot = pivot.narrow(dim, 0, 1)
        pivot = pivot.nan_to_num(0, 0, 0)
    else:
        pivot = constant.new_zeros(())
    hi = (pivot + (constant - pivot).mean(dims, True)).nan_to_num(0, 0, 0)
    d = x - hi
    lo = d.mean(dims, True)
    return d - lo, hi, lo


def unit_scale(size: Tensor) -> Tensor:
    """A power of two that brings deviations of this size near 1, where their squares and derivatives are in range."""
    scale = size.clamp(min=torch.finfo(size.dtype).tiny).log2().floor().neg().exp2()
    return scale.where(size.isfinite() & (size > 0), 1)


def _deviations(x: Tensor, dims: tuple[int, ...], eps: float, center: bool) -> tuple[Tensor, Tensor, Tensor]:
    """x less its mean, that mean, and the scale at which to square them."""
    d, mean = widened(x), x.new_zeros(())
    if center:
        d, hi, lo = centred(d, dims)
        mean = hi + lo
    return d, mean, unit_scale(d.detach().abs().mean(dims, True) + eps**0.5)


def _standardize(x: Tensor, dims: tuple[int, ...], eps: float, center: bool = True, floor: float = 0.0) -> Standardized:
    """A deviation below `floor` counts as that."""
    d, mean, scale = _deviations(x, dims, eps + floor**2, center)
    d = d * scale
    variance = (d * d).mean(dims, True)
    least = (scale * floor).square()
    rstd = (variance.maximum(least) if floor else variance + scale * eps * scale).rsqrt()
    xhat = d * rstd

    def pull_back(g: Tensor) -> Tensor:
        slope = (g * xhat).mean(dims, True)
        slope = slope.masked_fill(variance < least, 0) if floor else slope
        return ((g - g.mean(dims, True) if center else g) - xhat * slope) * rstd * scale

    count = math.prod([x.shape[dim] for dim in dims])
    return Standardized(xhat, pull_back, Moments(mean, variance / scale / scale, count))


def _safe_sqrt(variance: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as for torch.std."""
    is_zero = variance == 0
    return variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _squares(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x less its mean, that mean, and m2 with its scale."""
    d, mean, scale = _deviations(x, dims, 0.0, True)
    return d, mean, (d * scale).square().sum(dims, True), scale


def moments(x: Tensor, dims: tuple[int, ...], correction: float, root: bool, keepdim: bool) -> tuple[Tensor, Tensor]:
    _, mean, m2, scale = _squares(x, dims)
    variance = m2 / max(math.prod([x.shape[dim] for dim in dims]) - correction, 0)
    spread, mean = ((_safe_sqrt(variance) if root else variance / scale) / scale).to(x.dtype), mean.to(x.dtype)
    return (spread, mean) if keepdim else (spread.squeeze(dims), mean.squeeze(dims))


def moments_backward(
    x: Tensor, dims: tuple[int, ...], correction: float, root: bool, dspread: Tensor | None, dmean: Tensor | None
) -> Tensor:
    d, mean, m2, scale = _squares(x, dims)
    dx, count = torch.zeros_like(d), math.prod([x.shape[dim] for dim in dims])
    if dspread is not None:
        dx = d * spread_slope(widened(dspread).reshape(mean.shape), m2, scale, count - correction, root)
    if dmean is not None:
        dx = dx + widened(dmean).reshape(mean.shape) / count
    return dx.to(x.dtype)


def _scaled(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    if weight is None:
        return values
    # Inductor would remove an added 0, and leave the sum's mark for recomputing on the weight, which it cannot make.
    return values * (weight.to(values.dtype) + offset if offset else weight.to(values.dtype))


def row_affine(xhat: Tensor, weight: Tensor | None, bias: Tensor | None, weight_offset: float) -> Tensor:
    z = _scaled(xhat, weight, weight_offset)
    return z if bias is None else z + bias.to(z.dtype)


def row_activation(z: Tensor, gate: Tensor | None, activation: Activation) -> Tensor:
    return activate(z, activation) if gate is None else z * activate(gate.to(z.dtype), activation)


def _standardize_rows(x: Tensor, norm: RowNorm) -> Standardized:
    floor = 1 / norm.largest_rstd if norm.least_length else 0.0
    return _standardize(x, tuple(range(-norm.rank, 0)), norm.eps, norm.center, floor)


def row_norm(norm: RowNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None) -> Tensor:
    xhat = _standardize_rows(x, norm).xhat
    return row_activation(row_affine(xhat, weight, bias, norm.weight_offset), gate, norm.applied)


def row_norm_backward(norm: RowNorm, operands: RowBackwardOperands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dx, dweight, dbias and dgate, in the precision of the accumulator."""
    x, weight, bias, gate, _, dy, _ = operands
    weight_offset, activation = norm.weight_offset, norm.applied
    xhat, pull_back, *_ = _standardize_rows(x, norm)
    g, dgate = dy.to(xhat.dtype), None
    if gate is not None:
        dgate = through_activation(g * row_affine(xhat, weight, bias, weight_offset), gate.to(g.dtype), activation)
        g = row_activation(g, gate, activation)
    elif activation.name is not None:
        g = through_activation(g, row_affine(xhat, weight, bias, weight_offset), activation)
    dx = pull_back(_scaled(g, weight, weight_offset))
    return dx, (g * xhat).sum_to_size(norm.parameter_shape), g.sum_to_size(norm.parameter_shape), dgate


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(accumulator(like.dtype)).reshape(like.shape[1], *[1] * (like.dim() - 2))


def standardize_channels(x: Tensor, groups: int, eps: float, frozen: tuple[Tensor, Tensor] | None) -> Standardized:
    """By a `frozen` mean and variance, by groups, or (`groups` is 0) by the batch."""
    if frozen is not None:
        mean, variance = by_channel(frozen[0], x), by_channel(frozen[1], x)
        rstd = (variance + eps).rsqrt()
        return Standardized((widened(x) - mean) * rstd, lambda g: g * rstd, Moments(mean, variance, 0))
    if not groups:
        by_batch = _standardize(x, (0, *range(2, x.dim())), eps)
        return by_batch._replace(drift=by_batch.xhat.detach().mean((0, *range(2, x.dim())), True).nan_to_num(0))
    shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    grouped = _standardize(x.reshape(shape), tuple(range(2, x.dim() + 1)), eps)
    drift = grouped.xhat.detach().mean(tuple(range(2, x.dim() + 1)), True).expand(*shape[:3], *[1] * (x.dim() - 2))
    return grouped._replace(
        xhat=grouped.xhat.reshape(x.shape),
        pull_back=lambda g: grouped.pull_back(g.reshape(shape)).reshape(x.shape),
        drift=drift.flatten(1, 2).nan_to_num(0),
    )


def channel_affine(xhat: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    z = xhat if weight is None else xhat * by_channel(weight, xhat)
    z = z if bias is None else z + by_channel(bias, xhat)
    return z if residual is None else z + residual.to(z.dtype)


def channel_norm_backward(
    standardized: Standardized, operands: ChannelBackwardOperands, activation: Activation
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dx, dresidual, dweight and dbias, in the precision of the accumulator."""
    residual, weight, bias, dy = operands.residual, operands.weight, operands.bias, operands.dy
    xhat, pull_back, _, drift = standardized
    g, dims = dy.to(xhat.dtype), (0, *range(2, dy.dim()))
    if activation.name is not None:
        is_the_result = activation.name == "relu" and residual is not None
        g = through_activation(
            g, cast(Tensor, residual) if is_the_result else channel_affine(xhat, weight, bias, residual), activation
        )
    return (
        pull_back(channel_affine(g, weight, None, None)),
        g,
        (g * xhat).sum(dims) - (g * drift).sum(dims),
        g.sum(dims),
    )


def update_running(batch: Moments, mean: Tensor, var: Tensor, momentum: float, batches: Tensor | None) -> None:
    count = batch.population
    if not isinstance(count, Tensor) and count < 2:
        return
    rate = momentum if batches is None else batches.to(batch.mean.dtype).reciprocal()
    new_mean, new_var = batch.mean.detach().flatten(), (batch.variance.detach() * (count / (count - 1))).flatten()
    for buffer, value in (mean, new_mean), (var, new_var):
        if compat.transforms_active():
            # torch.func forbids in-place ops on captured tensors, but lets torch's batch_norm update them.
            twice = value.to(buffer.dtype).expand(2, -1)
            F.batch_norm(twice, buffer, buffer.clone(), training=True, momentum=float(rate))
        else:
            blended = buffer.to(value.dtype) * (1 - rate) + value * rate
            buffer.detach().copy_(blended.where(count > 1, buffer) if isinstance(count, Tensor) else blended)

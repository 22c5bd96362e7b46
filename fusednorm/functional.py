"""The norms as functions. Positional arguments are torch's; fusions are keyword-only."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ActivationName, ChannelNorm, ChannelOperands, RowNorm, RowOperands
from fusednorm.norms import normalize
from fusednorm.ops import checks
from fusednorm.ops.row_norm import modulated, moved_last

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def _hashable(shape: Sequence[int]) -> Any:
    return tuple(shape) if isinstance(shape, list) else shape


def _row_norm(
    norm: RowNorm, operands: RowOperands, dim: int | None, scale: Tensor | None, shift: Tensor | None
) -> Tensor:
    if dim is None and scale is None and shift is None:
        return normalize(norm, operands)
    op, x, gate = norm.op, operands.x, operands.gate
    checks.tensors(op, **operands._asdict(), scale=scale, shift=shift)
    if dim is not None:
        checks.is_integer(op, "dim", dim)
        (dim,) = checks.reduced_dims(op, (dim,), x.dim())
        if isinstance(norm.normalized_shape, tuple) and len(norm.normalized_shape) != 1:
            raise RuntimeError(f"{op}: with dim, normalized_shape must have one size, but got {norm.normalized_shape}")
        x, gate, scale, shift = (moved_last(tensor, dim, x.dim()) for tensor in (x, gate, scale, shift))
        keeps_its_place = operands.x.is_contiguous() or not x.is_contiguous()
        order = (*range(dim), x.dim() - 1, *range(dim, x.dim() - 1)) if keeps_its_place else tuple(range(x.dim()))
        norm, operands = norm._replace(order=order), operands._replace(x=x, gate=gate)
    if scale is not None or shift is not None:
        rank = len(checks.trailing_shape(op, x, norm.normalized_shape))
        for name, tensor in ("weight", operands.weight), ("bias", operands.bias), ("scale", scale), ("shift", shift):
            if tensor is not None:
                checks.parameter_shape(op, name, x, tensor.shape, rank, broadcasts=name in ("scale", "shift"))
        norm, operands = modulated(norm, operands, scale, 1.0, shift)
    y = normalize(norm, operands)
    return y if dim is None else y.movedim(-1, dim)


@compat.fx_leaf
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    dim: int | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`, with what surrounds it fused in.

        n = (input - mean) / sqrt(variance + eps) * weight + bias
        z = n * (1 + scale) + shift
        y = activation(z), or z * activation(gate)

    `input` is [..., *normalized_shape], and the mean and the biased variance are over those last dimensions. With
    `dim` they are over that one. `weight` and `bias` are `normalized_shape`, or more of the input's trailing
    dimensions, such as [heads, width]. `scale` and `shift` broadcast to the input. `gate` and the result have its
    shape. `out_dtype` overrides the result's dtype, even under autocast.

    Example:
        >>> fusednorm.functional.layer_norm(torch.tensor([[1.0, 3.0]]), (2,), eps=0.0, activation="relu")
        tensor([[0., 1.]])
    """
    norm = RowNorm(
        op="layer_norm",
        normalized_shape=_hashable(normalized_shape),
        eps=eps,
        out_dtype=out_dtype,
        activation=activation,
        negative_slope=negative_slope,
    )
    return _row_norm(norm, RowOperands(input, weight=weight, bias=bias, gate=gate), dim, scale, shift)


@compat.fx_leaf
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    dim: int | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`. Shapes and the other keywords are those of `layer_norm`.

        n = input / sqrt(mean(input²) + eps) * (weight + weight_offset)

    Gemma's `weight_offset` is 1. With no `eps`, it is torch's.

    Example:
        >>> fusednorm.functional.rms_norm(torch.tensor([[3.0, -3.0]]), (2,), torch.ones(2), weight_offset=1.0)
        tensor([[ 2., -2.]])
    """
    norm = RowNorm(
        op="rms_norm",
        normalized_shape=_hashable(normalized_shape),
        eps=cast(float, eps),
        out_dtype=out_dtype,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
    )
    return _row_norm(norm, RowOperands(input, weight=weight, gate=gate), dim, scale, shift)


@compat.fx_leaf
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(total), total)` in one kernel, where `total = input + residual` by torch's promotion.

    `input`, `residual` and both results are [..., *normalized_shape]. The other arguments are those of `layer_norm`.

    Example:
        >>> branch, stream = torch.randn(4, 8), torch.randn(4, 8)
        >>> y, total = fusednorm.functional.add_layer_norm(branch, stream, (8,))
        >>> total.equal(branch + stream)
        True
    """
    checks.is_tensor("add_layer_norm", "residual", residual)
    norm = RowNorm(op="add_layer_norm", normalized_shape=_hashable(normalized_shape), eps=eps, out_dtype=out_dtype)
    return normalize(norm, RowOperands(input, residual, weight, bias))


@compat.fx_leaf
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(total), total)` in one kernel, where `total = input + residual` by torch's promotion.

    `input`, `residual` and both results are [..., *normalized_shape]. The other arguments are those of `rms_norm`.

    Example:
        >>> branch, stream = torch.randn(4, 8), torch.randn(4, 8)
        >>> y, total = fusednorm.functional.add_rms_norm(branch, stream, (8,))
        >>> total.equal(branch + stream)
        True
    """
    checks.is_tensor("add_rms_norm", "residual", residual)
    norm = RowNorm(
        op="add_rms_norm",
        normalized_shape=_hashable(normalized_shape),
        eps=cast(float, eps),
        out_dtype=out_dtype,
        weight_offset=weight_offset,
    )
    return normalize(norm, RowOperands(input, residual, weight))


@compat.fx_leaf
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationName | None = None,
    residual: Tensor | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`, with a residual and an activation fused in.

        y = activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)

    `input`, `residual` and the result are [N, C, ...], and the other tensors [C]. In training, the mean and the
    biased variance are over all dimensions but C, and the running ones move towards the mean and the unbiased
    variance by `momentum`. Otherwise the running ones are used.

    Example:
        >>> x = torch.tensor([[0.0], [2.0]])
        >>> fusednorm.functional.batch_norm(x, None, None, training=True, activation="relu", residual=x)
        tensor([[0.0000],
                [3.0000]])
    """
    norm = ChannelNorm(
        op="batch_norm",
        eps=eps,
        from_input=training,
        momentum=momentum,
        activation=activation,
        negative_slope=negative_slope,
    )
    return normalize(norm, ChannelOperands(input, residual, weight, bias, running_mean, running_var))


@compat.fx_leaf
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, with an activation fused in.

        y = activation((input - mean) / sqrt(variance + eps) * weight + bias)

    `input` and the result are [N, C, ...], and `weight` and `bias` [C]. Each sample has a mean and a biased variance
    for each of `num_groups` runs of channels. `out_dtype` overrides the result's dtype, even under autocast.

    Example:
        >>> fusednorm.functional.group_norm(torch.tensor([[1.0, 3.0, 9.0, 5.0]]), 2, eps=0.0, activation="relu")
        tensor([[0., 1., 1., 0.]])
    """
    checks.is_integer("group_norm", "num_groups", num_groups)  # here, since 2.0 would find the plan for 2
    norm = ChannelNorm(
        op="group_norm",
        eps=eps,
        groups=num_groups,
        activation=activation,
        negative_slope=negative_slope,
        out_dtype=out_dtype,
    )
    return normalize(norm, ChannelOperands(input, None, weight, bias))


@compat.fx_leaf
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`, with an activation fused in.

        y = activation((input - mean) / sqrt(variance + eps) * weight + bias)

    `input` and the result are [N, C, ...], and the other tensors [C]. Each channel of each sample has its own mean
    and biased variance, unless `use_input_stats` is false and the running ones are used. `out_dtype` overrides the
    result's dtype.

    Example:
        >>> x = torch.tensor([[[1.0, 3.0]]])
        >>> fusednorm.functional.instance_norm(x, eps=0.0, activation="leaky_relu", negative_slope=0.5)
        tensor([[[-0.5000,  1.0000]]])
    """
    norm = ChannelNorm(
        op="instance_norm",
        eps=eps,
        from_input=use_input_stats,
        momentum=momentum,
        activation=activation,
        negative_slope=negative_slope,
        out_dtype=out_dtype,
    )
    return normalize(norm, ChannelOperands(input, None, weight, bias, running_mean, running_var))


for _function in layer_norm, rms_norm, batch_norm, group_norm, instance_norm:
    compat.script_like(_function, getattr(torch.nn.functional, _function.__name__))

"""The norms as functions. Positional arguments are torch's; fusions are keyword-only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ActivationName
from fusednorm.ops import checks
from fusednorm.ops.batch_norm import batch_norm as _batch_norm
from fusednorm.ops.group_norm import group_norm as _group_norm
from fusednorm.ops.instance_norm import instance_norm as _instance_norm
from fusednorm.ops.row_norm import NO_EXTRAS, Extras, modulated, moved_last
from fusednorm.ops.row_norm import row_norm as _row_norm

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def _hashable(shape: Sequence[int]) -> Sequence[int]:
    return tuple(shape) if isinstance(shape, list) else shape


def _with_fusions(
    op: str, x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None,
    eps: float | None, weight_offset: float, out_dtype: torch.dtype | None, dim: int | None,
    scale: Tensor | None, shift: Tensor | None, gate: Tensor | None, activation: str | None, negative_slope: float,
) -> Tensor:  # fmt: skip
    checks.tensors(op, x, weight=weight, bias=bias, scale=scale, shift=shift, gate=gate)
    modulates = scale is not None or shift is not None
    order: tuple[int, ...] = ()
    if dim is not None:
        checks.is_integer(op, "dim", dim)
        (dim,) = checks.reduced_dims(op, (dim,), x.dim())
        if isinstance(normalized_shape, tuple | list) and len(normalized_shape) != 1:
            raise RuntimeError(f"{op}: with dim, normalized_shape must have one size, but got {normalized_shape}")
        x, gate, scale, shift = (moved_last(tensor, dim, x.dim()) for tensor in (x, gate, scale, shift))
        order = () if x.is_contiguous() else (*range(dim), x.dim() - 1, *range(dim, x.dim() - 1))
    if modulates:
        rank = len(checks.trailing_shape(op, x, normalized_shape))
        for name, tensor in ("weight", weight), ("bias", bias), ("scale", scale), ("shift", shift):
            if tensor is not None:
                checks.parameter_shape(op, name, x, tensor.shape, rank, broadcasts=name in ("scale", "shift"))
        weight, weight_offset, bias = modulated(weight, weight_offset, bias, scale, 1.0, shift)
    options = (
        op,
        _hashable(normalized_shape),
        eps,
        weight_offset,
        out_dtype,
        Extras(activation, negative_slope, modulates, order),
    )
    y, _, _ = _row_norm(options, x, None, weight, bias, gate)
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
    op = "layer_norm"
    if dim is None and scale is None and shift is None and activation is None:
        y, _, _ = _row_norm(
            (op, _hashable(normalized_shape), eps, 0.0, out_dtype, NO_EXTRAS), input, None, weight, bias, gate
        )
        return y
    return _with_fusions(
        op,
        input,
        normalized_shape,
        weight,
        bias,
        eps,
        0.0,
        out_dtype,
        dim,
        scale,
        shift,
        gate,
        activation,
        negative_slope,
    )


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
    op = "rms_norm"
    if dim is None and scale is None and shift is None and activation is None:
        options = (op, _hashable(normalized_shape), eps, weight_offset, out_dtype, NO_EXTRAS)
        y, _, _ = _row_norm(options, input, None, weight, None, gate)
        return y
    return _with_fusions(
        op,
        input,
        normalized_shape,
        weight,
        None,
        eps,
        weight_offset,
        out_dtype,
        dim,
        scale,
        shift,
        gate,
        activation,
        negative_slope,
    )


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
    options = ("add_layer_norm", _hashable(normalized_shape), eps, 0.0, out_dtype, NO_EXTRAS)
    y, total, _ = _row_norm(options, input, residual, weight, bias, None)
    return y, total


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
    options = ("add_rms_norm", _hashable(normalized_shape), eps, weight_offset, out_dtype, NO_EXTRAS)
    y, total, _ = _row_norm(options, input, residual, weight, None, None)
    return y, total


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
    options = (training, momentum, eps, activation, negative_slope, None)
    y, _ = _batch_norm(options, input, residual, weight, bias, running_mean, running_var, None)
    return y


@compat.fx_leaf
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, with an activation fused in.

        y = activation((input - mean) / sqrt(variance + eps) * weight + bias)

    `input` and the result are [N, C, ...], and `weight` and `bias` [C]. Each sample has a mean and a biased variance
    for each of `num_groups` runs of channels.

    Example:
        >>> fusednorm.functional.group_norm(torch.tensor([[1.0, 3.0, 9.0, 5.0]]), 2, eps=0.0, activation="relu")
        tensor([[0., 1., 1., 0.]])
    """
    checks.is_integer("group_norm", "num_groups", num_groups)  # here, since 2.0 would find the plan for 2
    y, _ = _group_norm((num_groups, eps, activation, negative_slope), input, None, weight, bias)
    return y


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
    activation: ActivationName | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`, with an activation fused in.

        y = activation((input - mean) / sqrt(variance + eps) * weight + bias)

    `input` and the result are [N, C, ...], and the other tensors [C]. Each channel of each sample has its own mean
    and biased variance, unless `use_input_stats` is false and the running ones are used.

    Example:
        >>> x = torch.tensor([[[1.0, 3.0]]])
        >>> fusednorm.functional.instance_norm(x, eps=0.0, activation="leaky_relu", negative_slope=0.5)
        tensor([[[-0.5000,  1.0000]]])
    """
    options = (use_input_stats, momentum, eps, activation, negative_slope)
    y, _ = _instance_norm(options, input, None, weight, bias, running_mean, running_var)
    return y


for _function in layer_norm, rms_norm, batch_norm, group_norm, instance_norm:
    compat.script_like(_function, getattr(torch.nn.functional, _function.__name__))

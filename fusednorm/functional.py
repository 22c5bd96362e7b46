"""The norms as functions. Positional arguments are torch's; fusions are keyword-only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.ops import checks
from fusednorm.ops.batch_norm import batch_norm as _batch_norm
from fusednorm.ops.group_norm import group_norm as _group_norm
from fusednorm.ops.rows import row_norm as _row_norm

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "layer_norm", "rms_norm"]


def _hashable(shape: Sequence[int]) -> Sequence[int]:
    return tuple(shape) if isinstance(shape, list) else shape


@compat.fx_leaf
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`. `out_dtype` overrides the result's dtype, even under autocast."""
    y, _, _ = _row_norm(("layer_norm", _hashable(normalized_shape), eps, 0.0, out_dtype), input, None, weight, bias)
    return y


@compat.fx_leaf
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, scaling by `weight + weight_offset` (1 for Gemma)."""
    options = ("rms_norm", _hashable(normalized_shape), eps, weight_offset, out_dtype)
    y, _, _ = _row_norm(options, input, None, weight, None)
    return y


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
    """`(layer_norm(total), total)` in one kernel, where `total = input + residual` by torch's promotion."""
    checks.is_tensor("add_layer_norm", "residual", residual)
    options = ("add_layer_norm", _hashable(normalized_shape), eps, 0.0, out_dtype)
    y, total, _ = _row_norm(options, input, residual, weight, bias)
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
    """`(rms_norm(total), total)` in one kernel, where `total = input + residual` by torch's promotion."""
    checks.is_tensor("add_rms_norm", "residual", residual)
    options = ("add_rms_norm", _hashable(normalized_shape), eps, weight_offset, out_dtype)
    y, total, _ = _row_norm(options, input, residual, weight, None)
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
    activation: str | None = None,
    residual: Tensor | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(batch_norm(input) + residual)`; otherwise as torch's."""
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
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(group_norm(input))`; otherwise as torch's."""
    checks.is_integer("group_norm", "num_groups", num_groups)  # here, since 2.0 would find the plan for 2
    y, _ = _group_norm((num_groups, eps, activation, negative_slope), input, weight, bias)
    return y


for _function in layer_norm, rms_norm, batch_norm, group_norm:
    compat.script_like(_function, getattr(torch.nn.functional, _function.__name__))

"""The norms as functions. Positional arguments are torch's; fusions are keyword-only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusednorm import norms, routing
from fusednorm.ops import checks

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "layer_norm", "rms_norm"]


@routing.fx_leaf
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
    return norms.row_norm("layer_norm", input, None, normalized_shape, weight, bias, eps, 0.0, out_dtype)[0]


@routing.fx_leaf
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
    return norms.row_norm("rms_norm", input, None, normalized_shape, weight, None, eps, weight_offset, out_dtype)[0]


@routing.fx_leaf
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
    return norms.row_norm("add_layer_norm", input, residual, normalized_shape, weight, bias, eps, 0.0, out_dtype)


@routing.fx_leaf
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
    return norms.row_norm(
        "add_rms_norm", input, residual, normalized_shape, weight, None, eps, weight_offset, out_dtype
    )


@routing.fx_leaf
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
) -> Tensor:
    """`activation(batch_norm(input) + residual)`, with "relu", "silu" or "gelu"; otherwise as torch's."""
    return norms.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps, activation, residual
    )


@routing.fx_leaf
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(group_norm(input))`, with "relu", "silu" or "gelu"; otherwise as torch's."""
    return norms.group_norm(input, num_groups, weight, bias, eps, activation)


for _function in layer_norm, rms_norm, batch_norm, group_norm:
    routing.script_like(_function, getattr(torch.nn.functional, _function.__name__))

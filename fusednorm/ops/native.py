"""The same calls made of torch's own operators, for exported graphs, other devices and tensor subclasses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.kernels.contracts import Activation
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import reference
from fusednorm.ops.activations import activate


def autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What torch returns from an op that CUDA autocast runs in float32. The kernel widens as it loads."""
    return accumulator(dtype) if x.is_cuda and torch.is_autocast_enabled("cuda") else dtype


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else _as(tensor, dtype)


def _as(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def _is_mixed(x: Tensor, *others: Tensor | None) -> bool:
    """Whether torch may refuse this mix of dtypes, which fusednorm accepts."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return False  # torch names the fault
    if compat.any_autocast_enabled():
        return False  # autocast decides
    return any(isinstance(other, Tensor) and other.dtype != x.dtype for other in others)


def _row_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: Any, center: bool
) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps) if center else F.rms_norm(x, shape, weight, eps)


def row_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float | None,
    center: bool,
    weight_offset: float,
    activation: Activation,
    out_dtype: torch.dtype | None,
) -> Tensor:
    wide = accumulator(x.dtype)
    if (
        gate is not None
        or (bias is not None and not center)
        or any(p is not None and p.dim() != len(shape) for p in (weight, bias))
    ):
        xhat = _row_norm(_as(x, wide), shape, None, None, eps, center)
        y = reference.row_activation(reference.row_affine(xhat, weight, bias, weight_offset), gate, activation)
        return _as(y, out_dtype or (x.dtype if gate is None else torch.promote_types(x.dtype, gate.dtype)))
    if weight is not None and weight_offset:
        weight = _as(weight, wide) + weight_offset
    if _is_mixed(x, weight, bias) or (out_dtype is not None and out_dtype.itemsize > x.dtype.itemsize):
        out_dtype = out_dtype or x.dtype
        x, weight, bias = _as(x, wide), _cast(weight, wide), _cast(bias, wide)
    return _as(activate(_row_norm(x, shape, weight, bias, eps, center), activation), out_dtype)


def batch_norm(
    x: Tensor,
    buffers: Sequence[Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activation,
    residual: Tensor | None,
    operator: Callable[..., Tensor] = F.batch_norm,
) -> Tensor:
    """Also InstanceNorm, whose `operator` takes the same arguments."""
    mean, var = buffers
    if _is_mixed(x, weight, bias, mean, var):
        wide = accumulator(x.dtype)
        mean, var, weight, bias = (_cast(tensor, wide) for tensor in (mean, var, weight, bias))
    y = operator(x, mean, var, weight, bias, training, momentum, eps)
    for buffer, updated in zip(buffers, (mean, var), strict=True):
        if training and buffer is not None and updated is not None and updated is not buffer:
            buffer.copy_(updated)
    return activate(y if residual is None else y + residual, activation)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float,
    activation: Activation, residual: Tensor | None,
) -> Tensor:  # fmt: skip
    if not _is_mixed(x, weight, bias):
        y = F.group_norm(x, groups, weight, bias, eps)
        return activate(y if residual is None else y + residual, activation)
    wide = accumulator(x.dtype)
    y = group_norm(_as(x, wide), groups, _cast(weight, wide), _cast(bias, wide), eps, activation, residual)
    return _as(y, x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))

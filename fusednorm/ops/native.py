"""The same calls made of torch's own operators, for exported graphs, other devices and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands, RowNorm, RowOperands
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


def _row_operator(norm: RowNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if norm.least_length:
        y = F.normalize(x, dim=-1, eps=norm.least_length) * x.shape[-1] ** 0.5
        return reference.row_affine(y, weight, bias, 0.0)
    if norm.center:
        return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)
    return F.rms_norm(x, norm.normalized_shape, weight, norm.eps)


def row_norm(norm: RowNorm, operands: RowOperands) -> Tensor:
    """Returns y. The caller has added any residual to x already."""
    (x, _, weight, bias, gate), out_dtype, wide = operands, norm.out_dtype, accumulator(operands.x.dtype)
    activation = norm.applied
    has_more_dims = any(p is not None and p.dim() != len(norm.normalized_shape) for p in (weight, bias))
    if gate is not None or (bias is not None and not norm.center) or has_more_dims:
        xhat = _row_operator(norm, _as(x, wide), None, None)
        y = reference.row_activation(reference.row_affine(xhat, weight, bias, norm.weight_offset), gate, activation)
        return _as(y, out_dtype or (x.dtype if gate is None else torch.promote_types(x.dtype, gate.dtype)))
    if weight is not None and norm.weight_offset:
        weight = _as(weight, wide) + norm.weight_offset
    if _is_mixed(x, weight, bias) or (out_dtype is not None and out_dtype.itemsize > x.dtype.itemsize):
        out_dtype = out_dtype or x.dtype
        x, weight, bias = _as(x, wide), _cast(weight, wide), _cast(bias, wide)
    return _as(activate(_row_operator(norm, x, weight, bias), activation), out_dtype)


def channel_norm(norm: ChannelNorm, operands: ChannelOperands) -> Tensor:
    x, residual, weight, bias, mean, var, batches = operands
    if norm.out_dtype not in (None, x.dtype) and x.is_floating_point():  # the result is then rounded only once
        x = _as(x, accumulator(x.dtype))
    if is_mixed := _is_mixed(x, weight, bias, mean, var):
        wide = accumulator(x.dtype)
        mean, var, weight, bias = (_cast(tensor, wide) for tensor in (mean, var, weight, bias))
    if norm.op == "group_norm":
        y = F.group_norm(_as(x, wide if is_mixed else None), norm.groups, weight, bias, norm.eps)
        y = _as(y, x.dtype if is_mixed else None)
    else:
        operator = F.batch_norm if norm.op == "batch_norm" else F.instance_norm
        rate: Any = norm.momentum if batches is None else 1 / float(batches)
        y = operator(x, mean, var, weight, bias, norm.from_input, rate, norm.eps)
    for buffer, updated in (operands.running_mean, mean), (operands.running_var, var):
        if norm.from_input and buffer is not None and updated is not None and updated is not buffer:
            buffer.copy_(updated)
    return _as(activate(y if residual is None else y + residual, norm.applied), norm.out_dtype)

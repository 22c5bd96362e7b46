"""Argument checks, with torch's exception types. Kernels trust whatever passes here."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels import ACTIVATIONS

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NUMBERS = (float, int, Real, torch.SymFloat, torch.SymInt)


def is_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(value).__name__}")


def operands(op: str, x: Tensor, shape: tuple[int, ...], **companions: Tensor | None) -> None:
    """A float input; and parameters, buffers or a residual of any float dtype, on its device, of this shape."""
    if x.dtype not in FLOATS:
        raise NotImplementedError(f"{op}: input must be float16, bfloat16, float32 or float64, but got {x.dtype}")
    device = x.device
    for name, tensor in companions.items():
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise RuntimeError(f"{op}: {name} must have shape {list(shape)}, but got {list(tensor.shape)}")
        if tensor.dtype not in FLOATS:
            raise RuntimeError(f"{op}: {name} must have a floating-point dtype, but got {tensor.dtype}")
        if tensor.device != device:
            raise RuntimeError(f"{op}: {name} is on {tensor.device}, but input is on {device}")


def number(op: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not (isinstance(value, _NUMBERS) or (isinstance(value, Tensor) and value.dim() == 0)):
        raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    return float(value)


def epsilon(op: str, eps: object) -> float:
    value = number(op, "eps", eps)
    if not value >= 0:
        raise ValueError(f"{op}: eps must be non-negative, but got {eps}")
    return value


def activation(op: str, name: object) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"{op}: activation must be 'relu', 'silu', 'gelu' or None, but got {name!r}")


def out_dtype(op: str, dtype: object) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{op}: out_dtype must be torch.float16, bfloat16, float32 or float64, but got {dtype!r}")


def trailing_shape(op: str, x: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(normalized_shape, tuple | list):
        raise TypeError(f"{op}: normalized_shape must be a tuple of ints, not {type(normalized_shape).__name__}")
    if not normalized_shape:
        raise RuntimeError(f"{op}: normalized_shape must have at least one dimension")
    shape = x.shape[-len(normalized_shape) :]
    if shape != tuple(normalized_shape):
        error = ValueError if op.endswith("rms_norm") and len(shape) < len(normalized_shape) else RuntimeError
        raise error(f"{op}: input of shape {list(x.shape)} must end in normalized_shape {list(normalized_shape)}")
    return shape


def several_values(op: str, x: Tensor, channels: int) -> None:
    if channels and x.numel() == channels:
        raise ValueError(f"{op}: Expected more than 1 value per channel when training, got input size {x.shape}")


def running_statistics(mean: Tensor | None, var: Tensor | None, training: bool) -> None:
    for name, buffer in ("running_mean", mean), ("running_var", var):
        if buffer is None:
            if not training:
                raise RuntimeError(f"batch_norm: {name} must be defined in evaluation mode")
            continue
        if buffer.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"batch_norm: not differentiable with respect to {name}, which requires grad")
        if training and buffer.stride() == (0,) and buffer.numel() > 1:
            raise RuntimeError(f"batch_norm: {name} cannot be updated, as its elements share one memory location")
    if (mean is None) != (var is None):
        raise ValueError("batch_norm: running_mean and running_var must either both be None or neither be None")


def groups(x: Tensor, num_groups: int) -> None:
    if x.dim() < 2:
        raise RuntimeError(f"group_norm: input must have at least 2 dimensions, but got {x.dim()}")
    if not isinstance(num_groups, int | torch.SymInt) and not hasattr(num_groups, "__index__"):
        raise TypeError(f"group_norm: num_groups must be an int, not {type(num_groups).__name__}")
    if num_groups <= 0 or x.shape[1] % num_groups:
        raise RuntimeError(
            f"group_norm: num_groups must be positive and divide the input's {x.shape[1]} channels, "
            f"but got {num_groups}"
        )
    several_values("group_norm", x, num_groups)

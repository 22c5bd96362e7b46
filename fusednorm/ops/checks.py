"""Argument checks, with torch's exception types. Kernels trust whatever passes here."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ACTIVATIONS, Activation
from fusednorm.kernels.layout import accumulator

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PUBLIC_NAMES = {"x": "input", "batches": "num_batches_tracked"}
_NUMBERS = (float, int, Real, torch.SymFloat, torch.SymInt)


def is_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(value).__name__}")


def is_integer(op: str, name: str, value: object) -> None:
    if not isinstance(value, int | torch.SymInt) and not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be an int, not {type(value).__name__}")


def tensors(op: str, **operands: Tensor | None) -> None:
    """What holds on every path. All but `x` may be None."""
    for field, value in operands.items():
        name = _PUBLIC_NAMES.get(field, field)
        if value is not None or field == "x":
            is_tensor(op, name, value)
        if value is not None and value.is_quantized:
            raise NotImplementedError(
                f"{op}: {name} is quantised. Call fusednorm.revert(model) before quantising, so that torch "
                "recognises its norms; or dequantise the tensor"
            )


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as an empty one is
        return tensor.nbytes
    strides = tensor.stride()
    last_element = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return (last_element + 1) * tensor.itemsize


def memory(operands: Any) -> None:
    """Sharding and offloading libraries shrink a tensor's storage, and leave its shape."""
    if compat.is_jit_tracing():  # which would record the sizes read here
        return
    for name, value in zip(operands._fields, operands, strict=True):
        if isinstance(value, Tensor) and (tensor := compat.with_memory(value)) is not None and tensor.numel():
            held, needed = tensor.untyped_storage().nbytes(), tensor.storage_offset() * tensor.itemsize + extent(tensor)
            if held < needed:
                raise RuntimeError(
                    f"fusednorm: {_PUBLIC_NAMES.get(name, name)} needs {needed} bytes, but its storage holds {held}. "
                    "It was probably released by sharding or offloading, which must restore it before the norm's "
                    "forward and backward"
                )


def saved(op: str, x: Tensor, shape: Sequence[int], stats: Tensor | None, stats_shape: tuple[int, ...]) -> None:
    """`.data` may have been assigned since forward, or a hook may have returned something else."""
    if x.shape != shape:
        raise RuntimeError(f"{op}: input had shape {list(shape)} in forward, but now has {list(x.shape)}")
    if stats is not None and (x.dtype not in FLOATS or (stats.dtype, stats.device) != (accumulator(x.dtype), x.device)):
        raise RuntimeError(
            f"{op}: input is now {x.dtype} on {x.device}, but its saved statistics are {stats.dtype} on {stats.device}"
        )
    operands(op, x, stats_shape, statistics=stats)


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


def activation(op: str, name: str | None, negative_slope: object) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"{op}: activation must be one of {', '.join(map(repr, ACTIVATIONS))}, but got {name!r}")
    return Activation(name, number(op, "negative_slope", negative_slope) if name == "leaky_relu" else 0.0)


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


def parameter_shape(op: str, name: str, x: Tensor, shape: Sequence[int], rank: int, broadcasts: bool) -> None:
    """The normalised dimensions, after any number of the input's others; with `broadcasts`, any of these may be 1."""
    sizes = zip(reversed(shape), reversed(x.shape), strict=False)
    fits = all(own == size or (broadcasts and own == 1) for own, size in sizes)
    if not fits or len(shape) > x.dim() or (len(shape) < rank and not broadcasts):
        expected = f"broadcast to {list(x.shape)}" if broadcasts else f"have shape {list(x.shape[-rank:])}"
        raise RuntimeError(f"{op}: {name} must {expected}, but got {list(shape)}")


def several_values(op: str, x: Tensor, channels: int) -> None:
    if channels and compat.guard_or_false(x.numel() == channels):
        raise ValueError(f"{op}: Expected more than 1 value per channel when training, got input size {x.shape}")


def running_statistics(op: str, mean: Tensor | None, var: Tensor | None, training: bool) -> None:
    for name, buffer in ("running_mean", mean), ("running_var", var):
        if buffer is None:
            if not training:
                raise RuntimeError(f"{op}: {name} must be defined in evaluation mode")
            continue
        if buffer.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{op}: not differentiable with respect to {name}, which requires grad")
        if training and buffer.stride() == (0,) and buffer.numel() > 1:
            raise RuntimeError(f"{op}: {name} cannot be updated, as its elements share one memory location")
    if (mean is None) != (var is None):
        raise ValueError(f"{op}: running_mean and running_var must either both be None or neither be None")


def groups(x: Tensor, num_groups: int) -> None:
    if x.dim() < 2:
        raise RuntimeError(f"group_norm: input must have at least 2 dimensions, but got {x.dim()}")
    if num_groups <= 0 or x.shape[1] % num_groups:
        raise RuntimeError(
            f"group_norm: num_groups must be positive and divide the input's {x.shape[1]} channels, "
            f"but got {num_groups}"
        )
    several_values("group_norm", x, num_groups)


def reduced_dims(op: str, listed: tuple[int, ...], rank: int) -> tuple[int, ...]:
    dims, bound = [], max(rank, 1)
    for entry in listed:
        index = operator.index(entry)
        if not -bound <= index < bound:
            raise IndexError(f"{op}: dim must be in the range [{-bound}, {bound - 1}], but got {index}")
        if index % bound in dims:
            raise RuntimeError(f"{op}: dim {index % bound} appears multiple times in the list of dims")
        dims.append(index % bound)
    return tuple(sorted(dims)) if dims and rank else tuple(range(rank))

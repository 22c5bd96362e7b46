"""Describes a tensor's memory to the kernels, so that dense tensors need no copy and no view."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Bounded, so that ever-changing batch sizes do not grow memory.
SHAPES_CACHED = 256


class ChannelView(NamedTuple):
    """Memory read as a contiguous [samples, outer, channels, inner] array.

    One statistic covers `outer`, `inner` and `pool` adjacent channels of one sample. NCHW BatchNorm
    is (1, N, C, HW), channels_last is (1, NHW, C, 1), and GroupNorm keeps N as `samples`.
    """

    samples: int
    outer: int
    channels: int
    inner: int
    pool: int = 1

    @property
    def slots(self) -> int:
        return self.samples * self.channels

    @property
    def numel(self) -> int:
        return self.samples * self.outer * self.channels * self.inner


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def new_like(dense: Tensor, dtype: torch.dtype) -> Tensor:
    # Parsing the keyword is a good part of a small allocation's cost.
    return torch.empty_like(dense) if dense.dtype is dtype else torch.empty_like(dense, dtype=dtype)


def packed(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def laid_out_like(tensor: Tensor, dense: Tensor) -> Tensor:
    """`tensor` with its elements in the memory order of `dense`; copied only if they are not."""
    if tensor.stride() == dense.stride():
        return tensor
    if all(n == 1 or a == b for n, a, b in zip(dense.shape, tensor.stride(), dense.stride(), strict=True)):
        return tensor
    return torch.empty_like(dense, dtype=tensor.dtype).copy_(tensor)


def densified(tensor: Tensor) -> Tensor:
    """`tensor` without gaps or overlaps, in its own dimension order."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor if _is_dense(tensor.shape, tensor.stride()) else tensor.clone()


def memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """The dimensions longer than 1, outermost first."""
    return sorted((d for d, size in enumerate(shape) if size != 1), key=lambda d: -strides[d])


@lru_cache(SHAPES_CACHED)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    order = memory_order(shape, strides)
    return all(strides[d] == math.prod(shape[e] for e in order[i + 1 :]) for i, d in enumerate(order))


@lru_cache(SHAPES_CACHED)
def norm_view(shape: tuple[int, ...], strides: tuple[int, ...], groups: int) -> ChannelView:
    """The view of a dense input for BatchNorm (`groups` is 0) or GroupNorm (samples outermost)."""
    channels = shape[1]
    samples = shape[0] if groups else 1
    pool = channels // groups if groups else 1
    if 0 in shape:
        return ChannelView(samples, 0, channels, 1, pool)
    size = math.prod(shape) // (samples * channels)
    inner = strides[1] if channels > 1 else size
    return ChannelView(samples, size // inner, channels, inner, pool)


@lru_cache(SHAPES_CACHED)
def reduction_view(shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...]) -> ChannelView | None:
    """The view of a dense tensor reduced over `dims`, or None if kept and reduced alternate too often."""
    extents = [1, 1, 1, 1]  # kept, reduced, kept, reduced
    axis = 3
    for d in reversed(memory_order(shape, strides)):
        if (d in dims) != (axis % 2 == 1):
            axis -= 1
        if axis < 0:
            return None
        extents[axis] *= shape[d]
    return ChannelView(*extents)

"""Describes a tensor's memory to the kernels, so that dense tensors need no copy and no view."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat

Strides = tuple[int, ...]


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
    def statistics(self) -> int:
        return self.samples * self.channels // self.pool

    @property
    def numel(self) -> int:
        return self.samples * self.outer * self.channels * self.inner


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def scratch(stats: Tensor, count: int) -> Callable[[], Tensor]:
    """Makes room for `count` partial results, in the precision and on the device of `stats`."""
    return compat.allocator((count,), (1,), stats.dtype, stats.device)


def picking(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Picks the items at these places, several times as fast as a comprehension."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


def picker(examples: Sequence[object]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Picks the items that are not None in `examples`."""
    return picking([place for place, example in enumerate(examples) if example is not None])


def has_strides(tensor: Tensor, strides: Strides) -> bool:
    """Whether the elements lie in the order that `strides` gives them."""
    own = tensor.stride()
    return own == strides or all(n == 1 or a == b for n, a, b in zip(tensor.shape, own, strides, strict=True))


def memory_order(shape: tuple[int, ...], strides: Strides) -> list[int]:
    """The dimensions longer than 1, outermost first."""
    return sorted((d for d, size in enumerate(shape) if size != 1), key=lambda d: -strides[d])


def norm_view(shape: tuple[int, ...], strides: Strides, groups: int) -> ChannelView:
    """The view of a dense input for BatchNorm (`groups` is 0) or GroupNorm (samples outermost)."""
    channels = shape[1]
    samples = shape[0] if groups else 1
    pool = channels // groups if groups else 1
    if 0 in shape:
        return ChannelView(samples, 0, channels, 1, pool)
    size = math.prod(shape) // (samples * channels)
    inner = strides[1] if channels > 1 else size
    return ChannelView(samples, size // inner, channels, inner, pool)


def reduction_view(shape: tuple[int, ...], strides: Strides, dims: tuple[int, ...]) -> ChannelView | None:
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

"""Describes a tensor's memory to the kernels, so that dense tensors need no copy and no view."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class Axes(NamedTuple):
    """Extents, or strides, of the three axes along which rows lie."""

    outer: int
    middle: int
    inner: int


class RowView(NamedTuple):
    """Rows of `width` adjacent elements. With several `groups` of parameters, each has one index of `outer`."""

    extents: Axes
    width: int
    groups: int
    dense: Axes  # the strides of the results, and of any operand not named here
    x: Axes
    gate: Axes
    dy: Axes

    @property
    def rows(self) -> int:
        return math.prod(self.extents)

    @property
    def is_plain(self) -> bool:
        """Whether rows simply follow each other in every tensor, and share their parameters."""
        steps = {self.dense.inner, self.x.inner, self.gate.inner, self.dy.inner}
        return self.rows == self.extents.inner and steps == {self.width}

    @property
    def has_adjacent_rows(self) -> bool:
        """Whether rows simply follow each other in every tensor, even if in several groups."""
        if self.is_plain:
            return True
        adjacent = strides_in_order((*self.extents, self.width), range(4))
        return all(
            extent == 1 or stride == step
            for strides in (self.dense, self.x, self.gate, self.dy)
            for extent, stride, step in zip(self.extents, strides, adjacent, strict=False)
        )


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def picking(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Picks the items at these places, several times as fast as a comprehension."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1 or None))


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


def has_whole_rows(shape: Sequence[int], strides: Strides, rank: int) -> bool:
    """Whether the last `rank` dimensions are contiguous."""
    step = 1
    for d in range(-1, -rank - 1, -1):
        if shape[d] != 1 and strides[d] != step:
            return False
        step *= shape[d]
    return True


def row_view(shape: Sequence[int], rank: int, varying: Sequence[int], strides: Sequence[Strides]) -> RowView | None:
    """The view of the results, x, the gate and dy, from their `strides`; None if that takes over three axes.

    The parameters differ along the dimensions in `varying`, which must then make one axis.
    """
    width, dense = math.prod(shape[-rank:]), strides[0]

    def merged(dims: Sequence[int]) -> list[tuple[int, list[int]]]:
        axes: list[tuple[int, list[int]]] = []
        for d in dims:
            steps = [own[d] for own in strides]
            joins = bool(axes) and axes[-1][1] == [step * shape[d] for step in steps]
            axes.append((shape[d] * (axes.pop()[0] if joins else 1), steps))
        return axes

    groups = merged(varying)
    members = merged([d for d in memory_order(tuple(shape[:-rank]), dense) if d not in varying])
    if len(groups) > 1 or len(groups) + len(members) > 3:
        return None
    axes = groups + [(1, [width] * len(strides))] * (3 - len(groups) - len(members)) + members
    extents, steps = zip(*axes, strict=True)
    return RowView(
        Axes(*extents), width, math.prod(shape[d] for d in varying), *map(Axes._make, zip(*steps, strict=True))
    )


def plain_rows(rows: int, width: int) -> RowView:
    strides = Axes(width, width, width)
    return RowView(Axes(1, 1, rows), width, 1, strides, strides, strides, strides)


def is_channels_last(tensor: Tensor) -> bool:
    """And not contiguous as well."""
    order = (0, *range(2, tensor.dim()), 1)
    return not tensor.is_contiguous() and has_strides(tensor, strides_in_order(tensor.shape, order))


def order_of(tensor: Tensor) -> tuple[int, ...]:
    return order_in_memory(tensor.shape, tensor.stride())


def order_in_memory(shape: Sequence[int], strides: Strides) -> tuple[int, ...]:
    """The dimensions, outermost first. Those of size 1 count too, since they decide the layout of later results."""
    return tuple(sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1)))


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> Strides:
    """Of a dense tensor whose dimensions lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for d in reversed(order):
        strides[d], step = step, step * shape[d]
    return tuple(strides)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute([order.index(d) for d in range(len(order))])

"""A pass over tensors of exact sizes, as data: the memory that it needs, and its launches in order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm.kernels.layout import Strides, has_strides, strides_in_order


@dataclass(eq=False, slots=True)
class Buffer:
    """Stands for a tensor that each run of the pass allocates."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    device: torch.device

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def reserve(self, count: int) -> None:
        """Sizes a scratch buffer, where that depends on the build of the kernel that fills it."""
        self.shape = (count,)


class Launch(NamedTuple):
    """`kernel(*tensors)`, where a tensor is an operand of the pass, a buffer, or None."""

    kernel: Callable[..., object]
    tensors: Sequence[Tensor | Buffer | None]


Launches = list[Launch]


def dense(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Buffer:
    return Buffer(tuple(shape), strides_in_order(shape, range(len(shape))), dtype, device)


def scratch(like: Tensor | Buffer, count: int = 0) -> Buffer:
    """Returns room for partial results."""
    return Buffer((count,), (1,), like.dtype, like.device)


def new_checksum(device: torch.device, parts: int = 1) -> Buffer:
    return Buffer((parts,), (1,), torch.int64, device)


def checksum_of(launches: Launches) -> Any:
    """Returns the buffer in which a primitive leaves its checksum."""
    return launches[-1].tensors[-1]


def dtypes_of(tensors: Iterable[Tensor | Buffer | None]) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


class Copies(list[Launch]):
    """The launches that bring operands into the layouts that the kernels read."""

    def laid_out(self, tensor: Tensor | None, strides: Strides) -> Any:
        """Returns the tensor; or the buffer that will hold a copy of it, and stands for it as an operand."""
        if tensor is None or has_strides(tensor, strides):
            return tensor
        copy = Buffer(tuple(tensor.shape), strides, tensor.dtype, tensor.device)
        self.append(Launch(Tensor.copy_, (copy, tensor)))
        return copy

    def contiguous(self, tensor: Tensor | None) -> Any:
        if tensor is None or tensor.is_contiguous():
            return tensor
        return self.laid_out(tensor, strides_in_order(tensor.shape, range(tensor.dim())))

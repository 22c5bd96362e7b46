"""Autograd for the kernels.

Eager calls use a plain Function, which costs the least. Tracing needs custom ops, which share that
Function's code. Each op's fake kernel is the allocation that the real one starts with.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def given(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """A custom op cannot return None, so it leaves those results out."""
    return [tensor for tensor in tensors if tensor is not None]


def restored(tensors: Iterable[Tensor], dtypes: Sequence[torch.dtype | None]) -> tuple[Tensor | None, ...]:
    """The inverse of `given`, for results that were asked for by dtype."""
    remaining = iter(tensors)
    return tuple(None if dtype is None else next(remaining) for dtype in dtypes)


def gradient_dtypes(inputs: Iterable[Tensor | None]) -> list[torch.dtype | None]:
    """None where no gradient is wanted."""
    return [tensor.dtype if tensor is not None and tensor.requires_grad else None for tensor in inputs]

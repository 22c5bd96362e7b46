"""What the launches of both back ends share."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat

SIZES_KEPT = 128


class Launch:
    """A primitive, planned for tensors of certain dtypes on one device. It is called with their sizes, and then them.

    `schedule(sizes)` says which kernels run, on what grid and with what numbers. Recent answers are remembered.
    """

    def __init__(self, example: Tensor) -> None:
        """The example is in the precision of the partial results."""
        self.schedule = lru_cache(SIZES_KEPT)(self._planned)
        self._empty_strided, self._dtype = compat.empty_strided(example.device), example.dtype

    def _planned(self, sizes: Any) -> Any:
        return self._schedule(sizes)

    def _schedule(self, sizes: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def scratch(self, count: int) -> Tensor:
        """Returns room for partial results."""
        return self._empty_strided((count,), (1,), self._dtype)


def dtypes_of(*examples: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple([None if example is None else example.dtype for example in examples])


def without_values(examples: Iterable[Tensor | None]) -> list[Any]:
    """Returns tensors of the same dtypes and device, which a launch may keep."""
    return [None if example is None else example.new_empty(0) for example in examples]

"""What the norms offer to `recompute/`: a call after each forward, a way to rebuild the result, and checksums."""

import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.launches import Launch


class Rebuilder(NamedTuple):
    """`run(x, other, weight, bias, residual, activation)` returns the norm's result, and its checksum or None.

    `x` is the first tensor that the norm's node has saved, and `other` is the statistics or the gate.
    """

    run: Callable[..., tuple[Tensor, Tensor | None]] | None  # None if the node saves no input
    place_of_other: int  # among the saved tensors
    backend: str
    needs_residual: bool = False  # which forward added, and did not save
    takes_steps: bool = False  # whether `run` can add a residual and apply an activation that torch did separately


class _Recording(threading.local):
    # Each norm's autograd Function calls `observer(node, rebuilder, inputs, weight, bias, y)` after its launch.
    observer: Callable[..., None] | None = None


recording = _Recording()
# The classes of the norms' autograd nodes.
NORM_NODES: set[type] = set()


@cache
def _checksum_launch(backend: str, device: torch.device, dtype: torch.dtype, cast_to: torch.dtype | None) -> Launch:
    x = torch.empty(0, dtype=dtype, device=device)
    return kernels.load(backend).checksum(x, None if cast_to is None else x.to(cast_to))


def checksum(backend: str, tensor: Tensor) -> Tensor:
    """Returns the parts of the checksum of a tensor that fills its storage. Its device must be the current one."""
    return _checksum_launch(backend, tensor.device, tensor.dtype, None)(tensor.numel(), tensor, None)


def cast_with_checksum(backend: str, tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns `tensor.to(dtype)` and its checksum, from one pass. Neither dtype may be float64."""
    cast = torch.empty_like(tensor, dtype=dtype)
    return cast, _checksum_launch(backend, tensor.device, tensor.dtype, dtype)(tensor.numel(), tensor, cast)

"""What the norms offer to `recompute/`: a call after each forward, a way to rebuild the result, and checksums."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.description import Buffer, checksum_of
from fusednorm.ops.plans import new_table
from fusednorm.ops.replay import Replay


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


_checksums = new_table()


def _take_checksum(backend: str, x: Tensor, cast_to: torch.dtype | None) -> Sequence[Any]:
    """x fills its storage, and its sizes are in the key, so the replay needs no guard."""
    known = _checksums(backend, x.device, x.dtype, x.numel(), cast_to and (cast_to, x.shape, x.stride()))
    if not known:
        y = None if cast_to is None else Buffer(tuple(x.shape), x.stride(), cast_to, x.device)
        launches = kernels.load(backend).checksum(x, y)
        known.append(Replay("checksum", (x,), launches, (y, checksum_of(launches))))
    return known[0]((x,))


def checksum(backend: str, tensor: Tensor) -> Tensor:
    """Returns the parts of the checksum of a tensor that fills its storage."""
    _, parts = _take_checksum(backend, tensor, None)
    return parts


def cast_with_checksum(backend: str, tensor: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Returns `tensor.to(dtype)` and its checksum, from one pass. Neither dtype may be float64."""
    return _take_checksum(backend, tensor, dtype)

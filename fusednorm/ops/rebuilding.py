"""What the norms offer to `recompute/`: a call after each forward, a way to rebuild the result, and checksums."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation
from fusednorm.kernels.description import Buffer, checksum_of
from fusednorm.ops.plans import new_table
from fusednorm.ops.replay import Replay


class LaterSteps(NamedTuple):
    """What a rebuild does after the norm, in the same launch."""

    residual: Any = None
    activation: Activation = NO_ACTIVATION
    dtype: torch.dtype | None = None


class Rebuilder(NamedTuple):
    """`run(saved, weight, bias, later_steps)` returns the norm's result, and its checksum or None."""

    run: Callable[..., Sequence[Any]] | None  # None if the node saves no input
    reads: tuple[int, ...]  # the places of `saved` among the node's saved tensors. The input comes first
    backend: str
    needs_residual: bool = False  # which forward added, and did not save
    takes_steps: bool = False  # whether `run` can add a residual and apply an activation that torch did separately
    takes_a_dtype: bool = False  # whether it can cast a float32 result
    measures: bool = False  # whether it takes the statistics again


class _Recording(threading.local):
    # Each norm's autograd Function calls `observer(node, rebuilder, inputs, weight, bias, y)` after its launch.
    observer: Callable[..., None] | None = None


recording = _Recording()
# The classes of the norms' autograd nodes.
NORM_NODES: set[type] = set()


_checksums = new_table()


def _take_checksum(backend: str, x: Tensor, factor: Tensor | None, dtype: torch.dtype | None) -> Sequence[Any]:
    """The operands fill their storage, and their sizes are in the key, so the replay needs no guard."""
    written = dtype and (dtype, x.shape, x.stride(), None if factor is None else (factor.dtype, factor is x))
    if not (known := _checksums(backend, x.device, x.dtype, x.numel(), written)):
        y = None if dtype is None else Buffer(tuple(x.shape), x.stride(), dtype, x.device)
        launches = kernels.load(backend).checksum(x, factor, y)
        known.append(Replay("checksum", (x, factor), launches, (y, checksum_of(launches))))
    return known[0]((x, factor))


def checksum(backend: str, tensor: Tensor) -> Tensor:
    """Returns the parts of the checksum of a tensor that fills its storage."""
    _, parts = _take_checksum(backend, tensor, None, None)
    return parts


def cast_with_checksum(backend: str, dtype: torch.dtype, x: Tensor, factor: Tensor | None = None) -> Sequence[Tensor]:
    """Returns `x`, times any factor, in this dtype, and its checksum. Both lie alike, and nothing is float64."""
    return _take_checksum(backend, x, factor, dtype)

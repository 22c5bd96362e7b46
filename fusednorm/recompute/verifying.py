"""Compares each rebuilt tensor's checksum with the one that was taken when its memory was let go.

A CPU compares at once. At the end of a backward on a GPU, all its checksums are copied to the host without waiting.
The next backward compares them. Only the first waits, so that a write in the model's own code is caught before any
update.
"""

import atexit
import os
from collections import defaultdict, deque
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fusednorm import compat

# On a GPU it stays in parts. On a CPU even so small a tensor would keep the heap around it from being reused.
Checksum: TypeAlias = int | Tensor
_MASK = 2**32 - 1
_DIFFERS = (
    "{} that fusednorm rebuilt for backward differs from the one that forward used. It, or a tensor that it was made "
    "from (such as a norm's input, weight or bias), was changed where autograd cannot see it: through .data, through "
    "NumPy or under no_grad. Change it out of place, exclude the module that makes it, or do without recompute=True "
    "and recompute_norms."
)
# An assertion on the device takes only a short message.
_DIFFERS_IN_A_GRAPH = (
    "a tensor that recompute=True rebuilt for backward differs from the one that forward used, so it or its source was "
    "changed where autograd cannot see it. Run without a CUDA graph for the details."
)


class _Comparison(NamedTuple):
    stream: torch.Stream
    got: Tensor
    expected: Tensor


class _Copy(NamedTuple):
    parts: Tensor  # on the host
    rebuilt: int  # how many of them are of rebuilt tensors
    done: torch.Event


_comparisons: deque[_Comparison] = deque()
_copies: deque[_Copy] = deque()
_has_waited = False


def checksum_from(parts: Tensor) -> Checksum:
    return sum(parts.tolist()) & _MASK if parts.is_cpu else parts


def wait_in_the_next_backward() -> None:
    global _has_waited
    _has_waited = False


def verify(rebuilt: Tensor, got: Checksum, expected: Checksum, stream: torch.Stream | None) -> None:
    if isinstance(got, Tensor) and isinstance(expected, Tensor) and stream is not None:
        _comparisons.append(_Comparison(stream, got, expected))
        if not compat.after_backward(_send_to_the_host):  # someone is reading a node's saved tensor
            wait_in_the_next_backward()
            _send_to_the_host()
    elif got != expected:
        raise RuntimeError(_DIFFERS.format(f"a {rebuilt.dtype} tensor {list(rebuilt.shape)}"))


def _difference(parts: Any, count: int) -> Any:
    """Takes a tensor or a NumPy array, whose first `count` parts are of rebuilt tensors."""
    return (parts[:count].sum() - parts[count:].sum()) & _MASK


def _send_to_the_host() -> None:
    global _has_waited
    if not _comparisons:
        return
    by_stream = defaultdict(list)
    for comparison in _take_comparisons():
        by_stream[comparison.stream].append(comparison)
    is_capturing = False
    for stream, comparisons in by_stream.items():
        with stream:
            _, got, expected = zip(*comparisons, strict=True)
            parts, count = torch.cat(got + expected), sum(map(Tensor.numel, got))
            if torch.cuda.is_current_stream_capturing():  # a replay runs no Python
                compat.assert_on_the_device(_difference(parts, count) == 0, _DIFFERS_IN_A_GRAPH)
                is_capturing = True
            else:
                _copies.append(_Copy(parts.to("cpu", non_blocking=True), count, stream.record_event()))
    if not is_capturing:
        waits, _has_waited = not _has_waited, True
        _read_copies(waits)


def _take_comparisons() -> list[_Comparison]:
    """Another thread's backward may be adding or taking some too."""
    taken = []
    try:
        while True:
            taken.append(_comparisons.popleft())
    except IndexError:
        return taken


def _read_copies(waits: bool) -> None:
    while True:
        try:
            copy = _copies.popleft()
        except IndexError:
            return
        if waits:
            copy.done.synchronize()
        elif not copy.done.query():
            _copies.appendleft(copy)
            return
        # torch's sum would wake its CPU threads, which then spin for milliseconds beside the next step.
        if _difference(copy.parts.numpy(), copy.rebuilt):
            wait_in_the_next_backward()
            raise RuntimeError(_DIFFERS.format("in this or a recent backward pass, a tensor"))


atexit.register(_read_copies, waits=True)
if hasattr(os, "register_at_fork"):  # a child cannot use its parent's GPU
    os.register_at_fork(after_in_child=_copies.clear)

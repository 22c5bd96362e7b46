"""Compares each rebuilt tensor's checksum with the one that was taken when its memory was let go.

A CPU compares at once. A GPU's checksums are read together at the end of backward, which waits for them, so that no
optimizer can use a wrong gradient.
"""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.recompute.contexts import Context, entered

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
    context: Context
    got: Tensor
    expected: Tensor


def checksum_from(parts: Tensor) -> Checksum:
    return sum(parts.tolist()) & _MASK if parts.is_cpu else parts


def _difference(parts: Any, count: int) -> Any:
    """Takes a tensor or a NumPy array, whose first `count` parts are of rebuilt tensors."""
    return (parts[:count].sum() - parts[count:].sum()) & _MASK


def _compare(comparisons: list[_Comparison]) -> None:
    by_stream = defaultdict(list)
    for comparison in comparisons:
        by_stream[comparison.context.stream].append(comparison)
    for group in by_stream.values():
        contexts, got, expected = zip(*group, strict=True)
        with entered(contexts[0]):
            parts, count = torch.cat(got + expected), sum(map(Tensor.numel, got))
            if contexts[0].stream is not None and torch.cuda.is_current_stream_capturing():  # a replay runs no Python
                compat.assert_on_the_device(_difference(parts, count) == 0, _DIFFERS_IN_A_GRAPH)
            # torch's sum would wake its CPU threads, which then spin for milliseconds beside the next step.
            elif _difference(parts.cpu().numpy(), count):
                raise RuntimeError(_DIFFERS.format("a tensor"))


class _Pending:
    """The comparisons that one backward makes at its end."""

    def __init__(self, backward: int) -> None:
        self.backward, self.comparisons = backward, list[_Comparison]()

    def compare(self) -> None:
        _pending.pop(self.backward, None)
        _compare(self.comparisons)


# By the number of their backward. Only that holds them, so they also go if it ends in an error.
_pending: WeakValueDictionary[int, _Pending] = WeakValueDictionary()


def compare_at_the_end(backward: int | None) -> _Pending | None:
    """Takes the backward that is running now, if one is."""
    if backward is None:
        return None
    fresh = _Pending(backward)
    if (pending := _pending.setdefault(backward, fresh)) is fresh:
        compat.after_backward(fresh.compare)
    return pending


def verify(rebuilt: Tensor, got: Checksum, expected: Checksum, context: Context) -> None:
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
        if got != expected:
            raise RuntimeError(_DIFFERS.format(f"a {rebuilt.dtype} tensor {list(rebuilt.shape)}"))
        return
    comparison = _Comparison(context, got, expected)
    # A reentrant checkpoint runs a forward and a backward inside another backward, and only that one need wait.
    enclosing = None if context.backward is None else _pending.get(context.backward)
    if pending := enclosing or compare_at_the_end(compat.running_backward()):
        pending.comparisons.append(comparison)
    else:  # someone is reading a node's saved tensor
        _compare([comparison])

"""A tensor that autograd has saved, and that can be made again.

Its memory is let go only when nothing else can reach it, so no write can come later. A checksum taken at that moment
shows any earlier write that autograd could not see, such as one through `.data`.
"""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.layout import has_strides

# A checksum has a sum for each column of each block, so values that only swap places change it too. Few columns let
# it read at the speed of memory.
MOST_BLOCKS, FEWEST_WORDS, COLUMNS = 32, 2**14, 17
_DIFFERS = (
    "a tensor that fusednorm rebuilt for backward differs from the one that forward used. It, or a norm's input, was "
    "probably changed through .data or under no_grad. Change it out of place, exclude its norm, or do without "
    "recompute=True and recompute_norms."
)


class _Unreleased(threading.local):
    def __init__(self) -> None:
        self.values = weakref.WeakSet["Value"]()


_unreleased = _Unreleased()


def check_version(tensor: Tensor, version: int, description: str) -> None:
    """Any hook on a saved tensor switches off torch's own check."""
    (now,) = compat.versions([tensor])
    if now != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{description} is at version {now}; expected version {version} instead"
        )


def _checksum(storage: torch.UntypedStorage) -> Tensor:
    word = next(dtype for dtype in (torch.int64, torch.int32, torch.int16) if storage.nbytes() % dtype.itemsize == 0)
    words = torch.empty(0, dtype=word, device=storage.device).set_(storage)
    blocks = min(MOST_BLOCKS, 2 + len(words) // FEWEST_WORDS // 2 * 2)
    rows = len(words) // (blocks * COLUMNS)
    whole, rest = words.tensor_split([blocks * rows * COLUMNS])
    return torch.cat([whole.view(blocks, rows, COLUMNS).sum(1, dtype=word).view(-1), rest])


def _require_equal(got: Tensor, want: Tensor) -> None:
    def check() -> None:
        if not torch.equal(got, want):
            raise RuntimeError(_DIFFERS)

    if got.is_cuda and torch.cuda.is_current_stream_capturing():
        compat.assert_on_the_device((got == want).all(), _DIFFERS)
    elif got.is_cpu or not compat.after_backward(check):  # so that the host does not wait in the middle of backward
        check()


def _current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def release_the_unreachable() -> None:
    for value in [value for value in _unreleased.values if compat.is_sole_owner(value.storage)]:
        _unreleased.values.discard(value)
        value.checksum, value.storage = _checksum(value.storage), None  # type: ignore[arg-type]


class Value:
    """It stands for a dense tensor. `depth` counts the other values that `make` needs, one behind the other."""

    def __init__(self, base: Tensor, make: Callable[[], Tensor], depth: int) -> None:
        self.make, self.depth, self.device = make, depth, base.device
        self.shape, self.strides, self.dtype = base.shape, base.stride(), base.dtype
        self.witness, (self.version,) = compat.witness_of(base), compat.versions([base])
        self.storage: torch.UntypedStorage | None = base.untyped_storage()
        self.memory, self.checksum = compat.memory_of(base), torch.empty(0)
        self.readers = weakref.WeakSet["Dropped"]()  # those that backward has yet to reach
        self.ready: tuple[Tensor, torch.Stream | None] | None = None
        _unreleased.values.add(self)

    def get(self) -> Tensor:
        """It is rebuilt once for all its readers on a stream. The caller must not write to it."""
        check_version(self.witness, self.version, f"a {self.dtype} tensor {list(self.shape)}")
        if (storage := self.storage) is not None:
            return self.witness.new_empty(0).set_(storage, 0, self.shape, self.strides)
        stream = _current_stream(self.device)
        # A reader on another stream would have to wait for that copy, and keep its memory from being used again.
        if self.ready is not None and self.ready[1] == stream:
            return self.ready[0]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            rebuilt = self.make()
            is_alike = rebuilt.dtype == self.dtype and has_strides(rebuilt, self.strides)
            if not (is_alike and rebuilt.untyped_storage().nbytes() == rebuilt.nbytes):
                rebuilt = rebuilt.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(rebuilt)
            _require_equal(_checksum(rebuilt.untyped_storage()), self.checksum)
        self.ready = (rebuilt, stream) if self.readers else None
        return rebuilt


class Dropped:
    """What autograd holds in place of a view of a value."""

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self.value, self.view = value, (tensor.shape, tensor.stride(), tensor.storage_offset())
        value.readers.add(self)

    def unpack(self) -> Tensor:
        value = self.value
        whole = value.get()
        value.readers.discard(self)
        if not value.readers:
            value.ready = None
        return whole.as_strided(*self.view)

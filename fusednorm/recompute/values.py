"""A tensor that autograd has saved, and that can be made again.

Its memory is let go only when nothing else can reach it, so no write can come later. A checksum taken at that moment
shows any earlier write that autograd could not see, such as one through `.data`.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.layout import has_strides
from fusednorm.ops.rebuilding import cast_with_checksum, checksum
from fusednorm.recompute.contexts import Context, entered, is_current
from fusednorm.recompute.recipes import Recipe, Step, carry_out
from fusednorm.recompute.verifying import Checksum, checksum_from, verify

# The program may hold its results for long, as in a list of states. Those that fall off this queue are kept.
MOST_UNRELEASED = 32


def _require_unchanged(tensor: Tensor, version: int) -> None:
    """Any hook on a saved tensor switches off torch's own check."""
    if (now := compat.version_of(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor {list(tensor.shape)} is at version {now}; expected version {version} instead"
        )


class Borrowed:
    """A tensor that autograd holds in any case, and that a recipe reads."""

    __slots__ = ("nbytes", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), compat.version_of(tensor)
        self.nbytes = tensor.untyped_storage().nbytes()

    def is_intact(self) -> bool:
        return compat.version_of(self.tensor) == self.version and self.tensor.untyped_storage().nbytes() >= self.nbytes

    def get(self) -> Tensor:
        tensor = self.tensor
        _require_unchanged(tensor, self.version)
        if tensor.untyped_storage().nbytes() < self.nbytes:
            raise RuntimeError(
                f"recompute=True needs a {tensor.dtype} tensor {list(tensor.shape)} to rebuild another for backward, "
                "but its memory was released, probably by sharding or offloading. Exclude the module that reads it."
            )
        return tensor


class Value:
    """It stands for a tensor that fills its storage.

    It holds the original until it is released, then nothing, and then what it rebuilt. `depth` counts the values that
    its recipe needs, one behind another.
    """

    __slots__ = (
        "__weakref__", "checksum", "clamps", "context", "depth", "dtype", "earlier_checksum", "has_norm",
        "is_private", "parts", "pieces", "readers", "recipe", "shape", "storage", "strides", "tensor", "unread",
        "version",
    )  # fmt: skip

    def __init__(self, original: Tensor, context: Context, is_private: bool) -> None:
        self.tensor: Tensor | None = original.detach()
        self.storage: torch.UntypedStorage | None = original.untyped_storage()  # None once it is released
        self.shape, self.strides, self.dtype = original.shape, original.stride(), original.dtype
        self.version, self.context = compat.version_of(original), context
        self.is_private = is_private  # it and its sources, so that it needs no checksum
        self.recipe: Recipe | None = None
        self.checksum: Checksum | None = None
        self.earlier_checksum: Checksum | None = None  # from while the program still held it
        self.depth, self.has_norm = 0, False
        self.pieces: tuple[object, ...] = ()  # of a concatenation that a later one may hold
        self.parts: tuple[weakref.ref[Value], ...] = ()  # the earlier concatenations that it holds
        self.readers = self.unread = 0
        self.clamps: tuple[Reader, ...] = ()  # readers of other values, for whom this one will do once it is released

    def rebuild_by(self, recipe: Recipe) -> None:
        self.recipe = recipe
        this_thread.unreleased.add(self)

    def holds(self, tensor: Tensor) -> bool:
        return self.storage is tensor.untyped_storage() and self.version == compat.version_of(tensor)

    def is_intact(self) -> bool:
        return self.storage is None or self.version == compat.version_of(self.tensor)

    def _checksum_of(self, tensor: Tensor) -> Checksum:
        context = self.context
        if context.stream is not None:
            tensor.record_stream(context.stream)  # it may have been allocated on another one
        with nullcontext() if context.stream is None or is_current(context) else entered(context):
            return checksum_from(checksum(context.backend, tensor))

    def release(self, is_late: bool) -> None:
        """It `is_late` once forward has ended. The program has then had the original, and may have written to it."""
        tensor, storage = self.tensor, self.storage
        if tensor is None or storage is None or storage.nbytes() != tensor.nbytes or not self.is_intact():
            return
        if not self.is_private:
            if is_late and self.earlier_checksum is None:
                return
            self.checksum = self._checksum_of(tensor)
            if self.earlier_checksum is not None and self.checksum != self.earlier_checksum:
                return
        self.tensor, self.storage = None, None
        for clamp in self.clamps:
            clamp.read_from(self)
        self.clamps = ()

    def note_that_it_is_held(self) -> None:
        """A later write then shows, and the original is kept. To compare on a GPU, the host would have to wait."""
        tensor, storage = self.tensor, self.storage
        if self.earlier_checksum is not None or self.context.stream is not None or tensor is None or storage is None:
            return
        if storage.nbytes() == tensor.nbytes and not self.is_private:
            self.earlier_checksum = self._checksum_of(tensor)

    def get(self) -> Tensor:
        if self.storage is not None and self.tensor is not None:
            _require_unchanged(self.tensor, self.version)
            return self.tensor
        context = self.context
        if is_current(context):
            return self._rebuilt() if self.tensor is None else self.tensor
        with entered(context):
            tensor = self._rebuilt() if self.tensor is None else self.tensor
        if context.stream is not None:
            stream = torch.accelerator.current_stream(context.device.index)
            stream.wait_stream(context.stream)
            tensor.record_stream(stream)
        return tensor

    def _lies_alike(self, tensor: Tensor) -> bool:
        fills_its_storage = tensor.untyped_storage().nbytes() == tensor.nbytes
        return fills_its_storage and tensor.shape == self.shape and has_strides(tensor, self.strides)

    def _followed(self, recipe: Recipe) -> Sequence[Any]:
        """Returns the tensor and any checksum. A last product or cast is made by the kernel that takes that."""
        product_dtype = self.dtype
        if isinstance(recipe, Step) and recipe.function is Tensor.to:
            (recipe,) = recipe.operands
        if isinstance(recipe, Step) and recipe.function is torch.mul:
            operands = [carry_out(operand)[0] for operand in recipe.operands]
            product_dtype = torch.promote_types(*[operand.dtype for operand in operands])
        else:
            tensor, parts = carry_out(recipe)
            if tensor.dtype == self.dtype and self._lies_alike(tensor):
                return tensor, parts
            operands = [tensor]
        # A product in a half type is rounded to that first.
        rounds_once = product_dtype in (self.dtype, torch.float32)
        has_doubles = torch.float64 in (self.dtype, *[operand.dtype for operand in operands])
        if rounds_once and not has_doubles and all(map(self._lies_alike, operands)):
            return cast_with_checksum(self.context.backend, self.dtype, *operands)
        tensor = reduce(torch.mul, operands)
        if tensor.dtype == self.dtype and self._lies_alike(tensor):
            return tensor, None
        return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(tensor), None

    def _rebuilt(self) -> Tensor:
        recipe = self.recipe
        assert recipe is not None
        tensor, parts = self._followed(recipe)
        if self.checksum is not None:
            if isinstance(recipe, Value) and tensor is recipe.tensor and recipe.checksum is not None:
                got = recipe.checksum  # which has been verified itself
            else:
                got = checksum_from(checksum(self.context.backend, tensor) if parts is None else parts)
            verify(tensor, got, self.checksum, self.context)
        if tensor.stride() != self.strides:  # those of size 1 decide the layout of later results
            tensor = tensor.as_strided(self.shape, self.strides)
        self.tensor = tensor
        if not compat.keeps_graph():
            # It is now held just as torch would hold it, until its last reader goes. The recipe would hold more.
            self.recipe = None
        return tensor

    def read(self) -> Tensor:
        """As `get`, for one of its readers. After the last, a graph that is retained lets go of what was rebuilt."""
        tensor = self.get()
        self.unread -= 1
        if self.unread == 0:
            self.unread = self.readers
            if self.storage is None and self.recipe is not None:
                self.tensor = None
            if self.parts and not compat.keeps_graph():
                self._hand_out_the_parts()
        return tensor

    def _hand_out_the_parts(self) -> None:
        """Or they would hold all of it until their own readers ran, which may be past backward's peak."""
        for reference in self.parts:
            if (part := reference()) is not None and part.tensor is None:
                part.get()


class Part(NamedTuple):
    """A range of a concatenation, along one dimension."""

    whole: Value
    dim: int
    start: int
    length: int

    def get(self) -> Tensor:
        whole, start = self.whole, self.start
        # A part of a part is read from the first that is in memory, so that none between is rebuilt.
        while whole.tensor is None and isinstance(part := whole.recipe, Part) and part.dim == self.dim:
            whole, start = part.whole, start + part.start
        return whole.get().narrow(self.dim, start, self.length)


class Reader:
    """What a slot of an autograd node holds in place of a value, or of a view of it."""

    __slots__ = ("is_a_backup", "value", "view")

    def __init__(self, value: Value, tensor: Tensor, is_a_backup: bool) -> None:
        self.is_a_backup = is_a_backup  # whether the node saved a copy, and wrote over the original
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        self.view = None if (shape, strides, offset) == (value.shape, value.strides, 0) else (shape, strides, offset)
        self.read_from(value)

    def read_from(self, value: Value) -> None:
        self.value = value
        value.readers += 1
        value.unread += 1

    def get(self) -> Tensor:
        whole = self.value.get()
        return whole if self.view is None else whole.as_strided(*self.view)

    @compat.never_compiled  # backward may run while Dynamo is watching
    def unpack(self) -> Tensor:
        whole = self.value.read()
        return whole if self.view is None else whole.as_strided(*self.view)


class Unreleased:
    """The newest values that still hold their original. Each thread that runs a forward has its own."""

    def __init__(self) -> None:
        self.values: deque[weakref.ref[Value]] = deque()
        self.lock = threading.Lock()  # backward may call from another thread

    def add(self, value: Value) -> None:
        with self.lock:
            self.values.append(weakref.ref(value))
            if len(self.values) > MOST_UNRELEASED and (oldest := self.values.popleft()()) is not None:
                oldest.recipe = None  # it may hold a copy of a norm's parameters

    @compat.never_compiled
    def release_the_unreachable(self, is_late: bool = False) -> None:
        if not self.values or compat.dispatch_modes():
            return
        queue, use_count = self.values, compat.storage_use_count
        with self.lock:
            for _ in range(len(queue)):
                reference = queue.popleft()
                if (value := reference()) is None or value.storage is None:
                    continue
                # Its own tensor and storage are the two users. A launch must not move into or out of a CUDA graph.
                context = value.context
                if use_count(compat.address_of(value.storage)) == 2 and (
                    context.stream is None or context.is_capturing == torch.cuda.is_current_stream_capturing()
                ):
                    value.release(is_late)
                else:
                    if not is_late:
                        value.note_that_it_is_held()
                    queue.append(reference)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.unreleased = Unreleased()


this_thread = _ThisThread()

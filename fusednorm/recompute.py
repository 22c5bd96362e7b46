"""Keeps norm outputs out of what autograd saves, and rebuilds them in backward."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.layout import has_strides
from fusednorm.ops.outputs import Output, Outputs

Step = Callable[[Tensor], Tensor]


def _check_version(tensor: Tensor, version: int, description: str) -> None:
    """Any hook on saved tensors switches off torch's own check."""
    (now,) = compat.versions([tensor])
    if now != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{description} is at version {now}; expected version {version} instead"
        )


def _current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


class _Kept:
    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # A result that its own node saves would make a cycle.
        self.tensor, (self.version,) = tensor if tensor.is_leaf else tensor.detach(), compat.versions([tensor])

    def unpack(self) -> Tensor:
        if compat.versions([tensor := self.tensor]) != [self.version]:
            _check_version(
                tensor, self.version, f"a {tensor.dtype} tensor{'' if tensor.is_nested else f' {list(tensor.shape)}'}"
            )
        return tensor


class _Dropped:
    """A view of `base`, which `steps` make from a norm's output."""

    def __init__(self, tensor: Tensor, base: Tensor, output: Output, steps: list[Step]) -> None:
        self.output, self.steps, self.base = output, steps, (base.shape, base.stride(), base.dtype)
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        # It goes on sharing the tensor's count of changes, but not its memory.
        self.witness, (self.version,) = tensor.detach(), compat.versions([tensor])
        self.witness.data = tensor.new_empty(0)
        self.ready: tuple[Tensor, torch.Stream | None] | None = None
        output.readers.add(self)

    def _rebuilt(self) -> Tensor:
        """Once for all its readers on a stream, of which the last one frees it."""
        output = self.output
        for tensor, version in zip(output.saved, output.versions, strict=True):
            _check_version(tensor, version, f"a norm's input {list(tensor.shape)}")
        stream, ready = _current_stream(output.saved[0].device), self.ready
        # A reader on another stream would have to wait for that copy, and keep its memory from being used again.
        if ready is None or ready[1] != stream:
            ready = output.run(*output.operands), stream
            for reader in output.readers:
                reader.ready = ready
        self.ready = None
        output.readers.discard(self)
        return ready[0]

    def unpack(self) -> Tensor:
        _check_version(self.witness, self.version, f"a norm's output {list(self.view[0])}")
        with torch.no_grad():
            values, (shape, strides, dtype) = self._rebuilt(), self.base
            for step in self.steps:
                values = step(values)
            if values.dtype != dtype or not has_strides(values, strides):
                values = values.new_empty_strided(shape, strides, dtype=dtype).copy_(values)
            return values.as_strided(*self.view)


def _derivation(base: Tensor) -> tuple[Output, list[Step]] | None:
    """The output that this is, or of which it is a rearranged copy, such as autocast and `linear` make.

    One copy at most: a change to another one in between could not be seen.
    """
    node: Any = base.grad_fn
    steps, copies, place = list[Step](), 0, base.output_nr
    while node is not None and not hasattr(node, "output"):
        if compat.is_copy(node):
            copies += 1
        elif (step := compat.rearrangement(node)) is not None:
            steps.insert(0, step)
        else:
            return None
        node, place = node.next_functions[0]
    output = node.output() if compat.is_direct(node) and place == 0 and copies <= 1 else None
    if output is None or not output.is_intact():
        return None
    y = output.original()
    is_unchanged = base is y or (copies == 1 and compat.versions([base]) == [0] and base.device == y.device)
    return (output, steps) if is_unchanged and not base.storage_offset() else None


class _Packer(Outputs):
    @compat.never_compiled  # operators that run between two graphs call it while Dynamo is watching
    def __call__(self, tensor: Tensor) -> _Kept | _Dropped:
        if type(tensor) is Tensor and tensor.grad_fn is not None and self.living:
            base = compat.base_of(tensor)
            found = _derivation(base)
            if found and tensor.dtype == base.dtype and compat.is_plain_view(tensor, base):
                return _Dropped(tensor, base, *found)
        return _Kept(tensor)


@compat.never_compiled
def _unpack(packed: _Kept | _Dropped) -> Tensor:
    return packed.unpack()


@compat.constant_under_compile
def _warn_of_compiled_code() -> bool:
    warnings.warn("recompute_norms does nothing inside compiled code; put it around the compiled call", stacklevel=2)
    return True


@contextmanager
def recompute_norms() -> Iterator[None]:
    """Do not keep the outputs of fusednorm's norms for backward, but rebuild each from what its norm has saved.

    Gradients keep the same bits. No other operator, update of running statistics or collective is repeated.
    It does nothing where another hook on saved tensors is active, as in a checkpoint, or under `torch.func`.

    Example:
        >>> model = fusednorm.convert(torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)))
        >>> with fusednorm.recompute_norms():
        ...     loss = model(torch.randn(4, 8)).sum()
        >>> loss.backward()
    """
    if torch.compiler.is_dynamo_compiling():
        _warn_of_compiled_code()
        yield
    elif not compat.can_hook_saved_tensors():
        yield
    else:
        packer = _Packer()
        try:
            with torch.autograd.graph.saved_tensors_hooks(packer, _unpack):
                yield
        finally:
            packer.living.clear()

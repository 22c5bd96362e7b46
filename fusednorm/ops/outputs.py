"""What a norm's autograd node offers, so that its result can be dropped and rebuilt."""

import threading
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from fusednorm import compat


class _Recording(threading.local):
    is_on = False


recording = _Recording()


def is_recording() -> bool:
    """A checkpoint, or any other hook on saved tensors, means to free what an `Output` would hold."""
    if not recording.is_on:
        return False
    hooks = compat.saved_tensors_hooks(False)
    return hooks is None or hooks[0] in compat.transparent_hooks


class Output:
    """It keeps only what the norm has saved anyway, and copies of the parameters, which FSDP may free."""

    def __init__(
        self, y: Tensor, run: Callable[..., Tensor], operands: Sequence[Tensor | None], has_residual: bool
    ) -> None:
        x, weight, bias, other = (None if operand is None else operand.detach() for operand in operands)
        self.run, self.operands = run, (x, *(None if p is None else p.clone() for p in (weight, bias)), other)
        self.saved = [tensor for tensor in (x, other) if tensor is not None]
        self.versions, self.has_residual = compat.versions(self.saved), has_residual
        self.witness, self.version, self.memory = compat.witness_of(y), 0, compat.memory_of(y)
        self.result = weakref.ref(y)

    def was_replaced(self) -> bool:
        """Whether the result has been given other memory, as `y.data = ...` does."""
        return (y := self.result()) is not None and compat.memory_of(y) != self.memory

    def rebuild(self, *residual: Tensor) -> Tensor:
        if compat.versions(self.saved) != self.versions:
            raise RuntimeError("a norm's input is needed for backward, but was modified by an inplace operation")
        return self.run(*self.operands, *residual)

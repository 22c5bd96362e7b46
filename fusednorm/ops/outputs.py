"""The norm outputs that `recompute_norms` may drop, each with what rebuilds it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat


class Output:
    """It keeps only what the norm has saved anyway, and copies of the parameters, which FSDP may free."""

    def __init__(self, y: Tensor, run: Callable[..., Tensor], operands: Sequence[Tensor | None]) -> None:
        x, weight, bias, other = (None if operand is None else operand.detach() for operand in operands)
        self.run, self.operands = run, (x, *(None if p is None else p.clone() for p in (weight, bias)), other)
        self.saved = [tensor for tensor in (x, other) if tensor is not None]
        self.versions = compat.versions(self.saved)
        self.original, self.memory, self.readers = weakref.ref(y), compat.memory_of(y), weakref.WeakSet[Any]()

    def is_intact(self) -> bool:
        """Whether the output lives, and would be rebuilt as it is now."""
        y = self.original()
        if y is None or compat.memory_of(y) != self.memory:
            return False
        return compat.versions([y, *self.saved]) == [0, *self.versions]


class Outputs:
    """Those of one block of `recompute_norms`. A subclass is the hook that packs saved tensors."""

    def __init__(self) -> None:
        self.living = WeakIdKeyDictionary()

    def add(self, node: Any, y: Tensor, output: Output) -> None:
        self.living[y] = output
        node.output = weakref.ref(output)  # weakly, as a node outlives its backward


def open_outputs() -> Outputs | None:
    """None also where another hook is innermost, as inside a checkpoint."""
    hooks = compat.saved_tensors_hooks(False)
    return hooks[0] if hooks is not None and isinstance(hooks[0], Outputs) else None

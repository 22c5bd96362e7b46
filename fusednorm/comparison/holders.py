"""Says which operators hold memory after a forward pass."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm import compat
from fusednorm.recompute.values import Reader


class Holders(NamedTuple):
    bytes_by_operator: Counter[str]
    has_checkpoints: bool


def _nodes_behind(outputs: Iterable[Tensor]) -> list[Any]:
    found, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=compat.age_of)


def holders_behind(outputs: Iterable[Tensor], weights: Iterable[Tensor]) -> Holders:
    """Memory that several operators have saved counts for the first. The weights do not count."""
    seen = {compat.memory_of(weight) for weight in weights if compat.with_memory(weight) is weight}
    held, has_checkpoints = Counter[str](), False
    for node in _nodes_behind(outputs):
        operator = re.sub(r"Backward\d*$", "", type(node).__name__)
        has_checkpoints |= operator == "CheckpointFunction"
        for slot in compat.slots_of(node):
            has_checkpoints |= compat.is_checkpoints_hook(slot.unpack_hook)
            tensor = slot.data.value.tensor if isinstance(slot.data, Reader) else slot.data
            if isinstance(tensor, Tensor) and compat.with_memory(tensor) is tensor:
                if compat.memory_of(tensor) not in seen:
                    held[operator] += tensor.untyped_storage().nbytes()
                seen.add(compat.memory_of(tensor))
    return Holders(held, has_checkpoints)

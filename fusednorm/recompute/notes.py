"""What recomputing notes on autograd's nodes. A note holds no tensor alive, since a node outlives its backward."""

import weakref
from typing import Any

from torch import Tensor, nn

from fusednorm import compat
from fusednorm.recompute.nodes import CHANNEL_NORM, Edge
from fusednorm.recompute.values import Borrowed, Value

VISITED = "fusednorm"


def name_of(node: Any) -> object:
    """Returns what stands for the node without holding it. Its number would not do, as each thread counts from zero."""
    return node.metadata.setdefault((VISITED, "name"), object())


def result_number(node: Any, key: Any) -> Any:
    """A channel norm returns its one result once for each reader."""
    return 0 if key == 1 and type(node) is CHANNEL_NORM else key


def note_value(node: Any, key: Any, value: Value) -> None:
    """The key of the value that stands for one of the node's results is that result's number."""
    node.metadata[VISITED, result_number(node, key)] = weakref.ref(value)


def value_at(node: Any, key: Any) -> Value | None:
    reference = node.metadata.get((VISITED, result_number(node, key)))
    return None if reference is None else reference()


def note_held(edge: Edge, tensor: Tensor) -> None:
    """A slot keeps this result, so a recipe can read it for nothing."""
    node, place = edge
    node.metadata[VISITED, "held", result_number(node, place)] = weakref.ref(tensor), compat.version_of(tensor)


def held_at(edge: Edge) -> Borrowed | None:
    node, place = edge
    if (note := node.metadata.get((VISITED, "held", result_number(node, place)))) is None:
        return None
    reference, version = note
    tensor = reference()
    return Borrowed(tensor) if tensor is not None and compat.version_of(tensor) == version else None


def borrow(tensor: Tensor) -> Borrowed | None:
    """A parameter is never borrowed, since FSDP frees it until its own backward."""
    is_parameter = isinstance(compat.base_of(tensor), nn.Parameter)
    return Borrowed(tensor) if compat.is_ordinary(tensor) and not is_parameter else None

"""The graph that the matcher reads: torch calls in order, each with a fake tensor like its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.ops.activations import TABLE


def _named(spellings: dict[str, str]) -> dict[object, str]:
    return {
        function: name
        for name, words in spellings.items()
        for word in words.split()
        for space in (torch, Tensor, F)
        if callable(function := getattr(space, word, None))
    }


# By identity: a user's function of the same name is another function. Each of these only computes its result, or
# writes it over its first argument.
NAMES = _named(
    {
        "add": "add add_ __add__ __radd__ __iadd__",
        "sub": "sub __sub__",
        "mul": "mul mul_ multiply __mul__ __rmul__ __imul__",
        "div": "div true_divide __truediv__",
        "number over": "__rtruediv__ __rdiv__",
        "pow": "pow __pow__",
        "hardtanh": "hardtanh",
        "cast": "to type type_as float double half bfloat16",
        "reshape": "reshape view unsqueeze flatten",
        "permute": "permute transpose movedim contiguous",
        "index": "__getitem__",
    }
    | {name: name for name in ("square", "sqrt", "rsqrt", "reciprocal", "mean", "var", "std", "normalize")}
    | {name: f"{name} {name}_" for name in (entry.function.__name__ for entry in TABLE.values())}
)
NAMES |= {getattr(F, f"{name}_norm"): f"{name}_norm" for name in ("layer", "rms", "batch", "group", "instance")}


@dataclass(eq=False)
class Node:
    """An input has no `function`. In `args` and `kwargs`, nodes stand for tensors."""

    value: Any
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    writes: bool = False  # to an argument, or has some other effect that nothing may move past
    in_child: bool = False  # whether a child module made the call
    follows_input: bool = False  # and not only the module's own tensors
    users: list["Node"] = field(default_factory=list)
    memory: int | None = None  # the same for a tensor and its views
    overwrites: frozenset[int | None] = frozenset()  # the memory that it may write
    is_new: bool = False  # whether it made that memory
    needs_gradient: bool = False
    sizes: tuple[Any, ...] = ()  # as Dynamo has them, with its symbols

    @property
    def name(self) -> str | None:
        return NAMES.get(self.function)

    @property
    def operands(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))


def nodes_in(structure: Any) -> Iterator[Node]:
    return (leaf for leaf in compat.leaves(structure) if isinstance(leaf, Node))


def is_constant(value: object) -> bool:
    """Whether it can never change, and equal values behave alike."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    return value is None or value is ... or isinstance(value, _CONSTANTS)


_CONSTANTS = (Number, str, bytes, Enum, torch.dtype, torch.device, torch.memory_format, torch.layout)

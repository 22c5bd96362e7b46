"""A recorded forward: torch calls in order, each with the fake tensor that it gave."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class Refusal(Exception):
    """Why a forward cannot be replayed with certainty."""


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
        "gelu": "gelu",
        "hardtanh": "hardtanh",
        "cast": "to type type_as float double half bfloat16",
        "reshape": "reshape view unsqueeze flatten",
        "permute": "permute transpose movedim contiguous",
        "index": "__getitem__",
    }
    | {name: name for name in ("square", "sqrt", "rsqrt", "reciprocal", "mean", "var", "std", "linear")}
    | {name: f"{name} {name}_" for name in ("relu", "relu6", "leaky_relu", "hardswish", "sigmoid", "silu")}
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
    trainable: bool = False  # of an input
    users: list["Node"] = field(default_factory=list)
    # Known only in a compiler's graph:
    memory: int | None = None  # the same for a tensor and its views
    overwrites: frozenset[int | None] = frozenset()  # the memory that it may write
    is_new: bool = False  # whether it made that memory
    needs_gradient: bool = False

    @property
    def name(self) -> str | None:
        return NAMES.get(self.function)

    @property
    def operands(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))


@dataclass
class Graph:
    inputs: list[Node]
    calls: list[Node]
    output: Any  # nodes and constants, perhaps in tuples, lists and dicts
    reads_sizes: bool  # of tensors that follow an input; the calls may then hold them as constants
    is_compiled: bool = False  # and so shows what is done to a tensor after the norm that takes it


def mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    """`function` of every leaf."""
    if type(structure) in (tuple, list):
        return type(structure)(mapped(function, item) for item in structure)
    if type(structure) is dict:
        return {key: mapped(function, item) for key, item in structure.items()}
    return function(structure)


def leaves(structure: Any) -> Iterator[Any]:
    if type(structure) in (tuple, list, dict):
        for item in structure.values() if isinstance(structure, dict) else structure:
            yield from leaves(item)
    else:
        yield structure


def nodes_in(structure: Any) -> Iterator[Node]:
    return (leaf for leaf in leaves(structure) if isinstance(leaf, Node))


def is_constant(value: object) -> bool:
    """Whether it can never change, and equal values behave alike."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    return value is None or value is ... or isinstance(value, _CONSTANTS)


_CONSTANTS = (Number, str, bytes, Enum, torch.dtype, torch.device, torch.memory_format, torch.layout)

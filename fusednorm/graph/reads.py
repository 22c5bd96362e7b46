"""Finds, from its code, all that a forward might read besides its arguments.

A replay repeats a forward's torch calls and none of its Python. So that Python may have no effect of its own, and
whatever it reads must be seen to be unchanged.
"""

import dis
import logging
from collections.abc import Iterator, Mapping
from itertools import takewhile
from operator import attrgetter, getitem
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from fusednorm.graph.nodes import Refusal, is_constant, leaves, mapped

_PURE_PACKAGES = {
    "torch",
    "math",
    "operator",
    "_operator",
    "functools",
    "itertools",
    "typing",
    "collections",
    "numbers",
}
# Their messages appear when the forward is recorded.
_PURE_PACKAGES |= {"contextlib", "einops", "warnings", "_warnings", "logging"}
_AMBIENT = (
    "autograd",
    "backends",
    "cuda",
    "distributed",
    "random",
    "utils",
    "is_inference_mode_enabled",
    "manual_seed",
)
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "next", "id", "setattr", "delattr", "vars", "globals"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"}
_CHANGING = {
    "append",
    "extend",
    "insert",
    "update",
    "setdefault",
    "pop",
    "popitem",
    "clear",
    "remove",
    "sort",
    "reverse",
}
_contents = attrgetter("cell_contents")


def _package(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _is_trusted(value: object) -> bool:
    # A wrapper copies `__module__` from what it wraps, but not its globals.
    package = (
        value.__globals__.get("__name__", "").partition(".")[0] if isinstance(value, FunctionType) else _package(value)
    )
    return package in _PURE_PACKAGES


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _frozen(value: Any) -> Any:
    """A copy of any dicts and lists, which then compares unequal once they change."""
    return mapped(lambda leaf: leaf, dict(dict.items(value)) if isinstance(value, dict) else value)


class Reads:
    """`names` are the attributes that the code mentions. `hold` tells whether all else that it reads is unchanged."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._seen: set[object] = set()
        self._globals: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._shared: list[str] = []  # dicts and lists
        self._cells: list[tuple[Any, Any]] = []

    def add_classes(self, classes: frozenset[type]) -> None:
        """Their `forward`, and in turn every member that it mentions."""
        self.names |= {"forward", "__call__", "__getattr__", "__getattribute__"}
        bases = {base for kind in classes for base in kind.__mro__ if base not in (nn.Module, object)}
        done: set[str] = set()
        while pending := self.names - done:
            done |= pending
            for base, name in ((base, name) for base in bases for name in pending if name in vars(base)):
                if not (name.startswith("__") and _package(base) == "torch") and name != "__init__":
                    self._watch(vars(base), name, f"{base.__name__}.{name}", [])

    def seal(self) -> None:
        """Once nothing more will be added."""
        if self.names & _CHANGING and self._shared:
            raise Refusal(f"may change {self._shared[0]}")
        self._namespaces, self._keys, self._values = zip(*self._globals.values(), strict=True)

    def hold(self) -> bool:
        if tuple(map(getitem, self._namespaces, self._keys)) != self._values:
            return False
        return not self._cells or all(_contents(cell) == value for cell, value in self._cells)

    def _watch(self, namespace: Mapping[str, Any], name: str, label: str, chain: list[str]) -> None:
        self._globals[id(namespace) if isinstance(namespace, dict) else hash(label), name] = (
            namespace,
            name,
            _frozen(namespace[name]),
        )
        self.add_value(namespace[name], label, chain)

    def add_value(self, value: Any, label: str, chain: list[str]) -> None:
        """`chain` holds the attributes that are then taken of it."""
        if isinstance(value, ModuleType | type) and chain:
            if _package(value) == "torch" and (
                chain[0] in _AMBIENT or any(part in _AMBIENT for part in value.__name__.split("."))
            ):
                raise Refusal(f"uses {label}.{chain[0]}")
            owner = next((base for base in getattr(value, "__mro__", [value]) if chain[0] in vars(base)), None)
            self._refuse_autograd(value, label)
            if owner is not None and isinstance(owner, type) and _package(owner) == "builtins":
                return
            if owner is not None:
                self._watch(vars(owner), chain[0], f"{label}.{chain[0]}", chain[1:])
            elif _package(value) not in _PURE_PACKAGES:
                raise Refusal(f"uses {label}.{chain[0]}")
        elif isinstance(value, type):
            self._refuse_autograd(value, label)
            if not (_is_trusted(value) or issubclass(value, nn.Module | Exception) or _package(value) == "builtins"):
                raise Refusal(f"makes a {value.__name__}")
        elif isinstance(value, staticmethod | classmethod | property):
            self.add_value(value.fget if isinstance(value, property) else value.__func__, label, [])
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, dict | list | tuple):
            if not isinstance(value, tuple):
                self._shared.append(label)
            for item in leaves(_frozen(value)):
                if isinstance(item, dict | list):  # a subclass, whose contents `hold` would not compare
                    raise Refusal(f"uses {label}")
                if not isinstance(item, type) and not is_constant(item):
                    self.add_value(tuple(item) if isinstance(item, tuple) else item, label, [])
        elif not (is_constant(value) or isinstance(value, logging.Logger) or hasattr(value, "cache_info")):
            is_function = callable(value) and not isinstance(value, nn.Module)
            if not (is_function and (_is_trusted(value) or _package(getattr(value, "__objclass__", None)) == "torch")):
                raise Refusal(f"uses {label}")

    @staticmethod
    def _refuse_autograd(value: object, label: str) -> None:
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            raise Refusal(f"has its own autograd Function, {label}")

    def _add_function(self, function: FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        codes = list(_codes(function.__code__))
        for code in codes:
            self.names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        if _is_trusted(function):
            if any(
                part in _AMBIENT for part in function.__globals__["__name__"].split(".")[:2]
            ) and "__wrapped__" not in vars(function):
                raise Refusal(f"uses {function.__module__}.{function.__name__}")
            if isinstance(wrapped := getattr(function, "__wrapped__", None), FunctionType):
                self._add_function(wrapped)
            return
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.add_value(default, f"a default of {function.__name__}", [])
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in codes:
            self._add_code(function, list(dis.get_instructions(code)), cells)

    def _add_code(self, function: FunctionType, steps: list[dis.Instruction], cells: dict[str, Any]) -> None:
        for index, step in enumerate(steps):
            name = step.argval
            if step.opname in _WRITES or (step.opname == "STORE_DEREF" and name in cells):
                raise Refusal(f"assigns to {name or 'an item'}")
            if step.opname == "IMPORT_NAME" and not name.startswith("torch"):
                raise Refusal(f"imports {name}")
            if step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
                continue
            following = (later for later in steps[index + 1 :] if later.opname not in ("PUSH_NULL", "EXTENDED_ARG"))
            chain = [later.argval for later in takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), following)]
            if step.opname == "LOAD_DEREF":
                if name in cells and name != "__class__":
                    self._cells.append((cells[name], _frozen(_contents(cells[name]))))
                    self.add_value(_contents(cells[name]), name, chain)
            elif name in function.__globals__:
                self._watch(function.__globals__, name, name, chain)
            elif name in _IMPURE_BUILTINS:
                raise Refusal(f"calls {name}")

"""What Dynamo takes to be constant without a guard: the methods of classes, caches, and the state of the process.

That suits a model that its user has compiled, but nobody asked for a converted norm to be.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fusednorm import compat
from fusednorm.graph.bytecode import untraceable_statement

_code_of = attrgetter("__code__")
_UNGUARDED = (os.environ, os.getenv, vars, torch.cuda.is_available, torch.accelerator.is_available)


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", None)) if isinstance(value, type | FunctionType) else ""


def _is_users(value: object) -> bool:
    return _package_of(value).partition(".")[0] not in ("", "torch", "builtins", "collections", "fusednorm")


def _refuse_the_unguarded(guard: Any, is_given_the_ranks: bool) -> None:
    if ".__wrapped__" in guard.name and "__import_torch" not in guard.name:
        raise NotImplementedError("it calls a cached function, whose cache Dynamo would ignore")
    if "__import_fusednorm" in guard.name:  # a fused call chooses its back end again when it runs
        return
    is_unguarded = any(guard.value is value for value in _UNGUARDED)
    asks_about_ranks = _package_of(guard.value) == "torch.distributed.distributed_c10d"
    if is_unguarded or (asks_about_ranks and not is_given_the_ranks):
        raise NotImplementedError(
            "it reads the environment, the process group, the GPUs or `vars`, which Dynamo would freeze"
        )


class Assumptions:
    """Of all the graphs of one forward. Each list of things has another with their values when they were traced."""

    def __init__(self, is_given_the_ranks: bool = False) -> None:
        self.is_given_the_ranks = is_given_the_ranks  # as an argument, which Dynamo does guard
        self._seen: dict[int, object] = {}
        self._namespaces: list[Mapping[str, Any]] = []
        self._functions: list[FunctionType] = []
        self._tensor_methods: list[str] = []
        self._as_traced: tuple[list[Any], ...] = ([], [], [])

    def still_hold(self) -> bool:
        methods = [*map(getattr, repeat(Tensor), self._tensor_methods)]
        try:
            return (self._namespaces, [*map(_code_of, self._functions)], methods) == self._as_traced
        except (RuntimeError, ValueError):  # an array in a class has been replaced
            return False

    def add_graph(self, module: fx.GraphModule) -> None:
        if any(isinstance(child, fx.GraphModule) for child in module.children()):
            raise NotImplementedError("it has an autograd Function, a checkpoint or a branch of its own")
        if statement := untraceable_statement(compat.traced_code()):
            raise NotImplementedError(statement)
        called = {str(node.target) for node in module.graph.nodes if node.op == "call_method"}
        for name in called.intersection(dir(Tensor)).difference(self._tensor_methods):
            self._tensor_methods.append(name)
            self._as_traced[2].append(getattr(Tensor, name))

    def add_guards(self, guards: Sequence[Any]) -> list[bool]:
        """Serves as Dynamo's `guard_filter_fn`, and returns True for every guard."""
        for guard in (guard for guard in guards if guard.has_value):
            _refuse_the_unguarded(guard, self.is_given_the_ranks)
            if isinstance(guard.value, FunctionType) and _is_users(guard.value):
                self._add_namespace(guard.value, [guard.value])
            for kind in (guard.value if isinstance(guard.value, type) else type(guard.value)).__mro__:
                if _is_users(kind) or (kind.__module__.startswith("torch.nn.") and kind.__name__ != "Module"):
                    self._add_namespace(kind, [*vars(kind).values()] if _is_users(kind) else [])
        return [True] * len(guards)

    def _add_namespace(self, owner: Any, members: Sequence[object]) -> None:
        if id(owner) in self._seen:
            return
        for member in members:
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if isinstance(function, FunctionType):
                if "__dict__" in function.__code__.co_names and not function.__name__.startswith("__"):
                    raise NotImplementedError("it may read a `__dict__`, which Dynamo would freeze")
                self._functions.append(function)
                self._as_traced[1].append(function.__code__)
        self._seen[id(owner)] = owner
        self._namespaces.append(vars(owner))
        self._as_traced[0].append(dict(vars(owner)))

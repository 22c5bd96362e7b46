"""Lets a converted class pass for the class that it stands for.

Opacus, quantisation and FLOP counters look `type(module)` up in a table. If they missed a converted BatchNorm,
Opacus would train a model that it must refuse. Only `is` tells the two classes apart, so a cache of ours uses `id`.
"""

import sys
from abc import ABCMeta
from types import FrameType
from typing import Any

import torch


class _Ancestry(tuple[type, ...]):
    def index(self, kind: Any, *bounds: Any) -> int:
        """Dynamo resolves `super()` with this, and must not find the converted class in place of the original."""
        return [*map(id, self)].index(id(kind), *bounds)


class Passing(ABCMeta):
    """It derives from ABCMeta only so that a user's class may derive from a module and from `ABC`."""

    # ABCMeta's own keep a cache, in which equal classes would share an answer.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        return _Ancestry(vars(type)["__mro__"].__get__(cls))

    def __eq__(cls, other: object) -> bool:
        if _passes_for(cls) is not _passes_for(other):
            return False
        return cls is other or torch.compiler.is_dynamo_compiling() or not _is_deriving_a_class(sys._getframe(1))

    def __hash__(cls) -> int:
        return object.__hash__(_passes_for(cls))


def _is_deriving_a_class(caller: FrameType) -> bool:
    """FSDP2 keeps the class that it derives from each, and would give one module the other's."""
    package = caller.f_globals.get("__name__", "")
    return package.startswith(("torch.distributed.fsdp._fully_shard", "torch.distributed._composable"))


def _passes_for(kind: Any) -> Any:
    if isinstance(kind, Passing) and (original := vars(kind).get("_original_class")):
        return _passes_for(original)
    return kind

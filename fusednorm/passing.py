"""Lets a converted class pass for the class that it stands for.

Opacus, quantisation and FLOP counters look `type(module)` up in a table. If they missed a converted BatchNorm,
Opacus would train a model that it must refuse. Only `is` tells the two classes apart, so a cache of ours uses `id`.
"""

from abc import ABCMeta
from typing import Any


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
        return _passes_for(cls) is _passes_for(other)

    def __hash__(cls) -> int:
        return object.__hash__(_passes_for(cls))


def _passes_for(kind: Any) -> Any:
    if isinstance(kind, Passing) and (original := vars(kind).get("_original_class")):
        return _passes_for(original)
    return kind

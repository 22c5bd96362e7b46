"""A copy of a module with fake tensors to record on, and a test that a module is still like it."""

from collections.abc import Callable
from functools import cache, lru_cache
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.nn.modules.batchnorm import SyncBatchNorm

from fusednorm import compat
from fusednorm.graph.nodes import Refusal, is_constant, leaves, mapped
from fusednorm.graph.reads import Reads

_MODULE_PARTS = set(vars(nn.Module()))


class _Unreadable:
    """Stands for an attribute whose changes could not be seen."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal(f"reads self.{object.__getattribute__(self, 'name')}, which could change unseen")

    __getattribute__ = __bool__ = __eq__ = __call__ = __contains__ = __getitem__ = __iter__ = __len__ = _refuse  # type: ignore[assignment]
    __float__ = __format__ = __hash__ = __index__ = __str__ = _refuse  # type: ignore[assignment]


class _Alone(SyncBatchNorm):
    """Comes after a subclass of torch's SyncBatchNorm, whose own `forward` depends on the process group."""

    forward = compat.BatchNormBase.forward


@cache
def _alone(kind: Any) -> type[nn.Module]:
    return type(kind.__name__, (kind, _Alone), {})


@lru_cache(256)
def _refusal_of(classes: frozenset[type], forwards: tuple[object, ...]) -> str | None:
    """Remembered, since a refused module asks again at every call."""
    try:
        reads = Reads()
        reads.add_classes(classes)
        reads.seal()
    except Refusal as refusal:
        return str(refusal)
    return None


def original_class(kind: type) -> type[nn.Module]:
    """The class that a module had before it was converted."""
    return vars(kind).get("_original_class", kind)


class _Member(NamedTuple):
    """What was seen of the module, or of one of its descendants."""

    parent: int
    key: str  # in the parent
    kind: type
    sizes: tuple[int, int]  # of its attributes and its children, which show a new one
    pick: Callable[[dict[str, Any]], Any]
    attributes: Any
    absent: list[tuple[str, str]]  # parameters and buffers that are None
    tensors: list[tuple[str, str]]  # the dict that holds each, or "" for a plain attribute; and its name


class StandIn:
    def __init__(self, root: nn.Module) -> None:
        self.reads, self.members, self.watched = Reads(), list[_Member](), list[list[str]]()
        classes = frozenset(self._recorded_class(module, root) for module in root.modules())
        if refusal := _refusal_of(classes, tuple(kind.forward for kind in classes)):
            raise Refusal(refusal)
        self.reads.add_classes(classes)
        self._note(root, -1, "")
        self.reads.seal()

    @staticmethod
    def _recorded_class(module: nn.Module, root: nn.Module) -> type[nn.Module]:
        kind: Any = original_class(type(module))
        if module is not root and compat.has_hooks(module):
            raise Refusal("calls a module that has hooks")
        if module is not root and compat.is_synchronised(module):
            raise Refusal("calls a norm that is synchronised")
        if kind is not type(module) and getattr(module, "_has_own_formula", False):
            raise Refusal("calls a norm that has an adapter or an option of fusednorm's")
        return _alone(kind) if issubclass(kind, SyncBatchNorm) else kind

    def _note(self, module: nn.Module, parent: int, key: str) -> None:
        own = vars(module)
        mentioned = [
            name for name in own if name in self.reads.names and name not in _MODULE_PARTS and name != "forward"
        ]
        watched = ["training", *(name for name in mentioned if self._can_watch(own[name], name))]
        held = [
            (where, name) for where in ("_parameters", "_buffers") for name in own[where] if name in self.reads.names
        ]
        member = _Member(
            parent,
            key,
            type(module),
            (len(own), len(own["_modules"])),
            itemgetter(*watched),
            mapped(lambda leaf: leaf, itemgetter(*watched)(own)),
            [(where, name) for where, name in held if own[where][name] is None]
            + [("_modules", name) for name, child in own["_modules"].items() if child is None],
            [(where, name) for where, name in held if own[where][name] is not None]
            + [("", name) for name in mentioned if isinstance(own[name], Tensor)],
        )
        self.members.append(member)
        self.watched.append(watched)
        place = len(self.members) - 1
        for name, child in own["_modules"].items():
            if child is not None:
                self._note(child, place, name)

    def _can_watch(self, value: object, name: str) -> bool:
        parts = list(leaves(value))
        if not all(
            is_constant(part) or isinstance(part, FunctionType) or compat.is_torch_function(part) for part in parts
        ):
            return False
        for part in parts:
            self.reads.add_value(part, f"self.{name}", [])
        return True

    def tensors_of(self, root: nn.Module) -> list[Tensor] | None:
        """The module's tensors, fetched anew; None if anything else about it differs."""
        modules, tensors = list[dict[str, Any]](), list[Tensor]()
        try:
            for parent, key, kind, sizes, pick, attributes, absent, held in self.members:
                module: Any = root if parent < 0 else modules[parent]["_modules"][key]
                modules.append(own := vars(module))
                if parent >= 0 and compat.has_hooks(module):
                    return None
                if type(module) is not kind or (len(own), len(own["_modules"])) != sizes or pick(own) != attributes:
                    return None
                for where, name in absent:
                    if own[where][name] is not None:
                        return None
                for where, name in held:
                    tensors.append(own[where][name] if where else own[name])
            return tensors if self.reads.hold() else None
        except (KeyError, RuntimeError, ValueError):  # something is gone, or is now an array
            return None

    def build(self, root: nn.Module, fakes: list[Tensor]) -> list[nn.Module]:
        """Copies of the module and its descendants, which hold `fakes` in place of what `tensors_of` gives."""
        modules, copies, remaining = list[nn.Module](), list[Any](), iter(fakes)
        for member, watched in zip(self.members, self.watched, strict=True):
            modules.append(module := root if member.parent < 0 else modules[member.parent].get_submodule(member.key))
            copy = object.__new__(self._recorded_class(module, root))
            nn.Module.__init__(copy)
            own, original = vars(copy), vars(module)
            own |= {name: _Unreadable(name) for name in original if name not in _MODULE_PARTS and name != "forward"}
            own |= {name: mapped(lambda leaf: leaf, original[name]) for name in watched}
            for where in "_parameters", "_buffers", "_modules":
                own[where] |= {name: _Unreadable(name) for name in original[where]}
            for where, name in member.absent:
                own[where][name] = None
            for where, name in member.tensors:
                (own[where] if where else own)[name] = next(remaining)
            if member.parent >= 0:
                vars(copies[member.parent])["_modules"][member.key] = copy
            copies.append(copy)
        return copies

    def check_unchanged(self, copies: list[nn.Module]) -> None:
        if any(member.pick(vars(copy)) != member.attributes for member, copy in zip(self.members, copies, strict=True)):
            raise Refusal("changes one of its attributes")

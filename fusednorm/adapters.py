"""The subclass that `convert` gives a norm of another library's, or of a user's.

Its forward is an adapter that the user registered, or else the original's, traced and with its norms on the kernels.
"""

import copyreg
import sys
from functools import cache
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.fx import Proxy
from torch.nn.modules import batchnorm

from fusednorm import compat, liger, modules
from fusednorm.adapter_check import Adapter, AdapterCheck
from fusednorm.graph.forward import TracedForward
from fusednorm.norms import ask_for_fusion
from fusednorm.ops import distributed
from fusednorm.passing import Passing
from fusednorm.recompute.dropping import Recomputing
from fusednorm.sync_mode import Synchronising

_registered: dict[int, tuple[type, Adapter]] = {}  # by the class's id
# Both are by the ids of the original and its adapter, which the subclass keeps alive.
_lasting_subclasses: dict[tuple[int, int], type] = {}
_passing_subclasses: WeakValueDictionary[tuple[int, int], type] = WeakValueDictionary()


def register_adapter(module_type: type[nn.Module], forward: Adapter) -> None:
    """Make `convert` run modules of exactly this class as `forward(module, *args, **kwargs)`.

    A module's first call of each kind compares it with the original forward. If they differ, the original runs from
    then on, with a warning.

    Example:
        >>> class MyNorm(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        >>> fusednorm.register_adapter(MyNorm, lambda _, x: fusednorm.functional.rms_norm(x, x.shape[-1:], eps=1e-6))
        >>> y = fusednorm.convert(MyNorm())(torch.randn(4, 8))
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"register_adapter: module_type must be a subclass of nn.Module, but got {module_type!r}")
    if not callable(forward):
        raise TypeError(f"register_adapter: forward must be callable, but got {forward!r}")
    _registered[id(module_type)] = module_type, forward


def _adapter_of(kind: Any) -> Adapter | None:
    _, adapter = _registered.get(id(kind), (None, None))
    return adapter or (liger.rms_norm if liger.is_its_forward(kind.forward) else None)


def has_adapter(kind: type) -> bool:
    return _adapter_of(kind) is not None


class Adapted:
    """Marks the subclass that `convert` makes of an adapted class."""

    _original_class: type[nn.Module]
    _converted_forward: "ConvertedForward"
    _has_own_formula: bool  # whether it runs a registered adapter

    def __init_subclass__(cls, **options: Any) -> None:
        """The original's has run for it already, with its keywords, and may enter each class in a registry."""
        if "_original_class" not in vars(cls):
            super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if "_original_class" not in vars(type(self)):  # a class that the program derived from the converted one
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        # The subclass cannot be imported by name, so a pickle names the original.
        return new_registered if self._has_own_formula else new_adapted, (self._original_class,), self.__getstate__()

    def __prepare_scriptable__(self: Any) -> Any:
        if "_synchronised_over" in vars(self):
            raise RuntimeError(f"TorchScript cannot synchronise a {type(self).__name__}: script a copy that is not")
        inherited = getattr(super(), "__prepare_scriptable__", None)
        return self if inherited is None else inherited()

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"


def adapted_class(original: Any) -> Any:
    """Pickles refer to this function by name."""
    adapter = _adapter_of(original)
    # A class that cannot be imported may be one of many that a program makes and drops.
    is_lasting = getattr(sys.modules.get(original.__module__), original.__qualname__, None) is original
    subclasses, key = _lasting_subclasses if is_lasting else _passing_subclasses, (id(original), id(adapter))
    return subclasses.get(key) or subclasses.setdefault(key, _subclass(original, adapter))


def new_adapted(original: type[nn.Module]) -> nn.Module:
    """Pickles refer to this function by name."""
    adapted = adapted_class(original)
    if original in torch.serialization.get_safe_globals():  # a load with weights_only checks the class of each object
        torch.serialization.add_safe_globals([(adapted, f"{__name__}.{id(adapted)}")])
    return object.__new__(adapted)


def new_registered(original: type[nn.Module]) -> nn.Module:
    """Pickles refer to this function by name. With no adapter at hand, they load as the original class."""
    return new_adapted(original) if has_adapter(original) else object.__new__(original)


def _synchronised(forward: Adapter, module: Any, ranks: str | None, *args: Any, **kwargs: Any) -> Any:
    def run() -> Any:
        with Synchronising(ranks):
            return forward(module, *args, **kwargs)

    return compat.undoing_its_effects(run)


class ConvertedForward:
    """The forward of an adapted class."""

    def __init__(self, original: Any, adapter: Adapter | None) -> None:
        def as_written(*args: Any, **kwargs: Any) -> Any:  # the class's forward may be replaced later
            return original.forward(*args, **kwargs)

        def over_ranks(*args: Any, **kwargs: Any) -> Any:
            return _synchronised(as_written, *args, **kwargs)

        self.original = original
        self.check = None if adapter is None else AdapterCheck(original, adapter)
        self.traced, self.traced_over_ranks = TracedForward(as_written), TracedForward(over_ranks, True)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle stores a bound forward, as accelerate's hooks hold it, with all that it refers to."""
        return converted_forward_of, (self.original,)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Proxy):
            # The tracer went into the original too, and gave its nodes the same names.
            if self.check is None and not compat.is_synchronised(module):
                return self.original.forward(module, *args, **kwargs)
            if compat.is_fx_leaf(module, args[0]):
                return compat.fx_call(module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or compat.RECOMPUTES not in module.__dict__:
            return self._run(module, args, kwargs)
        with Recomputing(module.__dict__[compat.RECOMPUTES]):
            return self._run(module, args, kwargs)

    def _run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.check is not None:
            serves = self.check.lets_it_serve(module, args, kwargs)
            return (self.check.adapter if serves else self.original.forward)(module, *args, **kwargs)
        is_shared = module.training and compat.is_synchronised(module)
        ranks = distributed.ranks_to_sync(compat.group_of(module)) if is_shared else None
        if not torch.compiler.is_dynamo_compiling():
            if is_shared:
                return self.traced_over_ranks(module, (ranks, *args), kwargs)
            return self.traced(module, args, kwargs)
        if ranks is not None:
            return _synchronised(self.original.forward, module, ranks, *args, **kwargs)
        ask_for_fusion()
        return self.original.forward(module, *args, **kwargs)


def converted_forward_of(original: type[nn.Module]) -> ConvertedForward:
    """Pickles refer to this function by name."""
    return adapted_class(original)._converted_forward


def _reduce_class(kind: Any) -> Any:
    """The subclass has its original's name, under which pickle would find the original."""
    if issubclass(kind, Adapted) and "_original_class" in vars(kind):
        return adapted_class, (kind._original_class,)
    return kind.__qualname__


@cache
def _metaclass_over(metaclass: type) -> Any:
    passing = metaclass
    if not issubclass(metaclass, Passing):
        passing = Passing if issubclass(Passing, metaclass) else type("Passing", (Passing, metaclass), {})
    copyreg.pickle(passing, _reduce_class)
    return passing


class _NoticingLiger:
    """An ordinary attribute, but setting it readies the module for Liger's patch, which cannot be seen itself."""

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None or liger.ATTRIBUTE not in module.__dict__:
            raise AttributeError(liger.ATTRIBUTE)
        return module.__dict__[liger.ATTRIBUTE]

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[liger.ATTRIBUTE] = value
        if liger.norm_class() is not None and "_original_class" in vars(type(module)):
            module.__class__ = patchable_class(module._original_class)

    def __delete__(self, module: Any) -> None:
        del vars(module)[liger.ATTRIBUTE]


def _before_ligers(adapted: Any, for_ligers: Adapter) -> property:
    """Returns a class's `forward` that goes before the one that Liger binds to a module, and before no other."""
    own = adapted.forward

    def find(module: Any) -> Any:
        if "forward" not in module.__dict__:
            return MethodType(own, module)
        return MethodType(for_ligers, module) if liger.has_patched(module) else module.__dict__["forward"]

    def replace(module: Any, forward: Any) -> None:
        module.__class__ = adapted
        module.forward = forward

    return property(find, replace, lambda module: vars(module).pop("forward"))


class Patchable:
    """Marks the class of a converted module that Liger has patched."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return new_patchable, (self._original_class, liger.norm_class()), self.__getstate__()


def new_patchable(original: type[nn.Module], ligers: type[nn.Module]) -> nn.Module:
    """Pickles refer to this function by name. They name Liger's class too, so that loading imports it."""
    return object.__new__(patchable_class(original))


def patchable_class(original: Any) -> Any:
    adapted, ligers = adapted_class(original), adapted_class(liger.norm_class())
    if "_patchable" not in vars(adapted):
        members = {"__module__": original.__module__, "__doc__": original.__doc__, "_original_class": original}
        members |= {"_converted_forward": ligers._converted_forward}
        members |= {"forward": _before_ligers(adapted, ligers.forward)}
        adapted._patchable = type.__new__(type(adapted), original.__name__, (Patchable, adapted), members)
    return adapted._patchable


def _subclass(original: type[nn.Module], adapter: Adapter | None) -> type[nn.Module]:
    forward = ConvertedForward(original, adapter)
    # The name and the signature stay, for wrap policies and for callers that look at either.
    members: dict[str, Any] = {"__module__": original.__module__, "__doc__": original.__doc__}
    members |= {"_original_class": original, "_has_own_formula": adapter is not None}
    members |= {"_converted_forward": forward, "forward": compat.scripted_as(forward, original.forward)}
    members |= {liger.ATTRIBUTE: _NoticingLiger()} if liger.may_patch(original) else {}
    # `super().forward` then reaches fusednorm's SyncBatchNorm, which unlike torch's can be traced.
    is_torchs_sync = issubclass(original, batchnorm.SyncBatchNorm) and not issubclass(original, modules.Fused)
    between = (modules.SyncBatchNorm,) if is_torchs_sync and original is not batchnorm.SyncBatchNorm else ()
    # Nor does the original's metaclass get to run again.
    return type.__new__(_metaclass_over(original.__class__), original.__name__, (Adapted, original, *between), members)

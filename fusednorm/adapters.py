"""Fused forwards for norm classes of other libraries, and of users.

Libraries' classes are known by name, so none of them is imported.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusednorm import compat, functional
from fusednorm.kernels.contracts import Activation
from fusednorm.modules import run_batch_norm

Adapter = Callable[..., Any]
_ACTIVATION_NAMES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.GELU: "gelu"}


def _llama(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return functional.rms_norm(x, weight.shape, weight, module.variance_epsilon, out_dtype=dtype)


def _gemma(module: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, module.weight.shape, module.weight, module.eps, weight_offset=1.0, out_dtype=x.dtype)


def _timm_batch_norm_act(module: Any, x: Tensor) -> Tensor:
    if x.dim() != 4:
        raise AssertionError(f"expected 4D input (got {x.dim()}D input)")  # timm's exception type
    drop, act = module.drop, module.act
    name = _ACTIVATION_NAMES.get(type(act)) if getattr(act, "approximate", "none") == "none" else None
    if name is None or type(drop) is not nn.Identity or compat.has_hooks(act) or compat.has_hooks(drop):
        return act(drop(run_batch_norm(module, x)))
    return run_batch_norm(module, x, Activation(name))


_BY_NAME: dict[str, Adapter] = {"timm.layers.norm_act.BatchNormAct2d": _timm_batch_norm_act} | {
    f"transformers.models.{package}.modeling_{package}.{family}RMSNorm": adapter
    for package, family, adapter in [
        ("llama", "Llama", _llama),
        ("mistral", "Mistral", _llama),
        ("mixtral", "Mixtral", _llama),
        ("qwen2", "Qwen2", _llama),
        ("qwen2_moe", "Qwen2Moe", _llama),
        ("qwen3", "Qwen3", _llama),
        ("qwen3_moe", "Qwen3Moe", _llama),
        ("gemma", "Gemma", _gemma),
        ("gemma2", "Gemma2", _gemma),
        ("gemma3", "Gemma3", _gemma),
    ]
}
_registered: dict[type[nn.Module], Adapter] = {}


def register_adapter(module_type: type[nn.Module], forward: Adapter) -> None:
    """Make `convert` run modules of exactly this class as `forward(module, *args, **kwargs)`."""
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"register_adapter: module_type must be a subclass of nn.Module, but got {module_type!r}")
    if not callable(forward):
        raise TypeError(f"register_adapter: forward must be callable, but got {forward!r}")
    _registered[module_type] = forward


class Adapted:
    """Marks the subclass that `convert` makes of an adapted class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The subclass cannot be imported by name, so a pickle names the original.
        return new_adapted, (original_class(type(self)),), self.__getstate__()


def original_class(adapted: type) -> type[nn.Module]:
    return adapted.__bases__[1]


def new_adapted(original: type[nn.Module]) -> nn.Module:
    """Pickles refer to this function by name. With no adapter at hand, they load as the original class."""
    return object.__new__(adapted_class(original) or original)


def adapted_class(original: type) -> type[nn.Module] | None:
    adapter = _registered.get(original) or _BY_NAME.get(f"{original.__module__}.{original.__qualname__}")
    return None if adapter is None else _subclass(original, adapter)


@cache
def _subclass(original: type[nn.Module], adapter: Adapter) -> type[nn.Module]:
    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and compat.is_fx_leaf(self, args[0]):
            return compat.fx_call(self, *args, **kwargs)
        return adapter(self, *args, **kwargs)

    def scriptable_forward(self: Any, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._fused_forward(x)
        return self._original_forward(x)

    members: dict[str, Any] = {"forward": _fused_forward, "_fused_forward": _fused_forward}
    names = tuple(inspect.signature(original.forward).parameters)
    if len(names) == 2 == original.forward.__code__.co_argcount:
        # TorchScript cannot take *args. Callers may pass the one argument by the original's name.
        scriptable_forward.__code__ = scriptable_forward.__code__.replace(co_varnames=names)
        members["forward"] = scriptable_forward
        members["_original_forward"] = compat.renamed(original.forward, "_original_forward")
    return type(f"Fused{original.__name__}", (Adapted, original), members)

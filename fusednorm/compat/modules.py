"""torch.nn's base classes and hooks, and what fx and TorchScript need of a module."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules import batchnorm, instancenorm, normalization

from fusednorm.compat.names import find, private

P = ParamSpec("P")
T = TypeVar("T")

# These come from where they are defined, since other libraries replace the names in torch.nn.
if TYPE_CHECKING:
    BatchNormBase = batchnorm._BatchNorm
    InstanceNormBase = instancenorm._InstanceNorm
else:
    BatchNormBase, InstanceNormBase = batchnorm.BatchNorm1d.__base__, instancenorm.InstanceNorm1d.__base__
NormBase: Any = BatchNormBase.__base__
TORCH_NORMS = (NormBase, normalization.LayerNorm, normalization.RMSNorm, normalization.GroupNorm)

_forwards = itertools.count()
has_global_hooks = private("torch.nn.modules.module._has_any_global_hook", lambda: True)
# It makes `jit.script` emit an operator of torch's, which has the same signature, for calls to a function.
script_as = find("torch.jit._builtins._register_builtin") or (lambda *_: None)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`, so that a fusion may not bypass it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
        or "forward" in module.__dict__
    )


def members_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields it and all that it holds. torch calls `modules` on no submodule, so a model may use that name itself."""
    return (member for _, member in nn.Module.named_modules(module))


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Returns its parameters and then its buffers, without its children's."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def parameters_of(module: nn.Module) -> Iterator[nn.Parameter]:
    """As with `modules`, a model may have a `parameters` of its own."""
    return (p for member in members_of(module) for p in member._parameters.values() if p is not None)


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def original_class(kind: type) -> type[nn.Module]:
    """The class that a module had before it was converted."""
    return vars(kind).get("_original_class", kind)


def is_norm_module(module: nn.Module) -> bool:
    return isinstance(module, TORCH_NORMS) or hasattr(module, "_original_class")


def has_a_class_of_its_own(module: nn.Module) -> bool:
    """`parametrize` and `fully_shard` make one, and count on its bases later."""
    return nn.utils.parametrize.is_parametrized(module) or any(
        kind.__name__ == "FSDPModule" for kind in type(module).__mro__
    )


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def fx_leaf(function: Callable[P, T]) -> Callable[P, T]:
    """Under `fx.symbolic_trace`, record one call in place of the function's body."""

    @functools.wraps(function)
    def leaf(*args: P.args, **kwargs: P.kwargs) -> T:
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, Proxy):
            return cast(T, first.tracer.create_proxy("call_function", leaf, args, kwargs))
        return function(*args, **kwargs)

    return leaf


def is_fx_leaf(module: nn.Module, input: Any) -> bool:
    """Whether `fx.symbolic_trace` is calling `module` from a parent."""
    return isinstance(input, Proxy) and cast(Any, input.tracer).root is not module


def fx_call(module: nn.Module, input: Any, *rest: Any, **keywords: Any) -> Any:
    """Record one call of `module`, as fx does for torch.nn's, which keeps train and eval switchable."""
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(module), (input, *rest), keywords)


def script_like(function: Any, twin: Callable[..., Any]) -> None:
    """Make `jit.script` compile torch's `twin` in place of `function`."""
    function.__prepare_scriptable__ = lambda: twin


def renamed(function: Any, name: str) -> Any:
    """A copy of a method under another name, since TorchScript files a method under its `__name__`."""
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


def scripted_as(method: Callable[..., Any], original: Any) -> Any:
    """`method`, with the signature of `original`, whose source TorchScript then compiles in its place."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    # TorchScript follows `__wrapped__` to the source, but looks its names up in the globals of what it was given.
    namespace = getattr(original, "__globals__", globals())
    # Dynamo keeps its graphs, and its limit on them, with the code.
    code = forward.__code__.replace(co_name=f"forward_{next(_forwards)}")
    return functools.wraps(original)(FunctionType(code, namespace, closure=forward.__closure__))

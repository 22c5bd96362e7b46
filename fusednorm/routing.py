"""Decides which path a call takes. Private torch names are confined to this file."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx import Proxy
from torch.jit._builtins import _register_builtin
from torch.nn.modules import module as module_globals
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fusednorm import kernels

P = ParamSpec("P")
T = TypeVar("T")

BatchNormBase = _BatchNorm
NormBase = _NormBase
CUDA_AUTOCASTS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
TORCH, REFERENCE = ("torch", False), ("reference", False)

_PLAIN = (Tensor, nn.Parameter)
_TRACED = (*_PLAIN, FakeTensor, FunctionalTensor)
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage
_is_jit_tracing = torch._C._is_tracing
any_autocast_enabled = torch._C._is_any_autocast_enabled
transforms_active = torch._C._are_functorch_transforms_active


def _needs_plain_torch() -> bool:
    return transforms_active() or forward_ad._current_level >= 0


def _is_lazy(tensor: Tensor) -> bool:
    """Whether the tensor's values are not simply what lies at its address."""
    return not _has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor()


def route(x: Tensor, *others: Tensor | None) -> tuple[str, bool]:
    """The back end (or "torch"), and whether to reach its kernels through custom ops."""
    as_op = _is_compiling()
    # Not is_exporting(): in torch 2.11 Dynamo makes that true under torch.compile as well.
    if torch.compiler._is_exporting_flag if as_op else _is_jit_tracing():
        return TORCH
    for tensor in (x, *others):
        if tensor is not None and type(tensor) not in _PLAIN:
            if type(tensor) not in _TRACED:
                return TORCH
            as_op = True
    if x.is_nested:
        return TORCH
    backend = kernels.choose(x)
    if backend == "torch":
        return TORCH
    if backend == "reference" or _needs_plain_torch():
        return REFERENCE
    if as_op or _dispatch_modes():
        return backend, True
    return REFERENCE if _is_lazy(x) else (backend, False)


def route_backward(*gradients: Tensor | None) -> str:
    """ "kernel", "op", or "reference" where the backward must itself be differentiable or batched."""
    if torch.is_grad_enabled() or _needs_plain_torch():
        return "reference"
    path = "op" if _is_compiling() or _dispatch_modes() else "kernel"
    for gradient in gradients:
        if gradient is None:
            continue
        if type(gradient) in _PLAIN:
            if _is_lazy(gradient):
                return "reference"
        elif type(gradient) in _TRACED:
            path = "op"
        else:
            return "reference"
    return path


def wants_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble for torch.func, which `route` has already ruled out."""
    return cast(Any, super(torch.autograd.Function, function)).apply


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


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Make `jit.script` emit torch's operator, which has the same signature, for calls to `function`."""
    _register_builtin(function, operator)


def script_like(function: Any, twin: Callable[..., Any]) -> None:
    """Make `jit.script` compile torch's `twin` in place of `function`."""
    function.__prepare_scriptable__ = lambda: twin


def renamed(function: Any, name: str) -> Any:
    """A copy of a method under another name, since TorchScript files a method under its `__name__`."""
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`, so that a fusion may not bypass it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(cast(Any, name))


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of an asynchronous collective."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor

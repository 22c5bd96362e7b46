"""Every private name of torch that fusednorm uses, and the shims for fx and TorchScript."""

import dataclasses
import functools
import itertools
import logging
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame, guards
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.fx import Proxy
from torch.jit._builtins import _register_builtin
from torch.nn.modules import batchnorm, normalization
from torch.nn.modules import module as module_globals
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

P = ParamSpec("P")
T = TypeVar("T")

BatchNormBase = _BatchNorm
InstanceNormBase = _InstanceNorm
NormBase = _NormBase
# From where they are defined, since other libraries replace the names in torch.nn.
TORCH_NORMS = (_NormBase, normalization.LayerNorm, normalization.RMSNorm, normalization.GroupNorm)
CUDA_AUTOCASTS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
PLAIN_TENSORS = (Tensor, nn.Parameter)
TRACED_TENSORS = (FakeTensor, FunctionalTensor)

any_autocast_enabled = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
is_jit_tracing = torch._C._is_tracing
profiler_range = torch._C._profiler._RecordFunctionFast
leaves, map_leaves = _pytree.tree_leaves, _pytree.tree_map
real_tensors = _disable_current_modes
fake_tensors = FakeTensorMode
saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
transforms_active = torch._C._are_functorch_transforms_active


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def has_function_modes() -> bool:
    """The mode that sets a default device does not count."""
    if not torch._C._len_torch_function_stack():
        return False
    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def is_watched() -> bool:
    """Whether a mode, a tracer or a transform expects to see each operator that the user's code calls."""
    return bool(
        dispatch_modes() or has_function_modes() or transforms_active() or is_jit_tracing() or forward_ad_active()
    )


def dynamo_is_on() -> bool:
    from torch._dynamo import config, eval_frame

    return (
        eval_frame._stance.stance == "default" and not config.disable and os.environ.get("TORCHDYNAMO_DISABLE") != "1"
    )


def dynamo_settings(wanted: dict[str, Any]) -> Any:
    from torch._dynamo import config

    return config.patch({name: value for name, value in wanted.items() if hasattr(config, name)})


def run_if_compiled(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a graph that Dynamo has for the call, or else the function itself. torch.compile takes longer."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None or frames._stance.stance == "force_eager":
        return function(*arguments)
    prior = eval_frame.set_eval_frame(False)
    try:
        return function(*arguments)
    finally:
        eval_frame.set_eval_frame(prior)


def is_dynamos_refusal(error: Exception) -> bool:
    """Otherwise the traced code raised it, as it would have with real tensors."""
    is_unsupported = type(error).__name__ in ("Unsupported", "UserError") and "Observed exception" not in str(error)
    return is_unsupported or "NotImplementedError" in str(error)


@contextmanager
def unwatched() -> Iterator[None]:
    """The caller's modes, such as a default device or fake tensors, are off."""
    with real_tensors(), torch.inference_mode(False), ExitStack() as modes:
        while torch._C._len_torch_function_stack():
            modes.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_exporting() -> bool:
    # Not torch.compiler.is_exporting(): in torch 2.11 Dynamo makes that true under torch.compile as well.
    return torch.compiler._is_exporting_flag if torch.compiler.is_compiling() else is_jit_tracing()


def surely(condition: Any) -> bool:
    """False where it depends on a size that only the data will tell."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def depends_on_data(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes)


def is_lazy(tensor: Tensor) -> bool:
    """Whether the tensor's values are not simply what lies at its address."""
    return tensor.is_neg() or tensor._is_zerotensor()


def with_memory(tensor: Tensor) -> Tensor | None:
    """The tensor whose memory holds this one's values, under any wrappers of torch.func; None if there is none."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    is_ordinary = type(tensor) in PLAIN_TENSORS and has_storage(tensor) and not tensor.is_nested
    return tensor if is_ordinary and not tensor._is_zerotensor() else None


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A native test that other tensors are of the same kind as these, and are dispatched the same way.

    It covers type, dtype, device, shape, strides, `requires_grad` and dispatch keys. The keys show lazy
    negation, autocast, inference mode, tracing, torch.func and dispatch modes. One tensor given twice fails it.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes empty tensors past the dispatcher, as Inductor's code does. A GPU must be the current one."""
    if torch.are_deterministic_algorithms_enabled():  # the dispatcher then fills new memory
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    empty = cast(Any, guards)._empty_strided_cuda if device.type == "cuda" else cast(Any, guards)._empty_strided_cpu
    return functools.partial(empty, tuple(shape), tuple(strides), dtype)


def allocator_like(example: Tensor | None) -> Callable[[], Tensor | None]:
    return NoneType if example is None else allocator(example.shape, example.stride(), example.dtype, example.device)


def constant_under_compile(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable` for a callback, without importing Dynamo and at no cost for each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def undoing_its_effects(function: Callable[[], T]) -> T:
    """Call it. Inside a checkpoint, Dynamo would otherwise take entering a function mode for a lasting effect."""
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function)
    return function()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble for torch.func, which a plan has already ruled out."""
    cast(Any, function)._backward_cls.apply = function.backward  # spares the search for it on every call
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


def scripted_as(method: Callable[..., Any], original: Any) -> Any:
    """`method`, with the signature of `original`, whose source TorchScript then compiles in its place."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    # TorchScript follows `__wrapped__` to the source, but looks its names up in the globals of what it was given.
    namespace = getattr(original, "__globals__", globals())
    return functools.wraps(original)(FunctionType(forward.__code__, namespace, closure=forward.__closure__))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`, so that a fusion may not bypass it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._has_any_global_hook()
        or "forward" in module.__dict__
    )


def has_global_hooks_on_children(module: nn.Module) -> bool:
    return bool(module._modules and module_globals._has_any_global_hook())


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(cast(Any, name))


def all_gathered(tensor: Tensor, size: int, group: str) -> Tensor:
    """By a functional collective, since those are the only ones whose order a compiler keeps."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, size, group))


def all_reduced(tensor: Tensor, group: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group))


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of an asynchronous collective."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def can_hook_saved_tensors() -> bool:
    """Without displacing another hook, which only runs while it is innermost."""
    is_free = saved_tensors_hooks(True) is None and cast(Any, torch._C._autograd)._saved_tensors_hooks_is_enabled()
    return is_free and not transforms_active()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_plain_view(tensor: Tensor, base: Tensor) -> bool:
    return with_memory(tensor) is tensor and not is_lazy(tensor) and memory_of(tensor) == memory_of(base)


def is_direct(node: Any) -> bool:
    """Whether the autograd node is that of a Function given to `direct_apply`."""
    return "apply" in vars(type(node)) and isinstance(node, torch.autograd.function.BackwardCFunction)


def is_copy(node: Any) -> bool:
    return node.name() in ("ToCopyBackward0", "CloneBackward0")


def rearrangement(node: Any) -> Callable[[Tensor], Tensor] | None:
    """What the operator behind an autograd node did, if it only moved elements."""
    name = node.name()
    if name in ("AliasBackward0", "ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"):
        return operator.methodcaller("reshape", node._input_metadata[0].shape)
    if name not in ("TransposeBackward0", "PermuteBackward0"):
        return None
    saved = (node._saved_dim0, node._saved_dim1) if name == "TransposeBackward0" else node._saved_dims
    dims = [dim - 2**64 * (dim >= 2**63) for dim in saved]  # torch reads them back unsigned
    return operator.methodcaller("transpose" if name == "TransposeBackward0" else "permute", *dims)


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


def is_synchronised(module: nn.Module) -> bool:
    """Whether its batch statistics are those of a process group."""
    return isinstance(module, batchnorm.SyncBatchNorm) or hasattr(module, "_synchronised_over")


def group_of(module: Any) -> Any:
    return module.process_group if isinstance(module, batchnorm.SyncBatchNorm) else module._synchronised_over


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each operator that refuses its shapes."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def let_ddp_accept(kind: type) -> None:
    """DistributedDataParallel refuses any SyncBatchNorm on a CPU, since torch's own cannot run there."""
    ddp: Any = nn.parallel.DistributedDataParallel
    if (refuse := getattr(ddp, "_passing_sync_batchnorm_handle", None)) is None:
        return

    @functools.wraps(refuse)
    def refuse_the_others(self: Any, module: nn.Module) -> None:
        refuse(self, SimpleNamespace(modules=lambda: (m for m in module.modules() if not isinstance(m, kind))))

    ddp._passing_sync_batchnorm_handle = refuse_the_others


def likely(number: Any) -> Any:
    """The value that a symbolic number had when it was traced. A size that depends on data counts as 8."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    node: Any = number.node
    if node.has_hint():
        return node.hint
    known = getattr(node.shape_env, "backed_var_to_val", None) or node.shape_env.var_to_val
    return int(node.expr.xreplace({symbol: known.get(symbol, 8) for symbol in node.expr.free_symbols}))


def is_guardable_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, torch.SymFloat) and value.node.has_hint())


def guarded_float(value: Any) -> float:
    return value if isinstance(value, float) else value.node.guard_float("", 0)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def was_written(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_inference() or value._version > 0)


def is_tracing(values: Sequence[object]) -> bool:
    return any(type(value) in TRACED_TENSORS for value in values)


def is_checkpoint(function: object) -> bool:
    return getattr(function, "__name__", None) in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def checkpoint_options(subgraph: Any) -> dict[str, Any]:
    """Those that Dynamo keeps with the subgraph, and not with the call."""
    return {"context_fn": context} if (context := subgraph.meta.get("_checkpoint_context_fn")) else {}


def current_compilation() -> Any:
    """An object that is the same for all the graphs of one call of torch.compile."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.compiler_fn


def is_under_a_skipped_forward() -> bool:
    """Whether Dynamo gave up on a module, and is now compiling one of the pieces that it calls."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "forward" in itertools.takewhile("compile_wrapper".__ne__, names)


def is_computed_in_the_graph(tensor: Tensor) -> bool:
    """Of a traced tensor that needs a gradient. AOTAutograd gives a graph's inputs a node that only raises."""
    return tensor.grad_fn is not None and type(tensor.grad_fn).__name__ != "Error"


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def tensors_in(structure: Any) -> list[Tensor]:
    """In its tuples, lists, dicts and dataclasses."""
    found = list[Tensor]()
    for leaf in _pytree.tree_leaves(structure):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


ALLOCATION_MARK = "fusednorm::mark"


@contextmanager
def allocation_log() -> Iterator[list[int | None]]:
    """Afterwards it holds the bytes of each CPU allocation, negative for a release, and None at each mark."""
    changes: list[int | None] = []
    # Not Kineto, which writes to stderr whenever it starts.
    options = torch._C._profiler
    config = options.ProfilerConfig(
        options.ProfilerState.CPU, False, True, False, False, False, options._ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread]
    for event in sorted(events, key=events[0].cpu_elapsed_us):
        if event.kind() == "memory_alloc":
            changes.append(event.cpu_memory_usage())
        elif event.kind() == "push" and event.name() == ALLOCATION_MARK:
            changes.append(None)

"""Runs Dynamo on a converted class. Nobody asked for that, so the process is left as it was."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType
from typing import Any

import torch

from fusednorm.compat.dynamo import FUSING
from fusednorm.compat.names import Feature, find, private

# Of one class: its widths and settings, in each dtype and mode. Further kinds of call run as they were written.
MOST_GRAPHS = 64
SETTINGS = {
    # Dynamo's defaults spare guards that one model does not need, but that all the modules of a class do.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "force_parameter_static_shapes": False,
    "force_nn_module_property_static_shapes": False,
    "rewrite_assert_with_torch_assert": False,  # which raises another exception, or kills the GPU's context
    "invalidate_compile_context_weakrefs": True,  # `swap_tensors` refuses a weight that has a weak reference
    "record_runtime_overhead": False,
    "optimize_ddp": False,
    "suppress_errors": False,
    "recompile_limit": MOST_GRAPHS,
}
# Dynamo calls these around a trace. Each would outlast it.
_SKIPPED_CALLS = (
    "torch._dynamo.eval_frame.TorchPatcher.patch",  # distributions would stop checking their arguments
    "torch._dynamo.eval_frame.install_generation_tagging_init",  # it wraps `nn.Module.__init__`
    "torch._dynamo.variables.builder.VariableBuilder.mark_static_input",  # it gives each weight an attribute
    # These three put back what Dynamo found, which rewinds other threads and pins a precision that was inherited.
    "torch.random.set_rng_state",
    "torch.cuda.set_rng_state",
    "torch._C._set_fp32_precision_setter",
)
TRACING = Feature(
    "fusednorm leaves norm classes other than torch's as they were written",
    *FUSING.paths,
    *_SKIPPED_CALLS,
    *(f"torch._dynamo.config.{name}" for name in SETTINGS),
    "torch._dynamo.config.disable",
    "torch.compiler.config.dynamic_sources",
    "torch._C._dynamo.eval_frame.set_eval_frame",
    "torch._dynamo.eval_frame._stance",
    "torch._dynamo.trace_rules.get_torch_obj_rule_map",
    "torch._guards.TracingContext.get_traced_code",
    "torch.cuda._is_compiled",
    "torch.utils._triton",
)

_set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame")
# In torch 2.11, Dynamo's settings are those of all threads. A fork waits, or its child would find this held for ever.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def has_default_stance() -> bool:
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance is None or (stance.stance == "default" and stance.backend is None)


@cache
def _obstacle_to_importing() -> str | None:
    try:
        with _lock, signals_deferred():
            importlib.import_module("torch._dynamo")
    except OSError as error:  # it makes a folder for its cache
        return f"torch.compile cannot start: {error}"
    return None


def obstacle_to_tracing() -> str | None:
    """Returns why Dynamo cannot trace now, if it cannot. This imports it."""
    switched_off = "torch.compile is switched off"
    if not has_default_stance() or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return switched_off
    if obstacle := _obstacle_to_importing():
        return obstacle
    if not TRACING.is_available():
        return f"this torch has no {TRACING.missing}"
    return switched_off if find("torch._dynamo.config.disable") else None


def run_if_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a graph that Dynamo has for the call, or else the function itself. torch.compile takes longer."""
    prior = _set_eval_frame(False)
    try:
        return function(*arguments)
    finally:
        _set_eval_frame(prior)


def traced_code() -> list[CodeType]:
    """Returns the code of each function that the trace in progress has gone through."""
    return find("torch._guards.TracingContext.get_traced_code")()


@contextmanager
def _answering_on_this_thread(path: str, answer: object = None) -> Iterator[None]:
    """In the block the function does nothing and returns `answer`, but for other threads."""
    owner_path, _, name = path.rpartition(".")
    owner, thread = find(owner_path), threading.get_ident()
    original, as_stored = getattr(owner, name), vars(owner)[name]

    def by_thread(*args: Any, **kwargs: Any) -> Any:
        return answer if threading.get_ident() == thread else original(*args, **kwargs)

    setattr(owner, name, by_thread)
    try:
        yield
    finally:
        setattr(owner, name, as_stored)


@contextmanager
def _cuda_hidden() -> Iterator[None]:
    """Dynamo asks for CUDA's random state, stream and capability. A process that has done so cannot fork a worker."""
    try:
        with _answering_on_this_thread("torch.cuda._is_compiled", False):
            yield
    finally:
        # Or a later torch.compile would believe that there is no GPU for Triton.
        for function in vars(find("torch.utils._triton")).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Dynamo would take an exception from a handler, such as a time limit's, for a fault of the code that it traces."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    # KeyboardInterrupt passes through Dynamo, and asyncio's handlers raise nothing.
    handlers = {
        number: handler
        for number, handler in handlers.items()
        if callable(handler)
        and handler is not signal.default_int_handler
        and not getattr(handler, "__module__", "").startswith("asyncio")
    }
    received: list[tuple[int, Any]] = []
    for number in handlers:
        signal.signal(number, lambda number, frame: received.append((number, frame)))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)


@contextmanager
def isolated_trace(dynamic_sources: str, draws_from_python: bool) -> Iterator[None]:
    """Sets Dynamo up for one trace. The sizes of the arguments that the pattern names are dynamic from the start.

    Dynamo really makes a forward's calls of Python's `random`, so for such a one it must still put that state back.
    """
    with _lock, ExitStack() as stack:
        find("torch._dynamo.trace_rules.get_torch_obj_rule_map")()  # it must not remember a replacement
        stack.enter_context(find("torch._dynamo.config").patch(SETTINGS))
        stack.enter_context(find("torch.compiler.config").patch(dynamic_sources=dynamic_sources))
        for path in _SKIPPED_CALLS:
            stack.enter_context(_answering_on_this_thread(path))
        if not draws_from_python:
            stack.enter_context(_answering_on_this_thread("random.setstate"))
        if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():
            stack.enter_context(_cuda_hidden())
        yield

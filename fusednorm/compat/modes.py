"""The modes, tracers and transforms that may be watching this thread."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.autograd import forward_ad

from fusednorm.compat.names import essential, private

dispatch_modes = essential("torch._C._len_torch_dispatch_stack", 0)
transforms_active = essential("torch._C._are_functorch_transforms_active", False)
is_jit_tracing = private("torch._C._is_tracing", lambda: torch._C._get_tracing_state() is not None)
any_autocast_enabled = private(
    "torch._C._is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
)
real_tensors = private("torch.utils._python_dispatch._disable_current_modes", nullcontext)
_function_modes = essential("torch._C._len_torch_function_stack", 0)
_function_mode_at = essential("torch._C._get_function_stack_at", None)
_without_the_top_mode = private("torch.overrides._pop_mode_temporarily", nullcontext)
essential("torch.autograd.forward_ad._current_level", None)


def forward_ad_active() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def has_function_modes() -> bool:
    """The mode that sets a default device does not count."""
    count = _function_modes()
    return count > 1 or (count == 1 and type(_function_mode_at(0)).__name__ != "DeviceContext")


def is_watched() -> bool:
    """Whether something expects to see each operator that the user's code calls."""
    return bool(
        dispatch_modes() or has_function_modes() or transforms_active() or is_jit_tracing() or forward_ad_active()
    )


def is_debugged() -> bool:
    """Whether a debugger, or a tool for coverage, expects to see each line."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or (
        monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None
    )


@contextmanager
def unwatched() -> Iterator[None]:
    """The caller's modes, such as a default device or fake tensors, are off."""
    with real_tensors(), ExitStack() as modes:
        for _ in range(_function_modes()):
            modes.enter_context(_without_the_top_mode())
        yield


def is_exporting() -> bool:
    if not torch.compiler.is_compiling():
        return bool(is_jit_tracing())
    # In torch 2.11, Dynamo makes the public function true under torch.compile as well.
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))

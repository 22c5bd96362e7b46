"""Dynamo changes the process that it runs in. Nobody asked for a converted class to be compiled, so that is undone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fusednorm.compat.names import find


@contextmanager
def _replaced_on_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    original, thread = getattr(owner, name), threading.get_ident()

    def by_thread(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, by_thread)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def cuda_left_uninitialised() -> Iterator[None]:
    """Dynamo asks for CUDA's random state, stream and capability. A process that has done so cannot fork a worker."""
    if torch.cuda.is_initialized() or not torch.backends.cuda.is_built():
        yield
        return
    find("torch._dynamo.trace_rules.get_torch_obj_rule_map")()  # it must not remember the replacement
    try:
        with _replaced_on_this_thread(torch.cuda, "_is_compiled", lambda: False):
            yield
    finally:
        # Or a later torch.compile would believe that there is no GPU for Triton.
        for function in vars(find("torch.utils._triton")).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()

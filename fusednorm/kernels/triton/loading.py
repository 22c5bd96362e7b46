"""Has Triton compile a kernel and load it, also where its cache is read-only or the card is full."""

from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton


def _load(compiled: Any) -> None:
    if getattr(compiled, "module", True) is None:
        compiled._run = None  # after an attempt that failed, Triton would count the kernel as loaded
    try:
        compiled.run  # noqa: B018 (this loads the code, which is what tells its registers)
    except RuntimeError as error:
        compiled._run = None  # so that Triton's public launch tries again too
        if "out of memory" not in str(error):
            raise
        # Searches for the largest batch know torch's error, by its class or by its first words.
        raise torch.OutOfMemoryError(f"CUDA out of memory. There is no room to load {compiled.name}.") from error


def _compiled_and_loaded(compile_kernel: Callable[[], Any]) -> Any:
    compiled = compile_kernel()
    try:
        _load(compiled)
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()  # the driver cannot use what torch's allocator has kept
        _load(compiled)
    return compiled


def loaded(compile_kernel: Callable[[], Any]) -> Any:
    """Returns the compiled kernel, ready to launch on the current device."""
    try:
        return _compiled_and_loaded(compile_kernel)
    except OSError:
        # Triton cannot compile without writing to its cache, but needs no file once the kernel is loaded.
        with TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return _compiled_and_loaded(compile_kernel)

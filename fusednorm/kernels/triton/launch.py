"""Launches a Triton kernel on its input's device, skipping Triton's argument binder after the first call."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

# Triton's interpreter keeps the running program in global state.
_interpreter_lock = threading.Lock()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no specialisation on the values of integers, so sizes cause no rebuilds."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


class Launcher:
    """A kernel takes tensors, then numbers annotated `tl.int64` or `tl.float64`, then constants.

    So dtypes, alignments and constants are all that a build depends on, and they make a cheap key.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self.interpreted = not isinstance(function, triton.JITFunction)
        self.builds: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        programs: int,
        warps: int,
        tensors: tuple[Any, ...],
        numbers: tuple[float, ...],
        constants: tuple[Any, ...],
    ) -> None:
        if not programs:
            return
        if self.interpreted:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.function[(programs,)](*tensors, *numbers, *constants, num_warps=warps)
            return
        device = tensors[0].get_device()
        if device < 0:
            raise RuntimeError("the triton back end got a CPU tensor: set TRITON_INTERPRET=1 before importing Triton")
        if device == torch.cuda.current_device():
            self.run_compiled(device, programs, warps, tensors, numbers, constants)
        else:
            with torch.cuda.device(device):
                self.run_compiled(device, programs, warps, tensors, numbers, constants)

    def run_compiled(
        self,
        device: int,
        programs: int,
        warps: int,
        tensors: tuple[Any, ...],
        numbers: tuple[float, ...],
        constants: tuple[Any, ...],
    ) -> None:
        key = (device, warps, constants, *[t if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors])
        if (build := self.builds.get(key)) is not None:
            build[programs, 1, 1](*tensors, *numbers, *constants)
            return
        build = self.function[(programs,)](*tensors, *numbers, *constants, num_warps=warps)
        if torch.version.hip is None:  # AMD builds also depend on the size of each tensor's storage
            self.builds[key] = build

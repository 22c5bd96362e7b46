"""Builds a Triton kernel once for each mix of dtypes and constants, and then calls its own launcher directly."""

import inspect
from collections.abc import Callable, Sequence
from itertools import count
from math import gcd
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import MockTensor

from fusednorm.kernels import forks
from fusednorm.kernels.contracts import Launch
from fusednorm.kernels.layout import picker, picking
from fusednorm.kernels.triton import occupancy

_data_ptr = Tensor.data_ptr
# The devices on which the probe has seen a direct launch compute the right value.
direct_devices: set[int] = set()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no specialisation on the values of integers, so sizes cause no rebuilds."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


class Launcher:
    """A kernel takes tensors, then numbers annotated `tl.int64` or `tl.float64`, then constants.

    So dtypes, alignments and constants are all that a build depends on.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self.interpreted = not isinstance(function, triton.JITFunction)
        parameters = inspect.signature(function.fn).parameters.values()
        self.numbers = [p.name for p in parameters if p.annotation is tl.int64 or p.annotation is tl.float64]
        self.constants = [p.name for p in parameters if p.annotation is tl.constexpr]
        self.builds: dict[tuple[Any, ...], Build] = {}

    def build(self, warps: int, examples: Sequence[Tensor | None], **constants: Any) -> "Build":
        """For tensors of these dtypes, on the first one's device."""
        dtypes = tuple([None if example is None else example.dtype for example in examples])
        device = next(example.get_device() for example in examples if example is not None)
        key = (device, warps, dtypes, tuple([constants[name] for name in self.constants]))
        return self.builds.get(key) or self.builds.setdefault(key, Build(self, *key))


def _entry(compiled: Any) -> tuple[Any, ...]:
    return compiled.run, compiled.function, compiled.packed_metadata


class Build:
    def __init__(
        self,
        launcher: Launcher,
        device: int,
        warps: int,
        dtypes: tuple[torch.dtype | None, ...],
        constants: tuple[Any, ...],
    ) -> None:
        self.launcher, self.device, self.warps, self.constants = launcher, device, warps, constants
        self.misaligned: dict[tuple[bool, ...], Any] = {}
        # From the tensors to those present; and from a null and their pointers to the kernel's arguments.
        self.present, places = picker(dtypes), count(1)
        self.spread = picking([0 if dtype is None else next(places) for dtype in dtypes])
        if launcher.interpreted:
            self.wave = occupancy.wave(device, warps, occupancy.ASSUMED_REGISTERS, 0)
        else:
            self.compiled = self._compile([None if dtype is None else MockTensor(dtype) for dtype in dtypes])
            self.wave = occupancy.wave(device, warps, self.compiled.n_regs, self.compiled.metadata.shared)

    def _compile(self, tensors: Sequence[Any]) -> Any:
        numbers = [0] * len(self.launcher.numbers)
        # Triton marks a kernel as ready before it has loaded it, so no other thread may look until then.
        with forks.compiling, torch.cuda.device(self.device):
            compiled = self.launcher.function.run(
                *tensors, *numbers, *self.constants, num_warps=self.warps, grid=(1,), warmup=True
            )
            compiled.run  # noqa: B018 (this loads the code, which is what tells its registers)
        return compiled

    def _entry_for(self, tensors: Sequence[Tensor | None], pointers: Sequence[int]) -> tuple[Any, ...]:
        key = tuple([pointer % 16 == 0 for pointer in pointers])
        return _entry(self.misaligned.get(key) or self.misaligned.setdefault(key, self._compile(tensors)))

    def bind(self, programs: int, directly: bool = False, /, **numbers: float) -> Launch:
        """The launch takes the kernel's tensors in order. Their device must be the current one."""
        function, warps = self.launcher.function, self.warps
        scalars = (*[numbers[name] for name in self.launcher.numbers], *self.constants)

        def through_triton(*tensors: Tensor | None) -> None:
            with forks.compiling:  # this too may build, and the interpreter keeps its program in global state
                function[(programs,)](*tensors, *scalars, num_warps=warps)

        def interpreted(*tensors: Tensor | None) -> None:
            with np.errstate(all="ignore"):
                through_triton(*tensors)

        if not programs:
            return lambda *_: None
        if self.launcher.interpreted:
            return interpreted
        if directly or self.device in direct_devices:
            return self._direct_launch(programs, scalars, through_triton)
        return through_triton

    def _direct_launch(self, programs: int, scalars: tuple[Any, ...], through_triton: Launch) -> Launch:
        """It skips Triton's binding of arguments, which takes longer than a small kernel runs."""
        aligned, device, runtime = _entry(self.compiled), self.device, triton.knobs.runtime
        current_stream = triton.runtime.driver.active.get_current_stream

        present, spread = self.present, self.spread

        def launch(*tensors: Tensor | None) -> None:
            hook = runtime.launch_enter_hook
            if getattr(hook, "calls", hook):  # a profiler of Triton's is listening
                return through_triton(*tensors)
            # Given integers, the launcher does not ask the driver about each pointer.
            pointers = (0, *map(_data_ptr, present(tensors)))
            start, handle, metadata = aligned if gcd(16, *pointers) == 16 else self._entry_for(tensors, pointers)
            start(
                programs, 1, 1, current_stream(device), handle, metadata, None, None, None, *spread(pointers), *scalars
            )

        return launch

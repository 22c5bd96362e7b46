"""Builds a Triton kernel once for each mix of dtypes and constants, and then calls its own launcher directly."""

import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, wraps
from itertools import count
from math import gcd
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import MockTensor

from fusednorm.kernels import forks
from fusednorm.kernels.description import Buffer, dtypes_of
from fusednorm.kernels.layout import picker, picking
from fusednorm.kernels.triton import occupancy
from fusednorm.kernels.triton.loading import loaded
from fusednorm.kernels.triton.native import NativeLaunch, NativeLauncher, NativeLaunches, native_launcher

P = ParamSpec("P")
T = TypeVar("T")
_data_ptr = Tensor.data_ptr
# The devices on which the probe has seen a direct launch compute the right value.
direct_devices: set[int] = set()


class _Planning(threading.local):
    def __init__(self) -> None:
        self.unbuilt: list[Build] = []  # what the description in the making has asked for


_planning = _Planning()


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

    def build(self, warps: int, examples: Sequence[Tensor | Buffer | None], **constants: Any) -> "Build":
        """For tensors of these dtypes, on the first one's device. It has fewer STAGES if those would not fit."""
        dtypes = dtypes_of(examples)
        device = next(example.get_device() for example in examples if example is not None)
        key = (device, warps, dtypes, tuple([constants[name] for name in self.constants]))
        build = self.builds.get(key) or self.builds.setdefault(key, Build(self, *key))
        if not build.is_ready:
            _planning.unbuilt.append(build)
        if build.shortage is not None and "STAGES" in self.constants and constants["STAGES"] > 1:
            return self.build(warps, examples, **constants | {"STAGES": constants["STAGES"] - 1})
        return build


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
        # These are guesses until it is ready.
        self.wave, self.spills = occupancy.wave(device, warps, occupancy.ASSUMED_REGISTERS, 0), 0
        self.shortage: str | None = None  # of the card's shared memory or threads
        self.dtypes, self.is_ready = dtypes, launcher.interpreted

    def _compiled(self, tensors: Sequence[Any] | None = None) -> Any:
        """By default it is for aligned tensors."""
        tensors = tensors or [None if dtype is None else MockTensor(dtype) for dtype in self.dtypes]
        numbers = [0] * len(self.launcher.numbers)
        return self.launcher.function.run(
            *tensors, *numbers, *self.constants, num_warps=self.warps, grid=(1,), warmup=True
        )

    def compile(self, tensors: Sequence[Any] | None = None) -> Any:
        # Triton marks a kernel as ready before it has loaded it, so no other thread may look until then.
        with forks.compiling, torch.cuda.device(self.device):
            return loaded(lambda: self._compiled(tensors))

    def compile_aside(self) -> None:
        """Leaves it in Triton's cache, for a thread that holds the lock. That meets any error again, and handles it."""
        with suppress(Exception), torch.cuda.device(self.device):
            self._compiled().run  # noqa: B018 (in Triton 3.6, this compiles its launcher)

    def get_ready(self) -> None:
        if self.is_ready:
            return
        try:
            self.compiled = compiled = self.compile()
        except triton.OutOfResources as error:
            self.shortage = str(error)
        else:
            self.wave = occupancy.wave(self.device, self.warps, compiled.n_regs, compiled.metadata.shared)
            self.spills = compiled.n_spills
        self.is_ready = True

    @cached_property
    def native(self) -> NativeLauncher | None:
        return native_launcher(self.compiled)

    def entry_for(self, tensors: Sequence[Tensor | None], pointers: Sequence[int]) -> tuple[Any, ...]:
        key = tuple([pointer % 16 == 0 for pointer in pointers])
        return _entry(self.misaligned.get(key) or self.misaligned.setdefault(key, self.compile(tensors)))

    def bind(self, programs: int, directly: bool = False, /, **numbers: float) -> "BoundKernel":
        if self.shortage is not None:
            raise RuntimeError(f"this card cannot hold fusednorm's {self.launcher.function.__name__}: {self.shortage}")
        scalars = (*[numbers[name] for name in self.launcher.numbers], *self.constants)
        is_direct = self.is_ready and not self.launcher.interpreted and (directly or self.device in direct_devices)
        return (DirectKernel if is_direct and programs else BoundKernel)(self, programs, scalars)


class BoundKernel:
    """A build with its grid and its numbers. It takes the kernel's tensors in order, on the current device."""

    def __init__(self, build: Build, programs: int, scalars: tuple[Any, ...]) -> None:
        self.build, self.programs, self.scalars = build, programs, scalars

    def __call__(self, *tensors: Tensor | None) -> None:
        if not self.programs:
            return
        build = self.build
        launch = build.launcher.function[(self.programs,)]
        # The interpreter keeps its program in global state, and computes with NumPy.
        with forks.compiling, np.errstate(all="ignore"):
            try:
                launch(*tensors, *self.scalars, num_warps=build.warps)
            except (OSError, RuntimeError):
                if build.launcher.interpreted:
                    raise
                build.compile(tensors)  # misaligned tensors need another build, which Triton alone may have failed at
                launch(*tensors, *self.scalars, num_warps=build.warps)


class DirectKernel(BoundKernel):
    """It skips Triton's binding of arguments, which takes longer than a small kernel runs."""

    def __init__(self, build: Build, programs: int, scalars: tuple[Any, ...]) -> None:
        super().__init__(build, programs, scalars)
        self.aligned, self.knobs = _entry(build.compiled), triton.knobs.runtime
        self.current_stream = triton.runtime.driver.active.get_current_stream

    def __call__(self, *tensors: Tensor | None) -> None:
        hook, build = self.knobs.launch_enter_hook, self.build
        if getattr(hook, "calls", hook):  # a profiler of Triton's is listening
            return BoundKernel.__call__(self, *tensors)
        # Given integers, the launcher does not ask the driver about each pointer.
        pointers = (0, *map(_data_ptr, build.present(tensors)))
        start, handle, metadata = self.aligned if gcd(16, *pointers) == 16 else build.entry_for(tensors, pointers)
        stream = self.current_stream(build.device)
        start(self.programs, 1, 1, stream, handle, metadata, None, None, None, *build.spread(pointers), *self.scalars)

    @staticmethod
    def joined(launches: Sequence[tuple[Any, Sequence[int | None]]]) -> NativeLaunches | None:
        """Takes a pass's kernels, each with the places of its tensors. Returns one call for all, if there is one."""
        if not all(isinstance(kernel, DirectKernel) and kernel.build.native for kernel, _ in launches):
            return None
        native = [
            NativeLaunch(kernel.build.native, kernel.programs, places, kernel.scalars) for kernel, places in launches
        ]
        return NativeLaunches(native, launches[0][0].build.device)


def _get_ready_side_by_side(builds: list[Build]) -> None:
    with forks.compiling:
        if len(builds) > 1:
            with ThreadPoolExecutor(len(builds)) as threads:
                threads.map(Build.compile_aside, builds)
        for build in builds:
            build.get_ready()


def building(primitive: Callable[P, T]) -> Callable[P, T]:
    """A first description shows which kernels a call needs. Once those are built, the next knows their registers."""

    @wraps(primitive)
    def describe(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            _planning.unbuilt = unbuilt = list[Build]()
            launches = primitive(*args, **kwargs)
            if not unbuilt:
                return launches
            _get_ready_side_by_side(list(dict.fromkeys(unbuilt)))

    return describe

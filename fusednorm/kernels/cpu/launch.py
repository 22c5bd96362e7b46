"""Compiles kernels for each mix of dtypes, and runs several of them in one native call.

A kernel is `fn(first, last, arguments)`: it runs tasks [first, last), and `arguments[0]` is a named
tuple of pointers and then numbers. Tasks are cut by shape alone, so any number of threads gives the
same bits. Only dtypes make a new build: options are tested at run time, which costs next to nothing.
"""

import ctypes
import hashlib
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, get_type_hints

import torch
from numba import cfunc, types

from fusednorm.kernels.cpu import team
from fusednorm.kernels.cpu.memory import Pointer, PointerType

# Below this many elements, waking the threads costs more than they save.
SERIAL_BELOW = 32768
# With fewer slabs than this for each thread, some threads would stand idle at the end.
FEWEST_SLABS = 4

Kernel = Callable[[int, int, Any], None]
_SOURCES = hashlib.sha256(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
_OPENMP = ctypes.CDLL(torch._C.__file__)
_TEAM_CALLS = [
    ctypes.cast(getattr(_OPENMP, name, 0), ctypes.c_void_p).value or 0
    for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
]
_parallel = getattr(_OPENMP, "GOMP_parallel", None)  # None where torch has no GNU-style OpenMP
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None


def _after_fork() -> None:
    # The parent's OpenMP threads do not exist in a child, and waiting for them would hang.
    global _parallel
    _parallel = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def in_double(kernel: Any) -> Any:
    """Marks a kernel that computes in float64, whatever its tensors hold."""
    kernel.double = True
    return kernel


# Compiled code lives only as long as these objects.
_builds: dict[tuple[Any, str], Any] = {}


def _compile(function: Any, signature: Any, variant: str) -> int:
    """The address of the machine code."""
    if (build := _builds.get((function, variant))) is None:
        # Numba keys its disk cache on the function's own file alone, and processes that add different
        # signatures to one entry can swap them. A name per variant and per source tree avoids both.
        named = FunctionType(function.__code__, function.__globals__)
        named.__qualname__ = f"{function.__name__}_{variant}_{_SOURCES[:8]}"
        try:
            build = cfunc(signature, cache=True, error_model="numpy")(named)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            build = cfunc(signature, error_model="numpy")(named)  # nowhere to write the cache
    return int(_builds.setdefault((function, variant), build).address)


def _number_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)


def _build(kernel: Kernel, record: Any, dtypes: tuple[torch.dtype | None, ...]) -> int:
    """Pointers that the kernel does not name stay untyped, so their dtypes make no new build."""
    element = types.float64 if dtypes[0] is torch.float64 else types.float32
    # An absent tensor takes the dtype that it is most likely to have when present.
    absent = str(dtypes[0]).removeprefix("torch.")
    if hasattr(kernel, "double"):
        absent, element = element.name, types.float64
    storage = {
        name: absent if dtype is None else str(dtype).removeprefix("torch.")
        for name, dtype in zip(record._fields, dtypes, strict=False)
        if name in kernel.__code__.co_names
    }
    members = [
        PointerType(storage[name], element)
        if name in storage
        else types.int64
        if kind is Pointer
        else _number_type(kind)
        for name, kind in get_type_hints(record).items()
    ]
    signature = types.void(types.int64, types.int64, types.CPointer(types.NamedTuple(members, record)))
    variant = "".join(name[0] + name[-2:] for name in (element.name, *storage.values()))
    return _compile(kernel, signature, f"{record.__name__}_{variant}")


@cache
def _worker() -> tuple[int, Callable[[bytes], None]]:
    address = _compile(team.work, types.void(types.CPointer(types.int64)), "team")
    return address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


class Pipeline:
    """Kernels that run in order on one `record` of arguments, in the precision of its first tensor.

    The first `together` kernels run slab by slab where they can, so that each finds in cache what the last
    one read. A slab is an equal share of each kernel's tasks that needs nothing from the other shares.
    """

    def __init__(self, record: Any, *kernels: Kernel, together: int = 1) -> None:
        self.record, self.kernels, self.together = record, kernels, together
        codes = [
            "Q" if kind is Pointer else "d" if kind is float else "q" * len(getattr(kind, "_fields", "1"))
            for kind in get_type_hints(record).values()
        ]
        fixed_bytes = 8 * (team.KERNELS - team.THREAD_NUMBER + len(kernels))
        self.pack = struct.Struct(f"Qq{fixed_bytes}s{len(kernels)}q{''.join(codes)}").pack
        self.variants: dict[tuple[torch.dtype | None, ...], bytes] = {}

    def _prepare(self, dtypes: tuple[torch.dtype | None, ...]) -> bytes:
        """The words of a job that only the dtypes change."""
        words = [
            *_TEAM_CALLS,
            self.together,
            len(self.kernels),
            *(_build(k, self.record, dtypes) for k in self.kernels),
        ]
        return self.variants.setdefault(dtypes, struct.pack(f"{len(words)}Q", *words))

    def __call__(
        self, tasks: tuple[int, ...], slabs: int, elements: int, tensors: tuple[Any, ...], numbers: tuple[float, ...]
    ) -> None:
        """Run each kernel's tasks, over about `elements` values. A tensor that is None is a null pointer."""
        dtypes, pointers = [], []
        for tensor in tensors:
            dtypes.append(None if tensor is None else tensor.dtype)
            pointers.append(0 if tensor is None else tensor.data_ptr())
        fixed = self.variants.get(tuple(dtypes)) or self._prepare(tuple(dtypes))
        address, work = _worker()
        if elements < SERIAL_BELOW or _parallel is None or (threads := torch.get_num_threads()) == 1:
            work(self.pack(0, slabs, fixed, *tasks, *pointers, *numbers))
            return
        claims = (ctypes.c_int64 * (threads * team.CLAIMS_PER_THREAD))()
        slabs = slabs if slabs >= FEWEST_SLABS * threads else 0
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        _parallel(address, self.pack(ctypes.addressof(claims), slabs, fixed, *tasks, *pointers, *numbers), threads, 0)

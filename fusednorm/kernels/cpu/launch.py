"""Compiles kernels for each mix of dtypes, and runs several of them in one native call.

A kernel is `fn(first, last, arguments)`: it runs tasks [first, last), and `arguments[0]` is a named
tuple of pointers and then numbers. Tasks are cut by shape alone, so any number of threads gives the
same bits. Only dtypes make a new build: options are tested at run time, which costs next to nothing.
"""

import ctypes
import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch
from numba import cfunc, types
from torch import Tensor

from fusednorm.kernels.contracts import Launch
from fusednorm.kernels.cpu import team
from fusednorm.kernels.cpu.memory import Pointer, PointerType
from fusednorm.kernels.cpu.pages import prefer_huge_pages, wants_huge_pages
from fusednorm.kernels.layout import picker

# Below this many elements, waking the threads costs more than they save.
SERIAL_BELOW = 32768
# With fewer slabs than this for each thread, some threads would stand idle at the end.
FEWEST_SLABS = 4
# The fields of any record that are new memory of the input's size.
LARGE_RESULTS = ("y", "total", "dx", "dresidual")

Kernel = Callable[[int, int, Any], None]
_data_ptr = Tensor.data_ptr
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
    if "batches" in storage:
        storage["batches"] = "int64"
    members = [
        PointerType(storage[name], element)
        if name in storage
        else types.int64
        if kind is Pointer
        else _number_type(kind)
        for name, kind in record.__annotations__.items()
    ]
    signature = types.void(types.int64, types.int64, types.CPointer(types.NamedTuple(members, record)))
    variant = "".join(name[0] + name[-2:] for name in (element.name, *storage.values()))
    return _compile(kernel, signature, f"{record.__name__}_{variant}")


@cache
def _worker() -> tuple[int, Callable[[bytes], None]]:
    address = _compile(team.work, types.void(types.CPointer(types.int64)), "team")
    return address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


class _Variant(NamedTuple):
    """What only the dtypes change in a job."""

    kernels: bytes
    present: Callable[..., Sequence[Tensor]]
    pack: Callable[..., bytes]  # leaves a null pointer for each tensor that is not present


class Pipeline:
    """Kernels that run in order on one `record` of arguments, in the precision of its first tensor.

    The first `together` kernels run slab by slab where they can, so that each finds in cache what the last
    one read. A slab is an equal share of each kernel's tasks that needs nothing from the other shares.
    """

    def __init__(self, record: Any, *kernels: Kernel, together: int = 1) -> None:
        self.record, self.kernels, self.together = record, kernels, together
        kinds = list(record.__annotations__.values())
        self.pointers = kinds.count(Pointer)
        self.fresh = [index for index, name in enumerate(record._fields) if name in LARGE_RESULTS]
        self.numbers = struct.Struct("".join(_code(kind) for kind in kinds[self.pointers :]))
        self.tasks = struct.Struct(f"{len(kernels)}q")
        self.variants: dict[tuple[torch.dtype | None, ...], _Variant] = {}

    def _prepare(self, dtypes: tuple[torch.dtype | None, ...]) -> _Variant:
        addresses = [_build(kernel, self.record, dtypes) for kernel in self.kernels]
        words = [*_TEAM_CALLS, self.together, len(self.kernels), *addresses]
        kernels = struct.pack(f"{len(words)}Q", *words)
        pointers = "".join("8x" if dtype is None else "Q" for dtype in dtypes)
        job = struct.Struct(f"Qq{len(kernels) + self.tasks.size}s{pointers}{self.numbers.size}s")
        return self.variants.setdefault(dtypes, _Variant(kernels, picker(dtypes), job.pack))

    def bind(self, arguments: Any, tasks: tuple[int, ...], elements: int, slabs: int = 0) -> Launch:
        """Plan each kernel's tasks, over about `elements` values. `arguments` holds examples of the tensors.

        The launch takes the record's tensors in order.
        """
        examples, (address, work) = arguments[: self.pointers], _worker()
        dtypes = tuple([None if example is None else example.dtype for example in examples])
        kernels, present, pack = self.variants.get(dtypes) or self._prepare(dtypes)
        stages, numbers = kernels + self.tasks.pack(*tasks), self.numbers.pack(*_flattened(arguments[self.pointers :]))

        def serially(*tensors: Tensor | None) -> None:
            work(pack(0, slabs, stages, *map(_data_ptr, present(tensors)), numbers))

        if elements < SERIAL_BELOW:
            return serially
        large = [index for index in self.fresh if wants_huge_pages(examples[index])]

        def on_the_team(*tensors: Tensor | None) -> None:
            for index in large:
                prefer_huge_pages(cast(Tensor, tensors[index]))
            if _parallel is None or (threads := torch.get_num_threads()) == 1:
                return serially(*tensors)
            claims = (ctypes.c_int64 * (threads * team.CLAIMS_PER_THREAD))()
            shared_slabs = slabs if slabs >= FEWEST_SLABS * threads else 0
            job = pack(ctypes.addressof(claims), shared_slabs, stages, *map(_data_ptr, present(tensors)), numbers)
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            _parallel(address, job, threads, 0)

        return on_the_team


def _code(kind: Any) -> str:
    return {int: "q", float: "d"}.get(kind) or "q" * len(kind._fields)


def _flattened(numbers: Iterable[Any]) -> Iterator[float]:
    for number in numbers:
        yield from number if isinstance(number, tuple) else (number,)

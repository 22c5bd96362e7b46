"""Runs several kernels in one native call, on one thread or on torch's OpenMP team.

Tasks are cut by shape alone, so any number of threads gives the same bits.
"""

import ctypes
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from numba import types
from torch import Tensor

from fusednorm.kernels import forks
from fusednorm.kernels.cpu import team
from fusednorm.kernels.cpu.build import Constant, Dtypes, Kernel, build_kernels, compile_function
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.description import Buffer, Launch, dtypes_of
from fusednorm.kernels.layout import picker
from fusednorm.kernels.pages import prefer_huge_pages, wants_huge_pages

# Below this many elements, waking the threads costs more than they save.
SERIAL_BELOW = 32768
# With fewer slabs than this for each thread, some threads would stand idle at the end.
FEWEST_SLABS = 4
# The fields of any record that are new memory of the input's size.
LARGE_RESULTS = ("y", "total", "dx", "dresidual", "dgate")

_data_ptr = Tensor.data_ptr
_OPENMP = ctypes.CDLL(torch._C.__file__)
_TEAM_CALLS = [
    ctypes.cast(getattr(_OPENMP, name, 0), ctypes.c_void_p).value or 0
    for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier", "fegetenv", "fesetenv")
]
_parallel: Any = getattr(_OPENMP, "GOMP_parallel", None)  # None where torch has no GNU-style OpenMP
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None


@cache
def _warn_of_one_thread() -> None:
    # Only the parent has the OpenMP threads of a forked process, and waiting for them would hang.
    cause = "this process was forked" if _parallel else "this build of torch does not share its OpenMP threads"
    warnings.warn(
        f"fusednorm's CPU kernels run on one thread, since {cause}. With torch's {torch.get_num_threads()} threads its "
        "own norms may be faster: FUSEDNORM_BACKEND=torch runs those.",
        RuntimeWarning,
        stacklevel=2,
    )


@cache
def _worker() -> tuple[int, Callable[[bytes], None]]:
    address = compile_function(team.work, (types.CPointer(types.int64),), "team")
    return address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


class Pipeline:
    """Kernels that run in order on one `record` of arguments, in the precision of its first tensor.

    The first `together` kernels run slab by slab where they can, so that each finds in cache what the last
    one read. A slab is an equal share of each kernel's tasks that needs nothing from the other shares.
    """

    def __init__(self, record: Any, *kernels: Kernel, together: int = 1) -> None:
        self.record, self.kernels, self.together = record, kernels, together
        self.jobs: dict[tuple[Any, ...], Job] = {}
        self.tensor_names = [name for name, kind in record.__annotations__.items() if kind is Pointer]

    def in_order(self, tensors: dict[str, Any]) -> list[Any]:
        """Returns those that the record names. The rest of its tensors are absent."""
        return [*map(tensors.get, self.tensor_names)]

    def job(self, dtypes: Dtypes, **constants: int) -> "Job":
        """Returns the kernels, built for these dtypes of the record's tensors and these values of its constants."""
        key = (dtypes, *constants.items())
        return self.jobs.get(key) or self.jobs.setdefault(key, Job(self, dtypes, constants))

    def launch(
        self,
        tensors: Sequence[Tensor | Buffer | None],
        *,
        tasks: Sequence[int],
        elements: int,
        numbers: Sequence[float],
        slabs: int = 0,
        **constants: int,
    ) -> Launch:
        """Takes the record's tensors and numbers in order, and each kernel's count of tasks."""
        return Launch(BoundJob(self.job(dtypes_of(tensors), **constants), tasks, elements, numbers, slabs), tensors)


class Job:
    def __init__(self, pipeline: Pipeline, dtypes: Dtypes, constants: dict[str, int]) -> None:
        record, count = pipeline.record, len(pipeline.kernels)
        constants = {name: constants[name] for name, kind in record.__annotations__.items() if kind is Constant}
        addresses = build_kernels(pipeline.kernels, record, dtypes, constants)
        header = [*_TEAM_CALLS, pipeline.together, count, *addresses]
        self.header, self.pack_tasks = struct.pack(f"{len(header)}Q", *header), struct.Struct(f"{count}q").pack
        numbers = struct.Struct("".join(map(_code, list(record.__annotations__.values())[len(dtypes) :])))
        pointers = "".join("8x" if dtype is None else "Q" for dtype in dtypes)  # an absent tensor is a null pointer
        self.pack = struct.Struct(f"Qq{len(self.header) + 8 * count}s{pointers}{numbers.size}s").pack
        self.pack_numbers, self.present = numbers.pack, picker(dtypes)
        self.large_results = [
            (place, dtype.itemsize)
            for place, (name, dtype) in enumerate(zip(record._fields, dtypes, strict=False))
            if name in LARGE_RESULTS and dtype is not None
        ]
        self.address, self.work = _worker()


class BoundJob:
    """A job with each kernel's number of tasks, over about `elements` values, and with all the record's numbers."""

    __slots__ = ("elements", "job", "numbers", "slabs", "stages")

    def __init__(self, job: Job, tasks: Sequence[int], elements: int, numbers: Sequence[float], slabs: int = 0) -> None:
        self.job, self.elements, self.slabs = job, elements, slabs
        self.stages, self.numbers = job.header + job.pack_tasks(*tasks), job.pack_numbers(*numbers)

    def __call__(self, *tensors: Any) -> None:
        """Takes the record's tensors in order."""
        job = self.job
        pointers = map(_data_ptr, job.present(tensors))
        if self.elements >= SERIAL_BELOW:
            for place, itemsize in job.large_results:
                if wants_huge_pages(itemsize * self.elements):
                    prefer_huge_pages(tensors[place])
            if (threads := _usable_threads()) > 1:
                shared = (ctypes.c_int64 * (team.ENVIRONMENT_WORDS + threads * team.CLAIMS_PER_THREAD))()
                _OPENMP.fegetenv(shared)
                claims = ctypes.addressof(shared) + 8 * team.ENVIRONMENT_WORDS
                slabs = self.slabs if self.slabs >= FEWEST_SLABS * threads else 0
                # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
                _parallel(job.address, job.pack(claims, slabs, self.stages, *pointers, self.numbers), threads, 0)
                return
        job.work(job.pack(0, self.slabs, self.stages, *pointers, self.numbers))


def _usable_threads() -> int:
    threads = torch.get_num_threads()
    if threads > 1 and (_parallel is None or forks.is_child):
        _warn_of_one_thread()
        return 1
    return threads


def _code(kind: Any) -> str:
    return {int: "q", Constant: "q", float: "d"}.get(kind) or "q" * len(kind._fields)

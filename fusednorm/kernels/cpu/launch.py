"""Runs several kernels in one native call, on one thread or on torch's OpenMP team.

Tasks are cut by shape alone, so any number of threads gives the same bits.
"""

import ctypes
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from numba import types
from torch import Tensor

from fusednorm.kernels import forks
from fusednorm.kernels.contracts import Launch
from fusednorm.kernels.cpu import team
from fusednorm.kernels.cpu.build import Constant, Kernel, build_kernels, compile_function
from fusednorm.kernels.cpu.memory import Pointer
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
_parallel = getattr(_OPENMP, "GOMP_parallel", None)  # None where torch has no GNU-style OpenMP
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
    address = compile_function(team.work, (types.CPointer(types.int64),), "team", lambda: None)
    return address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


class _Variant(NamedTuple):
    """What only the dtypes and the constants change in a job."""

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
        self.constants = [name for name, kind in record.__annotations__.items() if kind is Constant]
        self.variants: dict[tuple[Any, ...], _Variant] = {}

    def _prepare(self, dtypes: tuple[torch.dtype | None, ...], values: tuple[int, ...]) -> _Variant:
        constants = dict(zip(self.constants, values, strict=True))
        addresses = build_kernels(self.kernels, self.record, dtypes, constants)
        words = [*_TEAM_CALLS, self.together, len(self.kernels), *addresses]
        kernels = struct.pack(f"{len(words)}Q", *words)
        pointers = "".join("8x" if dtype is None else "Q" for dtype in dtypes)
        job = struct.Struct(f"Qq{len(kernels) + self.tasks.size}s{pointers}{self.numbers.size}s")
        return self.variants.setdefault((dtypes, values), _Variant(kernels, picker(dtypes), job.pack))

    def bind(self, arguments: Any, tasks: tuple[int, ...], elements: int, slabs: int = 0) -> Launch:
        """Plan each kernel's tasks, over about `elements` values. `arguments` holds examples of the tensors.

        The launch takes the record's tensors in order.
        """
        examples = arguments[: self.pointers]
        dtypes = tuple([None if example is None else example.dtype for example in examples])
        key = dtypes, tuple([getattr(arguments, name) for name in self.constants])
        kernels, present, pack = self.variants.get(key) or self._prepare(*key)
        address, work = _worker()
        flat: list[float] = []
        for number in arguments[self.pointers :]:
            flat += number if isinstance(number, tuple) else (number,)
        stages, numbers = kernels + self.tasks.pack(*tasks), self.numbers.pack(*flat)

        def serially(*tensors: Tensor | None) -> None:
            work(pack(0, slabs, stages, *map(_data_ptr, present(tensors)), numbers))

        if elements < SERIAL_BELOW:
            return serially
        large = [index for index in self.fresh if wants_huge_pages(examples[index], elements)]

        def on_the_team(*tensors: Tensor | None) -> None:
            for index in large:
                prefer_huge_pages(cast(Tensor, tensors[index]))
            if (threads := torch.get_num_threads()) == 1:
                return serially(*tensors)
            if _parallel is None or forks.is_child:
                _warn_of_one_thread()
                return serially(*tensors)
            shared = (ctypes.c_int64 * (team.ENVIRONMENT_WORDS + threads * team.CLAIMS_PER_THREAD))()
            _OPENMP.fegetenv(shared)
            claims = ctypes.addressof(shared) + 8 * team.ENVIRONMENT_WORDS
            shared_slabs = slabs if slabs >= FEWEST_SLABS * threads else 0
            job = pack(claims, shared_slabs, stages, *map(_data_ptr, present(tensors)), numbers)
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            _parallel(address, job, threads, 0)

        return on_the_team


def _code(kind: Any) -> str:
    return {int: "q", Constant: "q", float: "d"}.get(kind) or "q" * len(kind._fields)

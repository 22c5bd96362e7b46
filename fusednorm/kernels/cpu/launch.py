"""Compiles a kernel for each mix of dtypes, and runs its tasks on torch's OpenMP threads.

A kernel is `fn(first, last, arguments)`: it runs tasks [first, last), and `arguments[0]` is the
tuple of its pointers and then its numbers. Tasks are cut by shape alone, so any number of threads
gives the same bits. One build serves serial and threaded launches, and borrowing torch's threads
spares a second pool that would compete with them for the cores.
"""

import ctypes
import hashlib
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import cfunc, types

from fusednorm.kernels.cpu.memory import PointerType
from fusednorm.kernels.cpu.vector import I32, Lowering, primitive

# Below this many elements, waking the threads costs more than they save.
SERIAL_BELOW = 32768

_SOURCES = hashlib.sha256(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
_KernelCall = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_TEAM_HEADER = struct.Struct("4q")
_forked = False


def _after_fork() -> None:
    # The parent's OpenMP threads do not exist in a child, and waiting for them would hang.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _compile(function: Any, signature: Any, variant: str) -> Any:
    # Numba keys its disk cache on the function's own file alone, and processes that add different
    # signatures to one entry can swap them. A name per variant and per source tree avoids both.
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{variant}_{_SOURCES[:8]}"
    try:
        return cfunc(signature, cache=True, error_model="numpy")(named)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return cfunc(signature, error_model="numpy")(named)  # nowhere to write the cache


@primitive
def _ask(typing: Any, address: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(address), emit


@primitive
def _run_tasks(typing: Any, header: Any, first: Any, last: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = [args[1], args[2], builder.gep(args[0], [I32(_TEAM_HEADER.size // 8)])]
        kernel = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.inttoptr(builder.load(args[0]), kernel.as_pointer()), operands)

    return types.void(header, first, last), emit


def _share(header: Any) -> None:
    tasks, thread, threads = header[1], _ask(header[2]), _ask(header[3])
    _run_tasks(header, tasks * thread // threads, tasks * (thread + 1) // threads)


@cache
def _team() -> Callable[[int, int, bytes, int], None] | None:
    """A function that runs a kernel on every thread; None where torch has no GNU-style OpenMP."""
    runtime = ctypes.CDLL(torch._C.__file__)
    if not hasattr(runtime, "GOMP_parallel"):
        return None
    parallel = runtime.GOMP_parallel
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None
    queries = [ctypes.cast(f, ctypes.c_void_p).value for f in (runtime.omp_get_thread_num, runtime.omp_get_num_threads)]
    share = _compile(_share, types.void(types.CPointer(types.int64)), "team")

    def run(kernel: int, tasks: int, arguments: bytes, threads: int) -> None:
        parallel(share.address, _TEAM_HEADER.pack(kernel, tasks, *queries) + arguments, threads, 0)

    return run


class Kernel:
    """Computes in the precision of its first tensor, or in float64 if `double`.

    Only dtypes make a new build. Options are tested at run time, which costs next to nothing.
    """

    def __init__(self, function: Callable[..., None], double: bool = False) -> None:
        self.function, self.double = function, double
        self.variants: dict[tuple[torch.dtype, ...], tuple[Any, Any, Any]] = {}

    def _build(self, dtypes: tuple[torch.dtype, ...], integers: int, floats: int) -> tuple[Any, Any, Any]:
        element = types.float64 if self.double or dtypes[0] is torch.float64 else types.float32
        names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        members = [PointerType(name, element) for name in names] + [types.int64] * integers + [types.float64] * floats
        signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(members)))
        compiled = _compile(self.function, signature, "".join(name[0] + name[-2:] for name in names))
        pack = struct.Struct(f"{len(dtypes)}Q{integers}q{floats}d").pack
        return self.variants.setdefault(dtypes, (compiled, _KernelCall(compiled.address), pack))

    def __call__(
        self,
        tasks: int,
        elements: int,
        tensors: tuple[Any, ...],
        integers: tuple[int, ...],
        floats: tuple[float, ...] = (),
    ) -> None:
        """Run `tasks` tasks over about `elements` values. None is a null pointer, typed like the first tensor."""
        absent = tensors[0].dtype
        key = tuple([absent if t is None else t.dtype for t in tensors])
        compiled, serial, pack = self.variants.get(key) or self._build(key, len(integers), len(floats))
        arguments = pack(*[0 if t is None else t.data_ptr() for t in tensors], *integers, *floats)
        threads = 1 if elements < SERIAL_BELOW or tasks < 2 or _forked else torch.get_num_threads()
        if threads > 1 and (team := _team()):
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            team(compiled.address, tasks, arguments, threads)
        else:
            serial(0, tasks, arguments)

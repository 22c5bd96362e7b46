"""The native loop that hands a job's tasks to the threads of torch's OpenMP team.

Borrowing torch's threads spares a second pool that would compete with them for the cores.
A job is an array of 64-bit words: the header named below, each stage's kernel, each stage's number of
tasks, and then the arguments that all stages share.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.vector import I32, Lowering, primitive

# TOGETHER is how many leading stages run slab by slab. CLAIMS is null in a job for one thread.
CLAIMS, SLABS, THREAD_NUMBER, TEAM_SIZE, BARRIER, GET_ENVIRONMENT, SET_ENVIRONMENT, TOGETHER, STAGES, KERNELS = range(
    10
)
# A thread that ends its own chunks takes its neighbours', so a core that is slow or shared holds up no other.
CHUNKS, NEIGHBOURS = 16, 3
CLAIMS_PER_THREAD = 8  # a counter for each stage; threads' counters are a cache line apart
ENVIRONMENT_WORDS = 8  # room for C's `fenv_t`. The caller's lies just before the counters


@primitive
def _ask(typing: Any, address: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(address), emit


@primitive
def _tell(typing: Any, address: Any, argument: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(I32, [args[1].type]).as_pointer()), [args[1]])

    return types.int32(address, types.int64), emit


@primitive
def _new_environment(typing: Any) -> Lowering:
    """The address of room on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.ptrtoint(cgutils.alloca_once(builder, word, ENVIRONMENT_WORDS), word)

    return types.int64(), emit


@primitive
def _claim(typing: Any, address: Any) -> Lowering:
    """Add one to a shared counter, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = args[0].type
        return builder.atomic_rmw("add", builder.inttoptr(args[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(types.int64), emit


@primitive
def _call(typing: Any, address: Any, first: Any, last: Any, job: Any, skipped: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = [args[1], args[2], builder.gep(args[3], [args[4]])]
        kernel = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.inttoptr(args[0], kernel.as_pointer()), operands)

    return types.void(address, types.int64, types.int64, job, skipped), emit


@inlined
def _run(job: Any, stage: int, together: int, first: int, last: int) -> None:
    """Tasks [first, last) of one stage, or slabs [first, last) of several."""
    tasks, arguments = KERNELS + job[STAGES], KERNELS + 2 * job[STAGES]
    if together == 1:
        _call(job[KERNELS + stage], first, last, job, arguments)
        return
    for slab in range(first, last):
        for index in range(together):
            share = job[tasks + index] // job[SLABS]
            _call(job[KERNELS + index], slab * share, slab * share + share, job, arguments)


@inlined
def _run_chunks(job: Any, stage: int, together: int, count: int, owner: int, threads: int) -> None:
    """What nobody has claimed yet of one thread's share."""
    while True:
        claimed = _claim(job[CLAIMS] + 8 * (owner * CLAIMS_PER_THREAD + stage))
        if claimed >= CHUNKS:
            return
        # A second sweep runs backwards, to start on what is still in cache.
        chunk = owner * CHUNKS + (CHUNKS - 1 - claimed if stage else claimed)
        first, last = count * chunk // (threads * CHUNKS), count * (chunk + 1) // (threads * CHUNKS)
        if first < last:
            _run(job, stage, together, first, last)


def work(job: Any) -> None:
    thread, threads = (_ask(job[THREAD_NUMBER]), _ask(job[TEAM_SIZE])) if job[CLAIMS] else (0, 1)
    own_environment = _new_environment()
    if thread:
        # `set_flush_denormal` reaches only its own thread, and a chunk's bits must not depend on who takes it.
        _tell(job[GET_ENVIRONMENT], own_environment)
        _tell(job[SET_ENVIRONMENT], job[CLAIMS] - 8 * ENVIRONMENT_WORDS)
    stage = 0
    while stage < job[STAGES]:
        together = job[TOGETHER] if stage == 0 and job[SLABS] else 1
        count = job[SLABS] if together > 1 else job[KERNELS + job[STAGES] + stage]
        if threads == 1:
            _run(job, stage, together, 0, count)
        else:
            if stage:
                _ask(job[BARRIER])
            for neighbour in range(min(threads, 1 + NEIGHBOURS)):
                _run_chunks(job, stage, together, count, (thread + neighbour) % threads, threads)
        stage += together
    if thread:
        _tell(job[SET_ENVIRONMENT], own_environment)

"""Threads, forks and unusual machines."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import fusednorm
import helpers
from cases import CASES
from fusednorm import compat
from fusednorm.kernels import forks
from fusednorm.kernels.cpu import build, launch
from helpers import assert_near, on_kernels, randn, run_python

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")


def step(name, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = CASES[name].fused(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, y.detach() + 1)]


def test_python_threads(backend, threads):
    threads(2)
    shape = (40, 8, 200) if backend == "cpu" else (3, 4, 9)
    jobs = [(name, CASES[name].inputs(shape, offset=i)) for i in range(8) for name in ("layer_norm", "batch_norm")]

    together = threading.Barrier(4)  # or a pool may do all the jobs on one thread

    def run(job):
        together.wait(60)
        with fusednorm.use_backend(backend):
            return step(*job)

    with ThreadPoolExecutor(4) as pool:
        for got, job in zip(pool.map(run, jobs), jobs, strict=True):
            assert all(map(torch.equal, got, step(*job)))


@needs_fork
def test_forked_workers_after_the_parent_used_its_threads(cpu, threads, teams):
    threads(2)
    x = randn(300, 400)
    want = fusednorm.var(x, 1)
    assert teams == [2]

    def in_worker(_):
        torch.set_num_threads(2)  # the parent's threads are gone, and waiting for them would hang
        launch._warn_of_one_thread.cache_clear()
        with pytest.warns(RuntimeWarning, match="this process was forked"):
            return fusednorm.var(x, 1)

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork", timeout=120
    )
    assert [torch.equal(got, want) for got in loader] == [True] * 4


FORK_BEFORE_IMPORT = """
import os, signal, torch
torch.set_num_threads(2)
x = torch.randn(2000, 2000).exp()
if not (child := os.fork()):
    signal.alarm(240)
    import fusednorm
    fusednorm.functional.layer_norm(x, (2000,))
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_child_that_is_the_first_to_import_fusednorm():
    done = run_python("-c", FORK_BEFORE_IMPORT)
    assert done.stdout == "0\n" and "this process was forked" in done.stderr


@needs_fork
@pytest.mark.parametrize("lock", [forks.compiling, global_compiler_lock], ids=["fusednorm's", "the program's own"])
def test_a_fork_waits_for_a_compile_in_another_thread(lock):
    started = threading.Event()

    def compile_slowly():
        with lock:
            started.set()
            time.sleep(0.3)

    threading.Thread(target=compile_slowly).start()
    started.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        with forks.compiling, global_compiler_lock:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_numba_disable_jit_leaves_the_norms_to_torch():
    script = "import torch, fusednorm; print(fusednorm.var(torch.tensor([1., 2., 6.])).item())"
    done = run_python("-c", script, NUMBA_DISABLE_JIT="1")
    assert done.stdout == "7.0\n" and "NUMBA_DISABLE_JIT" in done.stderr


def test_a_thousand_batch_sizes_grow_neither_kernels_nor_memory(cpu):
    def sweep(sizes):
        for size in sizes:
            x, ones = torch.empty(size, 4, 2).uniform_(), torch.ones(4)
            step("layer_norm", [x, ones[:2], ones[:2]])
            step("batch_norm", [x, ones, ones])
            fusednorm.var(x, 0)
        gc.collect()
        return len(build._builds), tracemalloc.get_traced_memory()[0]

    sweep([2])
    tracemalloc.start()
    try:
        builds, memory = sweep(range(300, 1500))  # a plan cache's table grows once more when it first turns over
        later_builds, later_memory = sweep(range(1500, 2500))
    finally:
        tracemalloc.stop()
    assert later_builds == builds and later_memory - memory < 100_000


@pytest.mark.parametrize(
    ("name", "shape"),
    [("layer_norm", (2**26 // width, width)) for width in (256, 4096, 16384, 2**20)]
    + [("batch_norm", shape) for shape in [(2**18, 256), (2**15, 2048), (256, 64, 4096), (512, 2048, 49)]],
    ids=str,
)
def test_scratch_stays_under_a_tenth_of_a_large_input(backend, fresh_plans, monkeypatch, name, shape):
    binder = launch if backend == "cpu" else pytest.importorskip("fusednorm.kernels.triton.launch")
    for kind in {"BoundJob", "BoundKernel", "DirectKernel"} & set(vars(binder)):
        monkeypatch.setattr(getattr(binder, kind), "__call__", lambda *_: None)  # only the allocations matter
    allocator, allocated = compat.empty_strided, []

    def counted(device):
        return lambda *layout: allocated.append(allocator(device)(*layout)) or allocated[-1]

    x = torch.empty(shape, dtype=torch.bfloat16, device=helpers.DEVICE, requires_grad=True)
    weight = x.new_ones(shape[1], requires_grad=True)
    for module in compat, compat.tensors:
        monkeypatch.setattr(module, "empty_strided", counted)
    torch.autograd.grad(CASES[name].fused(x, weight, weight), x, x.detach())
    assert 0 < sum(t.nbytes for t in allocated if t.dtype == torch.float32) < x.nbytes / 10


EVERY_HALF = """
import torch
from fusednorm import functional as fn
def identity(x, dtype):
    zero = torch.zeros(x.shape, dtype=dtype)
    return fn.batch_norm(x, torch.zeros(1), torch.ones(1), eps=0.0, residual=zero)
def store(values, dtype):
    return fn.layer_norm(torch.zeros_like(values), values.shape, bias=values, out_dtype=dtype)
for dtype in torch.float16, torch.bfloat16:
    halves = torch.arange(-2**15, 2**15).short().view(dtype)
    wide = identity(halves[None, None], torch.float32).flatten()
    torch.testing.assert_close(wide, halves.float(), rtol=0, atol=0, equal_nan=True)
    ties = (wide[1:].double() + wide[:-1].double()).div(2).float()
    values = torch.cat([wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65520., 1e9])])
    torch.testing.assert_close(store(values, dtype), values.to(dtype), rtol=0, atol=0, equal_nan=True)
print("exact")
"""
NORMS = """
from cases import CASES
from helpers import assert_near, channels_last
for name in "batch_norm_add_relu", "group_norm_silu", "layer_norm", "var_mean":
    x, *rest = CASES[name].inputs((5, 70, 3, 19), offset=0 if "relu" in name else 1e4)
    for arranged in x, channels_last(x):
        got, want = CASES[name].fused(arranged, *rest), CASES[name].exact(*(t.double() for t in (x, *rest)))
        assert_near(got[0], want[0])
from fusednorm.kernels.cpu.vector import LANES
print("near", LANES)
"""


def test_every_half_value_converts_exactly(cpu, capsys):
    with on_kernels():
        exec(EVERY_HALF, {})
    assert capsys.readouterr().out == "exact\n"


def test_a_processor_with_no_extensions():
    """It has the narrower vectors, and converts halves in software."""
    assert run_python("-c", EVERY_HALF + NORMS, NUMBA_CPU_NAME="generic").stdout == "exact\nnear 16\n"


def test_without_openmp_kernels_run_serially_and_say_so(cpu, threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(launch, "_parallel", None)
    launch._warn_of_one_thread.cache_clear()
    x = randn(300, 400)
    with pytest.warns(RuntimeWarning, match="run on one thread.*FUSEDNORM_BACKEND=torch") as caught:
        for _ in range(2):
            assert_near(fusednorm.var(x, 1), x.double().var(1))
    assert len(caught) == 1


def test_every_thread_treats_denormals_as_the_caller_does(cpu, threads):
    threads(2)
    x, weight = randn(8192, 64).exp(), torch.full((64,), 2e-38)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        flushed = fusednorm.functional.layer_norm(x, (64,), weight)
    finally:
        torch.set_flush_denormal(False)
    denormal = fusednorm.functional.layer_norm(x, (64,), weight).abs() < torch.finfo(torch.float32).tiny
    assert denormal[-1].any() and not flushed[denormal].any() and x.mul(1e-40)[-1].all()

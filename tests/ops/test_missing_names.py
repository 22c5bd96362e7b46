"""The next torch or Numba may drop any private name. Models must still load, and give right results."""

import re
from pathlib import Path

import pytest
import torch

import fusednorm
from fusednorm.measuring import memory_of
from helpers import run_python

SCRIPT = """
import multiprocessing, pickle, pkgutil, sys, warnings
import numba, torch, torch._dynamo

class MyNorm(torch.nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()

def use_without(path):
    torch.set_num_threads(1)
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.BatchNorm1d(4), MyNorm()), torch.randn(5, 4)
    step = lambda: torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x)[0]
    want, (owner, _, name) = step(), path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    held = getattr(owner, name)
    delattr(owner, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fusednorm
        if path.startswith("torch"):  # this torch still needs it itself
            setattr(owner, name, held)
        model = pickle.loads(pickle.dumps(fusednorm.convert(model)))
        for _ in range(3):
            torch.testing.assert_close(step(), want, atol=1e-4, rtol=1e-4)
    assert sum(name in str(warning.message) for warning in caught) <= 1

for path in sys.argv[1:]:
    (child := multiprocessing.get_context("fork").Process(target=use_without, args=(path,))).start()
    child.join()
    print(path if child.exitcode else "", end=" ")
"""
SOURCES = "".join(path.read_text() for path in Path(fusednorm.__file__).with_name("compat").glob("*.py"))
# A method of a class of torch's own C code cannot be deleted.
NAMED = set(re.findall(r'(?:private|essential|find)\(\s*"(torch\.(?!Tensor|_dynamo)[\w.]+)"', SOURCES))
# torch itself needs these two to define a custom op.
TORCHS = sorted(NAMED - {"torch._C._dispatch_has_kernel_for_dispatch_key", "torch.jit._builtins._register_builtin"})
OTHERS = [
    "torch._C._dynamo.guards._empty_strided_cpu",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.nn.modules.instancenorm._InstanceNorm._apply_instance_norm",
    "numba.core.ccallback.CFunc",
    "numba.core.compiler.CompileResult._rebuild",
    "numba.misc.appdirs.AppDirs",
]


@pytest.mark.slow
def test_it_imports_and_trains_without_any_one_of_them():
    assert len(TORCHS) > 15
    done = run_python("-c", SCRIPT, *TORCHS, *OTHERS)
    assert not done.stdout.split(), done.stderr[-3000:]


def test_importing_patches_nothing_and_ddp_waits_for_a_sync_batch_norm():
    script = """
import torch
from torch import nn
owners = [torch, torch.Tensor, nn, nn.functional, nn.Module, nn.parallel.DistributedDataParallel]
before = [dict(vars(owner)) for owner in owners]
changed = lambda: [k for owner, old in zip(owners, before) for k, v in old.items() if vars(owner)[k] is not v]
import fusednorm
print(changed())
fusednorm.convert(torch.nn.SyncBatchNorm(2))
print(changed())
"""
    assert run_python("-c", script).stdout.split() == ["[]", "['_passing_sync_batchnorm_handle']"]


def test_allocations_are_counted_without_the_legacy_profiler(monkeypatch):
    def measured():
        return memory_of(lambda: torch.ones(1000), lambda y: y + y, torch.device("cpu"))

    want = measured()
    monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    assert measured() == want == (4000, 8000)

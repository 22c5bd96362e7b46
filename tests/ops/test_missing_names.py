"""The next torch or Numba may drop any private name. Models must still load, and give right results."""

import re
from pathlib import Path

import pytest
import torch

import fusednorm
from fusednorm import compat
from fusednorm.measuring import memory_of
from helpers import run_python

SCRIPT = """
import multiprocessing, os, pickle, pkgutil, sys, warnings
import numba, torch, torch._dynamo, torch.distributed as dist
from torch import nn

class MyNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.after = nn.Identity()
    def forward(self, x):
        return self.after(x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())

def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), MyNorm(), nn.LayerNorm(4))

def step(model):
    x = torch.linspace(0, 99, 80).sin().view(20, 4).requires_grad_()
    return torch.autograd.grad(model(x).sin().sum(), x)[0]

def hide_from_fusednorm(path):
    # torch still needs the name itself, and so finds it where it is.
    resolve = pkgutil.resolve_name
    def without(name):
        if name == path:
            raise AttributeError(path)
        return resolve(name)
    pkgutil.resolve_name = without

def use_without(path):
    torch.set_num_threads(1)
    plain, (owner, _, name) = new_model(), path.rpartition(".")
    want = step(plain)
    plain[4].after.register_forward_hook(lambda _, given, y: y + y * y)
    want_hooked = step(plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if sys.argv[1] == "delete":
            owner = pkgutil.resolve_name(owner)
            held = getattr(owner, name)
            delattr(owner, name)
        else:
            hide_from_fusednorm(path)
        import fusednorm
        if sys.argv[1] == "delete" and path.startswith("torch"):  # this torch still needs it itself
            setattr(owner, name, held)
        model = pickle.loads(pickle.dumps(fusednorm.convert(new_model(), recompute=True)))
        check = lambda model, want=want: torch.testing.assert_close(step(model), want, atol=1e-3, rtol=1e-3)
        check(model), check(model)
        check(torch.compile(lambda x: model(x), backend="fusednorm"))
        check(torch.compile(lambda x: model(x), backend="eager"))
        with model[4].after.register_forward_hook(lambda _, given, y: y + y * y):
            check(model, want_hooked)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        fusednorm.compat.known_groups[dist.group.WORLD.group_name] = dist.group.WORLD
        fusednorm.ops.distributed.ranks_to_sync = lambda group: f"{dist.group.WORLD.group_name}/1"
        check(fusednorm.SyncBatchNorm.convert_sync_batchnorm(model))
    said = sum(path in str(warning.message) for warning in caught)
    assert said == 1 if sys.argv[1] == "hide" else said <= 1, said

# What every child would otherwise load for itself.
torch.set_num_threads(1)
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
for path in sys.argv[2:]:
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
    done = run_python("-c", SCRIPT, "delete", *TORCHS, *OTHERS)
    assert not done.stdout.split(), done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["RECOMPUTING", "TRACING", "FUNCTIONAL_COLLECTIVES"])
def test_a_feature_is_switched_off_whole_with_one_warning(feature):
    assert getattr(compat, feature).is_available() and set(compat.FUSING.paths) < set(compat.TRACING.paths)
    done = run_python("-c", SCRIPT, "hide", *getattr(compat, feature).paths)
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

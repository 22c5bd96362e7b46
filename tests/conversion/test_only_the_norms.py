"""`convert` changes the norms and nothing else: not the process, the weights, or the meaning of a forward."""

import bdb
import contextlib
import copy
import gc
import os
import random
import signal
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusednorm
from cases import CASES
from foreign import assert_same, centred, converted, module_of, rms
from fusednorm.graph import forward as front_end
from helpers import as_tuple, assert_near, on_kernels, primitive_calls, randn, run_python

MY_NORM = """
import torch, fusednorm
from torch import nn
class MyNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.ones(8)), nn.Buffer(torch.ones(8))
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight * self.scale
"""


def test_a_model_with_only_torchs_norms_starts_no_compiler_and_runs_none_of_its_code():
    script = """
import sys, torch, fusednorm
from torch import nn
def layer(name, forward, **members):
    module = type(name, (nn.Module,), {"forward": forward, "dim": property(lambda self: 1 / 0)})()
    for key, value in members.items():
        setattr(module, key, value)
    return module
with torch.device("meta"):
    model = nn.Sequential(
        layer("Swish", lambda self, x: x * x.sigmoid()),
        layer("Pool", lambda self, x: x.clamp(min=1e-6).pow(3).mean((2, 3))),
        layer("Experts", lambda self, x: (x @ self.table).sum(0), table=nn.Parameter(torch.empty(2**12, 2**12, 2**12))),
        layer("PreNorm", lambda self, x: self.layer(self.norm(x)) + x, norm=nn.LayerNorm(8), layer=nn.Linear(8, 8)),
        nn.BatchNorm1d(8),
    )
model.append(torch.jit.script(nn.Sequential(nn.ReLU(), nn.Linear(8, 8))))
print(fusednorm.explain(fusednorm.convert(model, recompute=True)).splitlines()[-1], "torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).stdout.strip() == "2 of 2 fused False"


def test_a_probe_allocates_nothing(cpu):
    norm = module_of(lambda s, x: rms(x) * s.w)
    with torch.device("meta"):
        norm.w, norm.table = nn.Parameter(torch.empty(2**20)), nn.Parameter(torch.empty(2**20, 2**20))
    assert fusednorm.explain(fusednorm.convert(norm)).endswith("1 of 1 fused")


def test_after_a_trace_the_process_is_as_it_was():
    script = """
import random, signal, torch._dynamo
torch.backends.fp32_precision = "tf32"
signal.signal(signal.SIGTERM, print)
model, x = MyNorm(), torch.randn(4, 8)
owners = [torch, torch.cuda, torch.random, torch.jit, random, nn.Module, torch.optim.SGD]
def state():
    return [
        *(dict(vars(owner)) for owner in owners), torch._dynamo.config.get_config_copy(),
        torch.compiler.config.get_config_copy(), torch.distributions.Distribution._validate_args,
        torch.get_rng_state().tolist(), random.getstate(), signal.getsignal(signal.SIGTERM), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype(),
    ]
before = state()
fusednorm.convert(model)(x).sum().backward()
for old, new in zip(before, state()):
    assert old == ({key: new[key] for key in old} if isinstance(old, dict) else new), old
assert not vars(model.weight) and not vars(x) and vars(model.scale) == vars(MyNorm().scale)
assert fusednorm.explain(model).endswith("1 of 1 fused")
torch.backends.fp32_precision = "ieee"
assert torch.backends.cuda.matmul.fp32_precision == "ieee"
model.zero_grad()
torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(8)))
"""
    run_python("-c", MY_NORM + script)


def test_where_no_cache_folder_can_be_made_a_class_is_left_as_it_is(tmp_path):
    (file := tmp_path / "file").touch()
    script = "print(fusednorm.explain(model := fusednorm.convert(nn.Sequential(MyNorm(), nn.LayerNorm(8)))))"
    done = run_python("-c", f"{MY_NORM}{script}; model(torch.ones(2, 8))", TORCHINDUCTOR_CACHE_DIR=str(file / "cache"))
    assert "torch.compile cannot start" in done.stdout and "1 of 2 fused" in done.stdout


@pytest.fixture
def during_a_trace(monkeypatch):
    """Takes a function to call in the middle of each trace."""
    fuse = front_end.fuse
    return lambda step: monkeypatch.setattr(front_end, "fuse", lambda *a, **k: (step(), fuse(*a, **k))[1])


def test_another_threads_random_numbers_are_not_rewound(cpu, during_a_trace):
    drawn = []

    def draw():
        (thread := threading.Thread(target=lambda: drawn.extend([torch.rand(()).item(), random.random()]))).start()
        thread.join()

    during_a_trace(draw)
    converted(module_of(lambda s, x: rms(x)))(randn(3, 8))
    draw()
    assert len(set(drawn)) == 4


def test_an_exception_from_a_signal_handler_reaches_the_caller(cpu, during_a_trace):
    def interrupt(*_):
        raise TimeoutError

    fused, before = converted(module_of(lambda s, x: rms(x))), signal.signal(signal.SIGUSR1, interrupt)
    during_a_trace(lambda: os.kill(os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            fused(randn(3, 8))
    finally:
        signal.signal(signal.SIGUSR1, before)
    with on_kernels():
        fused(randn(3, 8))


def asserting(s, x):
    assert x.isfinite().all()
    return rms(x)


def trying(s, x):
    try:
        return rms(x)
    except RuntimeError:
        return x


def profiled(s, x):
    with torch.profiler.record_function("mine"):
        return rms(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (asserting, "cannot be traced"),
        (trying, "`try`"),
        (profiled, "`with`"),
        (lambda s, x: rms(x) * (1 + torch.compiler.is_compiling()), "whether it is being compiled"),
        (lambda s, x: rms(x) * (1 + torch.cuda.is_available()), "GPUs"),
        (lambda s, x: rms(x) * len(type(s).__bases__), "its own class"),
        (lambda s, x: rms(x) * len(s.__class__.__mro__), "its own class"),
    ],
)
def test_what_would_mean_something_else_runs_as_it_was_written(cpu, forward, reason):
    plain = module_of(forward)
    fused = converted(plain)
    assert not assert_same(fused, plain, randn(3, 8), tolerance=0) and reason in fusednorm.explain(fused)


def test_what_would_not_is_still_fused(cpu):
    def forward(s, x):
        if x.dim() < 2:
            raise ValueError(f"{type(s).__name__} takes rows")
        with torch.autocast("cpu", enabled=False):
            return s.w * x / (x.pow(2).mean(-1, keepdim=True) + s.eps).sqrt()

    plain = module_of(forward, name="Scale")
    assert assert_same(converted(plain), plain, randn(3, 8)) == ["rows_forward", "rows_backward"]


def test_a_class_with_only_a_variance_on_a_kernel_does_not_count_as_fused(cpu):
    fused = converted(module_of(lambda s, x: centred(x) / (x.std(-1, keepdim=True) + s.eps)))
    assert "in part: only its std" in fusednorm.explain(fused) and fusednorm.explain(fused).endswith("0 of 1 fused")


def test_a_debugger_sees_the_forward(cpu):
    fused, x, entered = converted(module_of(lambda s, x: rms(x))), randn(3, 8), []
    fused(x)
    debugger = bdb.Bdb()
    debugger.user_line = lambda frame: entered.append(frame.f_code)
    debugger.runcall(fused, x)
    assert rms.__code__ in entered


def test_a_forward_that_keeps_changing_is_soon_left_alone(cpu, during_a_trace):
    def forward(s, x):
        s.label += "a"
        return rms(x) * len(s.label)

    plain, traces = module_of(forward, label=""), []
    fused = converted(plain)
    during_a_trace(lambda: traces.append(None))
    for _ in range(20):
        assert_same(fused, plain, randn(3, 8))
    assert len(traces) == front_end.MOST_TRACES and "keeps changing" in fusednorm.explain(fused)


@pytest.mark.parametrize("stance", [{"stance": "force_eager"}, {"force_backend": "eager"}], ids=str)
@pytest.mark.parametrize("half", ["forward", "backward"])
def test_a_stance_around_half_of_a_checkpoint(cpu, stance, half):
    plain, x = module_of(lambda s, x: rms(x) * s.w), randn(3, 8).requires_grad_()
    fused = converted(plain)
    with torch.compiler.set_stance(**stance) if half == "forward" else contextlib.nullcontext():
        y = checkpoint(fused, x, use_reentrant=False)
    with torch.compiler.set_stance(**stance) if half == "backward" else contextlib.nullcontext():
        (got,) = torch.autograd.grad(y.sin().sum(), x)
    assert_near(got, torch.autograd.grad(plain(x).sin().sum(), x)[0], 1e-5)


def test_a_class_that_the_program_drops_is_freed(cpu):
    def trial():
        teacher = nn.Linear(8, 8)
        with on_kernels():
            converted(module_of(lambda s, x: rms(x) * teacher.bias))(randn(3, 8))
        return weakref.ref(teacher)

    teacher = trial()
    gc.collect()
    assert teacher() is None


def test_a_copy_keeps_a_class_that_was_derived_from_the_converted_one(cpu):
    fused, x = converted(module_of(lambda s, x: rms(x))), randn(3, 8)
    before = fused(x)

    class Steered(type(fused)):
        def forward(self, x):
            return super().forward(x) + 1

    fused.__class__ = Steered
    assert torch.equal(copy.deepcopy(fused)(x), before + 1)


@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=str)
def test_fsdp2_keeps_converted_norms_and_others_apart(cpu, lone_rank, order):
    from torch.distributed.fsdp import fully_shard

    kind = type("Own", (nn.LayerNorm,), {"forward": lambda s, x: F.layer_norm(x, (8,), s.weight)})
    for is_converted in order:
        norm = fusednorm.convert(kind(8)) if is_converted else kind(8)
        fully_shard(norm, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        with primitive_calls() as calls:
            norm(randn(3, 8))
        assert bool(calls) == is_converted


def test_fx_goes_into_a_converted_class_as_into_the_original(cpu):
    plain = nn.Sequential(module_of(lambda s, x: rms(x) * s.w))
    ours, theirs = ([node.name for node in torch.fx.symbolic_trace(m).graph.nodes] for m in (converted(plain), plain))
    assert ours == theirs


def test_features_from_inference_mode_can_be_trained_on(cpu):
    plain = module_of(lambda s, x: s.w * rms(x))
    with torch.inference_mode():
        x = randn(3, 8)
    with on_kernels("rows_backward"):
        assert_near(*(torch.autograd.grad(m(x).sin().sum(), m.w)[0] for m in (converted(plain), plain)), 1e-5)


@pytest.mark.parametrize("name", ["var_mean", "layer_norm", "batch_norm", "group_norm", "instance_norm"])
def test_a_declared_range_of_sizes_compiles(cpu, name):
    torch.compiler.reset()
    x, *others = CASES[name].inputs((3, 4, 100))
    torch._dynamo.mark_dynamic(x, 0 if name == "layer_norm" else 2, min=2, max=1000)
    got = torch.compile(CASES[name].fused, backend="aot_eager", fullgraph=True)(x, *others)
    assert_near(as_tuple(got)[0], as_tuple(CASES[name].fused(x, *others))[0])


def test_a_later_group_of_another_size_gets_its_own_plan(cpu):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    x, variances = randn(2, 4), []
    for size in 2, 4:
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        try:
            (norm := fusednorm.SyncBatchNorm(4, momentum=1.0))(x)
        finally:
            torch.distributed.destroy_process_group()
        variances.append((norm.running_var, x.repeat(size, 1).var(0)))
    for pair in variances:
        assert_near(*pair, 1e-5)

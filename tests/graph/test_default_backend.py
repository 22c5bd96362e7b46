"""torch.compile(fusednorm.convert(model)) gets the fusions, whatever its back end."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusednorm
from fusednorm.measuring import memory_of
from fusing import assert_same, observed
from helpers import assert_near, exact_row_norm, primitive_calls, randn, run_python

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SHAPE = (4, 8, 16, 16)
PARTITIONING = "aot_eager_decomp_partition"  # Inductor's front half, without its compile time


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * (centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5))


class Net(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(8, 2, 1)
        self.norm, self.activation = norm, activation

    def forward(self, x):
        return self.last(self.activation(self.norm(self.first(x))))


MODELS = {
    "batch": lambda: Net(nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    "group": lambda: Net(nn.GroupNorm(2, 8), nn.SiLU()),
    "instance": lambda: Net(nn.InstanceNorm2d(8, affine=True, track_running_stats=True), nn.LeakyReLU()),
    "layer": lambda: Net(nn.LayerNorm(16), nn.Identity()),
    "rms": lambda: Net(nn.RMSNorm(16), nn.Identity()),
    "hand-written": lambda: Net(HandWritten(), nn.Identity()),
}


def held(call):
    """In activations."""
    x = randn(*SHAPE)
    call(x).sum().backward()
    return round(memory_of(lambda: call(x).sum(), torch.Tensor.backward, x.device).held / x.nbytes)


def targets_of(function):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(randn(*SHAPE))
    return [getattr(node.target, "__name__", "") for node in graphs[0].graph.nodes if node.op == "call_function"]


def test_only_converted_norms_are_fused(cpu):
    def two():
        return nn.Sequential(MODELS["batch"](), nn.Conv2d(2, 8, 1), MODELS["group"]())

    both = fusednorm.convert(two())
    assert [name for name in targets_of(both) if name != "conv2d"] == ["fused_norm"] * 2
    assert {"group_norm", "silu"} < set(targets_of(fusednorm.convert(two(), exclude=nn.GroupNorm)))
    never_converted = two()
    fusednorm.convert(never_converted[0])
    assert {"group_norm", "silu", "fused_norm"} < set(targets_of(never_converted))


@pytest.mark.parametrize("name", MODELS)
def test_recomputing_holds_one_activation_less(cpu, name):
    plain, calls = MODELS[name](), []
    want = observed(twin := copy.deepcopy(plain), [randn(*SHAPE)], twin)
    for recompute in False, True:
        model = fusednorm.convert(copy.deepcopy(plain), recompute=recompute)
        compiled = torch.compile(model, backend=PARTITIONING, fullgraph=True)
        assert_same(observed(compiled, [randn(*SHAPE)], model), want, 2e-5)
        calls.append(compiled)
    assert [held(call) for call in reversed(calls)] == [1, 2]


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.conv, self.batch = kind, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        if self.kind == "residual":
            return (self.batch(self.conv(x)) + x).relu()
        y = self.norm(x)
        if self.kind == "gated":
            return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))
        return x + self.down(nn.functional.gelu(self.up(y)))


@pytest.mark.parametrize(("kind", "blocks", "most"), [("residual", 10, 0.65), ("gelu", 4, 0.6), ("gated", 4, 0.65)])
def test_recomputing_under_autocast_drops_casts_activations_and_products(cpu, kind, blocks, most):
    plain, x, found = nn.Sequential(*(Block(kind) for _ in range(blocks))), randn(*SHAPE), []
    for recompute in False, True:
        model = fusednorm.convert(copy.deepcopy(plain), recompute=recompute)
        call = torch.autocast("cpu", torch.bfloat16)(torch.compile(model, backend=PARTITIONING, fullgraph=True))
        x = x.bfloat16() if kind == "residual" else x
        results = observed(call, [x], model)
        found.append((results, memory_of(lambda c=call, x=x: c(x).sum(), torch.Tensor.backward, x.device).held))
    (want, before), (got, after) = found
    assert_same(got, want, 1e-2)
    assert after < most * before


def test_inductor_runs_the_fused_kernels_and_recomputes(cpu):
    model, twin = fusednorm.convert(MODELS["batch"](), recompute=True), MODELS["batch"]()
    compiled = torch.compile(model, options={"layout_optimization": False})  # which would hold a copy of the input
    with primitive_calls() as calls:
        got = observed(compiled, [randn(*SHAPE)], model)
    assert calls.count("channels_forward") == 2 and "channels_backward" in calls
    assert_same(got, observed(twin, [randn(*SHAPE)], twin), 2e-5)
    assert held(compiled) == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_a_checkpoint_still_saves_its_memory(cpu, recompute):
    model = fusednorm.convert(MODELS["group"](), recompute=recompute)
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=PARTITIONING, fullgraph=True)
    assert held(compiled) == 0


def test_a_hand_written_norm_keeps_its_accuracy(cpu):
    x = randn(8, 16, offset=1e6)
    assert_near(torch.compile(fusednorm.convert(HandWritten()))(x), exact_row_norm(x.double()))


@pytest.mark.slow
def test_a_second_process_hits_the_caches(tmp_path):
    program = """
import sys, torch, fusednorm
model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU())
fusednorm.convert(model, recompute=sys.argv[1] == "recompute")
torch.compile(lambda x: model(x))(torch.randn(8, 4)).sum().backward()
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
    runs = (
        run_python("-c", program, way, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for way in ("keep", "keep", "recompute")
    )
    assert [int(run.stdout) for run in runs] == [0, 1, 0]


def test_a_squeeze_excite_holds_no_more_than_unconverted(cpu):
    def excited(y):
        return (y := nn.functional.silu(y)) * y.mean((2, 3), keepdim=True).sigmoid()

    models = Net(nn.BatchNorm2d(8), excited), fusednorm.convert(Net(nn.BatchNorm2d(8), excited))
    theirs, ours = (held(torch.compile(model, backend=PARTITIONING)) for model in models)
    assert ours <= theirs

"""`mode="reduce-overhead"`. With no GPU, the same compiled graph runs without being captured."""

import copy

import pytest
import torch
from torch import nn

import fusednorm
import helpers
from everything import Everything, image
from fusednorm.graph import cuda_graphs
from helpers import assert_near, primitive_calls

pytestmark = pytest.mark.gpu
STEPS = 4  # the first warms up, the second is recorded, and the rest are replayed


@pytest.fixture
def compiled(triton, monkeypatch):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if helpers.DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "can_replay", lambda module: True)
    yield lambda model: torch.compile(model, backend="fusednorm", mode="reduce-overhead", fullgraph=True)
    assert helpers.DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def blocks():
    torch.manual_seed(0)
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 5)).to(helpers.DEVICE)


def assert_same_state(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-4)
    for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("kind", ["as written", "recomputing", "every norm"])
def test_training_has_eagers_values(compiled, kind):
    twin = Everything(momentum=None) if kind == "every norm" else blocks()
    model = copy.deepcopy(twin)
    call = compiled(fusednorm.convert(model, recompute=True) if kind == "recomputing" else model)
    for seed in range(STEPS):
        with primitive_calls() as calls:
            results = []
            for module, run in (model, call), (twin, twin):
                module.zero_grad()
                results.append(y := run(image(seed=seed)))
                y.sin().sum().backward()
                if seed == 0 and module is model:
                    assert {"merge", "channels_backward", "rows_backward"} <= set(calls)
        assert_near(*results, 2e-5)
        assert_same_state(model, twin)
        with torch.no_grad():  # a replay must see new values in the parameters
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                ours.copy_(theirs.sub_(theirs.grad, alpha=0.01))


def test_two_forwards_before_a_backward(compiled):
    model, twin = blocks(), blocks()
    call = compiled(model)
    for seed in range(STEPS):
        for module, run in (model, call), (twin, twin):
            module.zero_grad()
            (run(image(seed=seed)) * run(image(seed=seed + 10))).sum().backward()
        assert_same_state(model, twin)


def test_accumulated_gradients(compiled):
    model, twin = blocks(), blocks()
    call = compiled(model)
    for parameter in model.parameters():  # or the first gradients would be the graph's memory, which a replay reuses
        parameter.grad = torch.zeros_like(parameter)
    for seed in range(STEPS):
        for run in call, twin:
            run(image(seed=seed)).sin().sum().backward()
        assert_same_state(model, twin)


def test_on_a_cpu_the_mode_changes_nothing(cpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "replayed", None)
    results = []
    for mode in None, "reduce-overhead":
        torch.compiler.reset()
        with helpers.on_kernels("channels_forward", "rows_forward"):
            results.append(torch.compile(blocks(), backend="fusednorm", mode=mode)(image()))
    assert torch.equal(*results)

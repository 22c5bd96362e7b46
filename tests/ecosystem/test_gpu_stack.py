"""Graphs, streams and NCCL. With no GPU, those that can run in the interpreter do."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import fusednorm
import helpers
from everything import Everything, assert_same_step, image
from fusednorm import functional as fn
from fusednorm.recompute import verifying
from helpers import assert_near, assert_parity, on_kernels, primitive_calls, randn

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_reduce_overhead(triton):
    """On a GPU the first step warms up, the second is recorded, and the rest are replayed."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model = Everything(momentum=None)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(model, twin, compiled, image(seed=seed), replayed=seed > 0 and helpers.DEVICE == "cuda")
    assert helpers.DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_sync_batch_norms_collectives_in_a_group_of_one(triton, lone_rank):
    """One GPU is enough to take them through NCCL. Two ranks are in test_distributed.py."""
    x, norm = randn(5, 6, 7, offset=1e4), fusednorm.SyncBatchNorm(6, momentum=None, device=helpers.DEVICE)
    with torch.profiler.profile() as profile, on_kernels("merge"):
        assert_parity(norm, helpers.exact_channel_norm, x)
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 2
    assert_near(norm.running_var, x.double().var((0, 2)))


def test_a_step_reads_nothing_back_to_the_host(triton):
    model, x = Everything(momentum=None), image().requires_grad_()
    with torch.profiler.profile() as profile, on_kernels():
        model(x).sum().backward()
    assert not {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"} & {e.name for e in profile.events()}


@needs_cuda
def test_cuda_graph_on_a_side_stream(triton):
    model, twin, x = Everything(momentum=None), Everything(momentum=None), image()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(module):
        return torch.autograd.grad(module(x).sin().sum(), list(module.parameters()))

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model), step(twin)
    with torch.cuda.graph(graph, stream=side):
        gradients = step(model)
    x.copy_(image(seed=1))
    graph.replay()
    torch.testing.assert_close([*gradients, *model.buffers()], [*step(twin), *twin.buffers()])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu(triton):
    x = image().to("cuda:1")
    assert_near(fn.layer_norm(x, (5,)), helpers.exact_row_norm(x.double()))


def test_training_tracks_torch_step_by_step(triton):
    plain = nn.Sequential(
        nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6), nn.SiLU(), nn.Flatten(), nn.LayerNorm(60), nn.Linear(60, 3)
    )
    fused, curves = fusednorm.convert(copy.deepcopy(plain.to(helpers.DEVICE))), []
    for model in fused, plain:
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
        for step in range(20):
            x = image(16, step % 3)
            loss = nn.functional.cross_entropy(model(x), x[:, :3].mean((2, 3)).argmax(1))
            optimizer.zero_grad()
            with primitive_calls() as calls:
                loss.backward()
            assert bool(calls) == (model is fused)
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert_near(*curves, 1e-4)
    assert curves[0][-1] < curves[0][0] / 4


def recomputing_blocks():
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())]
    plain = nn.Sequential(*layers).cuda()
    return fusednorm.convert(copy.deepcopy(plain)), fusednorm.convert(plain, recompute=True)


def gradients(model, y):
    return torch.autograd.grad(y.square().sum(), list(model.parameters()))


@needs_cuda
def test_a_recomputing_backward_waits_only_at_its_end(triton):
    (plain, model), x = recomputing_blocks(), image()
    gradients(model, model(x))
    with primitive_calls() as calls, mock.patch.object(verifying, "_compare") as compare:
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = gradients(model, model(x))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert calls.count("channels_rebuild") == 2 and compare.call_count == 1
    torch.testing.assert_close(got, gradients(plain, plain(x)))


@needs_cuda
def test_a_later_unseen_write_is_reported_by_its_own_backward(triton):
    (_, model), x = recomputing_blocks(), image()
    gradients(model, model(x))
    with model[2].register_forward_hook(lambda _, given, y: (y.data.mul_(2), None)[1]):
        y = model(x)
    with pytest.raises(RuntimeError, match="differs from the one that forward used"):
        gradients(model, y)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("first", ["cuda:0", "cuda:1"])
def test_recomputing_on_another_gpu_and_over_two(triton, first):
    found = []
    for model in recomputing_blocks():
        hidden = model[:4].to(first)(image().to(first))
        with primitive_calls() as calls:
            found.append(gradients(model, model[4:].to("cuda:1")(hidden.to("cuda:1"))))
    assert "channels_rebuild" in calls
    torch.testing.assert_close(*found)


@needs_cuda
def test_recomputing_on_a_side_stream_and_in_a_graphed_callable(triton):
    (plain, model), x, side = recomputing_blocks(), image(), torch.cuda.Stream()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model), (x,))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hidden = model[:4](x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.stream(side):
        y = model[4:](hidden)
    torch.cuda.current_stream().wait_stream(side)
    got = gradients(model, y), gradients(graphed, graphed(x))
    torch.testing.assert_close(got, (gradients(plain, plain(x)),) * 2)


@needs_cuda
def test_converting_and_calling_a_cpu_model_leaves_cuda_alone():
    script = """
import torch, torch.utils._triton, fusednorm
class MyNorm(torch.nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
fusednorm.convert(model := MyNorm())(torch.randn(4, 8))
print(torch.cuda.is_initialized(), fusednorm.explain(model).endswith("1 of 1 fused"), torch.utils._triton.has_triton())
"""
    assert helpers.run_python("-c", script).stdout.split() == ["False", "True", "True"]


@needs_cuda
@pytest.mark.parametrize("dtype", helpers.DTYPES, ids=str)
@pytest.mark.parametrize("p", [0.05, 0.1, 0.3, 0.9])
def test_dropout_is_rebuilt_with_its_bits(triton, dtype, p):
    plain = nn.Sequential(nn.LayerNorm(64), nn.Dropout(p), nn.Linear(64, 64), nn.LayerNorm(64)).to("cuda", dtype)
    found = []
    for recompute in False, True:
        model = fusednorm.convert(copy.deepcopy(plain), recompute=recompute)
        torch.manual_seed(0)
        with primitive_calls() as calls:
            found.append(gradients(model, model(randn(999, 64, dtype=dtype))))
    assert "rows_rebuild" in calls
    torch.testing.assert_close(*found, rtol=0, atol=0)

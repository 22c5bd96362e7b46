"""Under the default back end, a norm is a custom op where that is faster, and else maths that Inductor can fuse."""

import copy

import pytest
import torch
from torch import nn

import fusednorm
from cases import CASES
from fusednorm import functional as fn
from fusednorm.kernels.description import Copies
from fusednorm.ops import dispatch
from helpers import (
    BF16,
    F32,
    as_tuple,
    assert_near,
    channels_last,
    exact_row_norm,
    primitive_calls,
    randn,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:var_mean")
NORMS = [name for name in CASES if "layer_norm" in name or "rms_norm" in name]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def as_on_a_gpu(cpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_compiler_is_better", lambda op, x: "rows" if "layer" in op or "rms" in op else None)


def assert_inlined_and_accurate(fused, exact, inputs, backend):
    results = []
    for function, leaves in (torch.compile(fused, backend=backend, fullgraph=True), inputs), (exact, inputs):
        leaves = [(x.double() if function is exact else x).detach().requires_grad_() for x in leaves]
        with primitive_calls() as calls:
            outputs = as_tuple(function(*leaves))
            grads = [randn(*y.shape, seed=7 + i, dtype=inputs[0].dtype).to(y.dtype) for i, y in enumerate(outputs)]
            results.append([*outputs, *torch.autograd.grad(outputs, leaves, grads)])
        assert not calls
    for index, pair in enumerate(zip(*results, strict=True)):
        assert_near(*pair, what=f"result {index}")
    return results[0]


@pytest.mark.parametrize("name", NORMS)
def test_the_inlined_maths_gives_the_values_and_the_layout_of_the_kernels(as_on_a_gpu, name):
    x, *others = CASES[name].inputs((3, 4, 2, 6), F32)
    inputs = [channels_last(x), *others]
    y, *_ = assert_inlined_and_accurate(CASES[name].fused, CASES[name].exact, inputs, "aot_eager")
    assert y.stride() == as_tuple(CASES[name].fused(*inputs))[0].stride()


def test_inductors_code_keeps_the_accuracy_and_the_range(as_on_a_gpu):
    shape = (6, 4, 40, 50)
    outlier = randn(*shape)
    outlier[:, :, 0, 0] = 300
    for x in randn(*shape), randn(*shape, offset=1e6), randn(*shape, scale=1e30), outlier:
        assert_inlined_and_accurate(lambda x: fn.layer_norm(x, (8000,)), exact_row_norm, [x.view(6, -1)], "inductor")


@pytest.mark.parametrize(("scale", "eps", "dtype"), [(1e-30, 0.0, F32), (1e30, 1e-5, BF16)], ids=str)
def test_inlined_rows_keep_the_range(as_on_a_gpu, scale, eps, dtype):
    assert_inlined_and_accurate(
        lambda x: (fn.rms_norm if dtype is BF16 else fn.layer_norm)(x, (50,), eps=eps),
        lambda x: exact_row_norm(x, eps=eps, center=dtype is F32),
        [randn(3, 50, scale=scale, dtype=dtype)],
        "aot_eager",
    )


@pytest.mark.parametrize("momentum", [0.1, None])
def test_compiled_norms_update_running_statistics(cpu, momentum):
    plain = nn.Sequential(nn.BatchNorm2d(4, momentum=momentum), nn.InstanceNorm2d(4, track_running_stats=True))
    model = fusednorm.convert(copy.deepcopy(plain))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in 3, 5:
        with primitive_calls() as calls:
            assert_near(*(run(randn(batch, 4, 2, 6, offset=2)) for run in (compiled, plain)), 1e-5)
        assert calls
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm"])
def test_a_number_of_rows_that_depends_on_data(cpu, name):
    plain = nn.GroupNorm(2, 8) if name == "GroupNorm" else getattr(nn, name)(8)
    norm, x = fusednorm.convert(copy.deepcopy(plain)), randn(6, 8).requires_grad_()
    compiled = torch.compile(lambda x, mask: norm(x[mask]), backend="aot_eager", fullgraph=True)
    for picked in 4, 1, 0:
        mask = torch.arange(6) < picked
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            got, want = compiled(x, mask), plain(x[mask])
        assert_near(got, want, 1e-5)
        assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (got, want)), 1e-4)


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm1d", "var"])
def test_compiled_autograd_captures_the_backward_of_an_eager_forward(cpu, name):
    x, gradients = randn(4, 8), []
    for library in fusednorm, torch if name == "var" else nn:
        function = library.var if name == "var" else getattr(library, name)(8)
        loss = function(leaf := x.clone().requires_grad_()).sin().sum()
        capture = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True))
        with primitive_calls() as calls, capture:
            loss.backward()
        assert len(calls) == (library is fusednorm)
        gradients.append(leaf.grad)
    assert_near(*gradients, 1e-5)


def test_freezing_folds_a_batch_norm_into_its_convolution(cpu):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), randn(2, 4, 3, 3)
    model(x)
    want, counters = model.eval()(x), torch._dynamo.utils.counters
    counters.clear()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True, fx_graph_cache=False):
        assert_near(torch.compile(fusednorm.convert(model))(x), want, 1e-5)
    assert counters["inductor"]["binary_folding"] == 4, "the mean, rstd, the weight and the bias"


def test_the_weights_gradient_when_dy_has_a_mean(cpu):
    x, dy = randn(32, 4, 32, 32, offset=100).requires_grad_(), randn(32, 4, 32, 32, seed=1, offset=1)
    ours, exact = fusednorm.BatchNorm2d(4), torch.nn.BatchNorm2d(4).double()
    torch.compile(lambda x: ours(x * 1))(x).backward(dy)
    exact(x.double()).backward(dy.double())
    assert_near(ours.weight.grad, exact.weight.grad)


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_inductor_recomputes_the_inlined_maths(as_on_a_gpu, norm):
    torch.manual_seed(0)
    plain = nn.Sequential(norm(8), nn.Linear(8, 8), norm(8), nn.Linear(8, 2))
    model, x = fusednorm.convert(copy.deepcopy(plain), recompute=True), randn(4, 8).requires_grad_()
    for call in plain, torch.compile(model):
        call(x).sin().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_poolings_gradient_arrives_in_the_norms_layout(cpu, fresh_plans, monkeypatch, dynamic):
    copied, laid_out = [], Copies.laid_out

    def watched(copies, tensor, strides):
        copied.append((result := laid_out(copies, tensor, strides)) is not tensor)
        return result

    monkeypatch.setattr(Copies, "laid_out", watched)
    plain = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    plain, x = plain.to(memory_format=torch.channels_last), channels_last(randn(4, 8, 6, 6))
    model = fusednorm.convert(copy.deepcopy(plain))
    for call in torch.compile(model, dynamic=dynamic), plain:
        call(x).sin().sum().backward()
    assert copied and (dynamic or not any(copied))  # with sizes that may change, only the values are promised
    assert_near(model[0].weight.grad, plain[0].weight.grad, 1e-4)

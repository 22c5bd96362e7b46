"""The promise in docs/accuracy.md."""

import pytest
import torch

import fusednorm
import helpers
from cases import CASES, PLAIN, WITH_SAVED_MOMENTS
from fusednorm import functional as fn
from helpers import (
    ACTIVATE,
    BF16,
    F16,
    affine,
    as_tuple,
    assert_near,
    assert_parity,
    channels_last,
    exact_row_norm,
    on_kernels,
    randn,
)

OFFSETS = [0, 1e2, 1e4, 1e6]


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("name", [*PLAIN, "batch_norm_gelu", "group_norm_silu"])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.pairwise
def test_error_does_not_grow_with_the_offset(backend, offset, name, arrange):
    x, *rest = CASES[name].inputs((12, 4, 2, 75), offset=offset)
    assert_parity(CASES[name].fused, CASES[name].exact, arrange(x), *rest)


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("name", ["var_mean", "layer_norm", "batch_norm", "group_norm"])
@pytest.mark.parametrize("long_axis", ["samples", "planes", "both"])
@pytest.mark.pairwise
def test_on_streamed_rows_and_split_reductions(backend, small_triton_tiles, offset, name, long_axis):
    shapes = {"cpu": [(70_000, 24), (2, 2, 300_000), (40, 2, 9000)], "triton": [(12, 200), (2, 2, 1500), (5, 2, 300)]}
    shape = shapes[backend][["samples", "planes", "both"].index(long_axis)]
    assert_parity(CASES[name].fused, CASES[name].exact, *CASES[name].inputs(shape, offset=offset))


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("shape", [(10_000_000, 2), (10, 1, 1_000_000)], ids=str)
def test_ten_million_values_a_channel(backend, offset, shape):
    if helpers.DEVICE == "cpu" and backend == "triton":
        pytest.skip("too slow to interpret")
    x, dims = randn(*shape, offset=offset), (0, *range(2, len(shape)))
    assert_parity(CASES["batch_norm"].fused, CASES["batch_norm"].exact, x, *affine(shape[1]))
    for got, want in zip(fusednorm.var_mean(x, dims), helpers.exact_var_mean(x.double(), dims), strict=True):
        assert_near(got, want)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "batch_norm", "batch_norm_add_relu", "group_norm_silu"])
def test_half_results_are_the_nearest_value(backend, dtype, name):
    inputs = CASES[name].inputs((8, 4, 100), dtype, offset=2)
    with on_kernels():
        y, want = CASES[name].fused(*inputs), CASES[name].exact(*(x.double() for x in inputs))
    assert (y != want.to(dtype)).float().mean() < 0.004  # float32's own error moves a few near-ties


def test_saved_statistics_are_never_half(backend):
    for case in CASES.values():
        inputs = [x.requires_grad_() for x in case.inputs(WITH_SAVED_MOMENTS, BF16)]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.dtype), lambda _: None):
            case.fused(*inputs)
        assert saved[-1] == torch.float32


def test_parameter_gradients_of_many_half_rows_are_summed_in_float32(backend):
    x, dy = randn(3000, 8, dtype=BF16), randn(3000, 8, seed=1, offset=1, scale=0.1, dtype=BF16)
    assert_parity(lambda x, w, b: fn.layer_norm(x, (8,), w, b), exact_row_norm, x, *affine(8, dtype=BF16), grads=[dy])


def all_results(case, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    with on_kernels():
        outputs = as_tuple(case.fused(*leaves))
    with on_kernels():
        return [*outputs, *torch.autograd.grad(outputs, leaves, [y.detach() + 1 for y in outputs])]


@pytest.mark.parametrize("name", PLAIN)
def test_every_run_gives_the_same_bits(backend, name):
    inputs = CASES[name].inputs((64, 32, 500) if helpers.DEVICE == "cuda" else (5, 4, 70))
    assert all(map(torch.equal, all_results(CASES[name], inputs), all_results(CASES[name], inputs)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(50, 24, 130), (900, 70), (3, 2, 20_000), (6, 700, 20)], ids=str)
def test_any_number_of_threads_gives_the_same_bits(cpu, threads, teams, name, shape):
    inputs, results = CASES[name].inputs(shape), []
    for count in 1, 2, 5:
        threads(count)
        results.append(all_results(CASES[name], inputs))
        assert set(teams) == (set() if count == 1 else {min(count, 4)})
        teams.clear()
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_the_weights_gradient_when_dy_has_a_mean(backend, name, arrange, offset):
    assert_accurate_weight_gradient(name, arrange, offset)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_the_same_by_the_reference_maths(name):
    with fusednorm.use_backend("reference"):
        assert_accurate_weight_gradient(name, torch.clone, 100)


def assert_accurate_weight_gradient(name, arrange, offset):
    shape = (16, 8, 32, 64) if name == "batch_norm" else (1, 8, 128, 256)
    x, dy, weight = arrange(randn(*shape, offset=offset)), randn(*shape, seed=3, offset=1), affine(8)[0]
    gradients = []
    for space, dtype in (fn, torch.float32), (torch.nn.functional, torch.float64):
        leaf = weight.to(dtype).detach().requires_grad_()
        y = getattr(space, name)(x.to(dtype), None, None, leaf, None, True)
        gradients += torch.autograd.grad(y, leaf, dy.to(dtype))
    assert_near(*gradients)


@pytest.mark.parametrize("path", ["kernels", "reference"])
@pytest.mark.parametrize("activation", [name for name in ACTIVATE if name])
def test_every_activation_over_the_whole_range_of_float32(backend, activation, path):
    sizes = torch.logspace(-37, 38, 76, dtype=torch.float64, device=helpers.DEVICE)
    exact, ones = torch.cat([sizes, -sizes]).float().double().requires_grad_(), torch.ones(152, device=helpers.DEVICE)
    gate, want = exact.detach().float().requires_grad_(), ACTIVATE[activation](exact)
    got = fn.rms_norm(ones, (152,), eps=0.0, gate=gate, activation=activation)
    (slope,) = torch.autograd.grad(got, gate, ones, create_graph=path == "reference")
    torch.testing.assert_close(got.double(), want, rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(slope.double(), torch.autograd.grad(want.sum(), exact)[0], rtol=0, atol=2e-6)

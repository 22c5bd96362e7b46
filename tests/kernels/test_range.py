"""Values whose squares leave float32's range, though the results do not."""

import pytest
import torch

import fusednorm
from cases import CASES
from fusednorm import functional as fn
from helpers import BF16, as_tuple, assert_near, assert_parity, channels_last, exact_channel_norm, exact_row_norm, randn


def spread_by_row(*sigmas, length=300, offset=3):
    return (randn(len(sigmas), length, offset=offset).double() * randn(1).new_tensor(sigmas)[:, None]).float()


def assert_each_near(got, want):
    torch.testing.assert_close(got.double(), want, rtol=2e-6, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["std", "var"])
def test_each_spread_is_right_beside_others_of_any_size(backend, small_triton_tiles, name, transposed):
    sigmas = (1e-36, 1e-26, 1e-16, 1, 1e17, 4e18, 1e24, 1e37) if name == "std" else (1e-18, 1, 1e17, 4e18)
    x, dim = spread_by_row(*sigmas, length=700 if backend == "triton" else 9000), 1
    if transposed:
        x, dim = x.t().contiguous(), 0
    for got, want in zip(
        *(getattr(s, f"{name}_mean")(t, dim) for s, t in ((fusednorm, x), (torch, x.double()))), strict=True
    ):
        assert_each_near(got, want)


@pytest.mark.parametrize(("name", "sigma"), [("std", 1e-26), ("std", 1e30), ("var", 4e18)])
def test_gradients_of_spreads(backend, name, sigma):
    x = spread_by_row(sigma, sigma)
    assert_parity(lambda x: getattr(fusednorm, name)(x, 1), lambda x: getattr(torch, name)(x, 1), x)


@pytest.mark.parametrize("sigma", [1e-26, 1e24])
def test_parts_that_are_each_constant_or_of_another_size(backend, small_triton_tiles, sigma):
    x = spread_by_row(sigma, length=5).repeat_interleave(8192 if backend == "cpu" else 128)
    assert_each_near(fusednorm.std(x), x.double().std())
    x[:100] = randn(100, scale=sigma * 1e-8)
    assert_each_near(fusednorm.std(x), x.double().std())


@pytest.mark.parametrize(("sigma", "mean"), [(1e24, 0), (1e24, 1e29), (1e35, 3e38)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "batch_norm", "batch_norm_gelu", "group_norm"])
def test_norms_of_huge_values(backend, small_triton_tiles, name, sigma, mean):
    mean = min(mean, 1e36) if name == "rms_norm" else mean  # its rstd would be subnormal
    for shape, arrange in ((5, 4, 40), torch.clone), ((2, 4, 1, 150), channels_last):
        _, *rest = CASES[name].inputs(shape)
        x, dy = arrange(randn(*shape, scale=sigma, offset=mean)), randn(*shape, seed=1, scale=65536)
        assert_parity(CASES[name].fused, CASES[name].exact, x, *rest, grads=[dy])


def test_norms_of_tiny_values_with_and_without_eps(backend):
    x = spread_by_row(1e-26, 1e-26, length=40)
    for eps in 0.0, 1e-5:
        assert_parity(lambda x, e=eps: fn.layer_norm(x, (40,), eps=e), lambda x, e=eps: exact_row_norm(x, eps=e), x)
        assert_parity(
            lambda x, e=eps: fn.group_norm(x, 2, eps=e), lambda x, e=eps: exact_channel_norm(x, groups=2, eps=e), x
        )


def test_bfloat16_has_the_same_range(backend):
    x = spread_by_row(1e30, 1e30, length=40).to(BF16)
    assert_parity(lambda x: fn.layer_norm(x, (40,)), exact_row_norm, x)


@pytest.mark.parametrize("strided", [False, True], ids=["by the kernel", "by torch's operators"])
def test_a_running_variance_near_the_largest_float(backend, strided):
    x = spread_by_row(4e18, 1).t()
    mean, var = x.new_zeros(2, 2).t() if strided else x.new_zeros(2, 2)
    fn.batch_norm(x, mean, var, training=True, momentum=1.0)
    assert_each_near(var, x.double().var(0))


def test_complex_std(cpu):
    x = torch.complex(*spread_by_row(1e-26, 1e-26))
    assert_each_near(fusednorm.std(x), x.cdouble().std())


@pytest.mark.parametrize(
    ("name", "sigma"), [("std_mean", 1e-26), ("var_mean", 4e18), ("layer_norm", 1e15), ("batch_norm", 1e24)]
)
def test_the_reference_maths_has_the_same_range(name, sigma):
    _, *rest = CASES[name].inputs((12, 4, 30))
    x, results = randn(12, 4, 30, scale=sigma).requires_grad_(), []
    with fusednorm.use_backend("reference"):
        for function, inputs in (CASES[name].fused, (x, *rest)), (CASES[name].exact, (x.double(), *rest)):
            y = as_tuple(function(*inputs))[0]
            results.append([y, *torch.autograd.grad(y, inputs[0], randn(*y.shape, seed=1).to(y))])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("mean", [1e4, 1e6])
@pytest.mark.parametrize("shape", [(3, 6, 8, 8), (2, 12, 4, 4), (5, 3, 4, 8)])
def test_a_few_channels_with_a_large_mean(backend, shape, mean):
    """Each of a GPU's threads then has one term of a sum."""
    case = CASES["channel_layer_norm"]
    assert_near(case.fused(*(inputs := case.inputs(shape, offset=mean))), case.exact(*(t.double() for t in inputs)))

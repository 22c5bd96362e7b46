import itertools
import math

import pytest
import torch

import fusednorm
import helpers
from helpers import BF16, DTYPES, F16, F32, assert_near, assert_parity, exact_var_mean, on_kernels, randn

INF, NAN = math.inf, math.nan
NAMES = ["var_mean", "std_mean", "var", "std"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dims", [None, 0, -1, (0, 2)], ids=str)
@pytest.mark.pairwise
def test_parity(backend, dtype, name, dims):
    x = randn(7, 5, 37, offset=2, dtype=dtype)
    assert_parity(lambda x: getattr(fusednorm, name)(x, dims), lambda x: getattr(torch, name)(x, dims), x)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)], ids=str)
def test_every_set_of_dims_in_any_memory_order(backend, order):
    x = torch.empty_permuted((3, 4, 5, 6), order, device=helpers.DEVICE).copy_(randn(3, 4, 5, 6, offset=1))
    for count in range(1, 5):
        for dims in itertools.combinations(range(4), count):
            options = {"dim": dims, "keepdim": count % 2 == 0}
            outputs = assert_parity(
                lambda x, o=options: fusednorm.var_mean(x, **o), lambda x, o=options: torch.var_mean(x, **o), x
            )
            assert all(output.is_contiguous() for output in outputs)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((False,), {}),
        ((1, False, True), {}),
        ((), {"unbiased": True}),
        (((-1, 0),), {"correction": 0}),
        ((), {"dim": 1, "correction": 2.5}),
        ((), {"correction": -3, "keepdim": True}),
        ((), {"axis": 1, "keepdims": True}),
    ],
    ids=str,
)
def test_torchs_argument_forms(backend, args, kwargs):
    x = randn(3, 6, 4, offset=1)
    assert_parity(lambda x: fusednorm.std_mean(x, *args, **kwargs), lambda x: torch.std_mean(x, *args, **kwargs), x)


def test_an_empty_list_of_dims_reduces_everything(backend):
    assert_parity(lambda x: fusednorm.var_mean(x, []), torch.var_mean, randn(3, 6, offset=1))


def test_out(backend):
    x = randn(3, 6)
    out = x.new_empty(0)
    assert fusednorm.std(x, 1, out=out) is out
    assert_near(out, x.double().std(1))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("conjugate", [False, True])
def test_complex(backend, name, conjugate):
    x = torch.complex(randn(4, 9), randn(4, 9, seed=1, offset=3)).requires_grad_()
    source = x.conj() if conjugate else x
    with on_kernels():
        got = helpers.as_tuple(getattr(fusednorm, name)(source, -1))
    want = helpers.as_tuple(getattr(torch, name)(source, -1))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(sum(y.abs().sum() for y in ys), x) for ys in (got, want)))


@pytest.mark.parametrize(("shape", "dim"), [((), None), ((), -1), ((1,), 0), ((3, 0), 1), ((0, 3), 0), ((0,), None)])
def test_no_degrees_of_freedom_warns_and_matches_torch(backend, shape, dim):
    x = randn(*shape)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        variance, mean = fusednorm.var_mean(x, dim, keepdim=True)
    assert_near(mean, x.mean(dim, keepdim=True))
    assert variance.shape == mean.shape and variance.isnan().all()


def test_nothing_kept(backend):
    assert [y.shape for y in fusednorm.var_mean(randn(0, 4), 1)] == [(0,), (0,)]


def test_the_divisor_is_never_negative(backend):
    x = torch.tensor([[0.0, 3.0, 9.0], [2.0, 2.0, 2.0]], device=helpers.DEVICE)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert_near(fusednorm.var(x, 1, correction=7), [INF, NAN])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("length", [21, 4200])
def test_a_non_finite_value_sets_the_mean_wherever_it_sits(backend, small_triton_tiles, transposed, length):
    x = randn(9, length)
    x[0, 0] = x[1, length // 2] = x[2, -1] = x[3] = x[5, 1] = INF
    x[4, 17] = x[5, -2] = -INF
    x[6, 0] = x[7, -1] = NAN
    with on_kernels():
        variance, mean = fusednorm.var_mean(x.t().contiguous(), 0) if transposed else fusednorm.var_mean(x, 1)
    assert_near(mean[:8], [INF, INF, INF, INF, -INF, NAN, NAN, NAN])
    assert_near(variance, [NAN] * 8 + [x[8].double().var().item()])


@pytest.mark.parametrize(("dtype", "value"), [(F16, 60000.0), (BF16, -3e38), (F32, 3e38), (F32, 0.1)], ids=str)
@pytest.mark.parametrize("dim", [0, 1, None])
def test_constants_are_exact(backend, small_triton_tiles, dtype, value, dim):
    x = torch.full((300, 19), value, dtype=dtype, device=helpers.DEVICE)
    variance, mean = fusednorm.var_mean(x, dim)
    assert not variance.any() and (mean == x[0, 0]).all()


def test_std_is_taken_before_the_variance_would_overflow_float16(backend):
    x = randn(2, 50, scale=5000, dtype=F16)
    assert fusednorm.var(x, 1).isinf().all()
    assert_near(fusednorm.std(x, 1), x.double().std(1))


def test_a_variance_beyond_float32_is_inf_and_keeps_the_mean(backend):
    x = randn(2, 50, scale=1e30, offset=1e30)
    variance, mean = fusednorm.var_mean(x, 1)
    assert variance.tolist() == [INF, INF]
    assert_near(mean, x.double().mean(1))


def test_zero_std_has_zero_gradient(backend):
    x = torch.tensor([[4.0, 4.0, 4.0], [0.0, 2.0, 4.0]], device=helpers.DEVICE, requires_grad=True)
    for create_graph in False, True:
        (dx,) = torch.autograd.grad(fusednorm.std(x, 1).sum(), x, create_graph=create_graph)
        assert_near(dx, [[0, 0, 0], [-0.5, 0, 0.5]])


def test_the_means_gradient_ignores_an_infinite_input(backend):
    x = torch.tensor([[INF, 1.0], [0.0, 2.0]], device=helpers.DEVICE, requires_grad=True)
    fusednorm.var_mean(x, 0)[1].backward(x.new_tensor([2, 6]))
    assert x.grad.tolist() == [[1, 3], [1, 3]]


@pytest.mark.parametrize("where", [0, 1000, -1])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_outlier_does_not_spoil_the_rest(backend, where, dim):
    x = randn(3, 5000)
    x[:, where] = 1e8
    x = x if dim else x.t().contiguous()
    for got, want in zip(fusednorm.var_mean(x, dim), exact_var_mean(x.double(), dim), strict=True):
        assert_near(got, want)

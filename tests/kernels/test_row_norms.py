import pytest
import torch
from torch import nn

import fusednorm
from fusednorm import functional as fn
from helpers import BF16, DTYPES, F16, F32, F64, affine, assert_near, assert_parity, exact_row_norm, on_kernels, randn


def layer_norm(x, weight=None, bias=None, **options):
    return fn.layer_norm(x, x.shape[-1:], weight, bias, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(5, 3), (2, 37, 131), (130, 64), (3, 20001)], ids=str)
def test_layer_norm(backend, dtype, shape):
    x = randn(*shape, offset=3, dtype=dtype)
    (y,) = assert_parity(layer_norm, exact_row_norm, x, *affine(shape[-1], dtype=dtype))
    assert y.dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [40, 20001])
def test_rms_norm_takes_the_accumulators_epsilon(backend, dtype, width):
    eps = torch.finfo(F64 if dtype is F64 else F32).eps
    assert_parity(
        lambda x, w: fn.rms_norm(x, (width,), w),
        lambda x, w: exact_row_norm(x, w, eps=eps, center=False),
        randn(3, width, scale=1e-3, dtype=dtype),
        affine(width, dtype=dtype)[0],
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("has_weight", "has_bias"), [(True, True), (True, False), (False, True), (False, False)])
def test_several_dims_and_absent_parameters(backend, rank, has_weight, has_bias):
    x = randn(4, 3, 7)
    weight, bias = affine(*x.shape[-rank:])
    assert_parity(
        lambda x, w, b: fn.layer_norm(x, x.shape[-rank:], w, b, 0.25),
        lambda x, w, b: exact_row_norm(x, w, b, rank, 0.25),
        x,
        weight if has_weight else None,
        bias if has_bias else None,
    )


@pytest.mark.parametrize(("data", "parameters"), [(BF16, F32), (F16, BF16), (F32, BF16), (F32, F64)], ids=str)
def test_parameters_of_another_dtype(backend, data, parameters):
    x, (weight, bias) = randn(9, 40, dtype=data), affine(40, dtype=parameters)
    tolerance = 2e-6 if parameters is F64 else None
    assert assert_parity(layer_norm, exact_row_norm, x, weight, bias, tolerance=tolerance)[0].dtype == data


@pytest.mark.parametrize(("data", "out"), [(F32, BF16), (BF16, F32)], ids=str)
def test_out_dtype(backend, data, out):
    x = randn(9, 40, dtype=data)
    assert assert_parity(lambda *a: layer_norm(*a, out_dtype=out), exact_row_norm, x, *affine(40))[0].dtype == out
    for module in fusednorm.LayerNorm(40, out_dtype=out), fusednorm.RMSNorm(40, out_dtype=out):
        assert module.to(x.device)(x).dtype == out


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("width", [40, 150])
@pytest.mark.parametrize(("data", "stream"), [(F32, F32), (BF16, BF16), (BF16, F32)], ids=str)
@pytest.mark.pairwise
def test_added_residual(backend, small_triton_tiles, center, width, data, stream):
    def fused(x, residual, weight):
        return (fn.add_layer_norm if center else fn.add_rms_norm)(x, residual, (width,), weight, eps=1e-5)

    def exact(x, residual, weight):
        total = x + residual
        total = total + (total.to(stream).double() - total).detach()  # the stored sum is what is normalised
        return exact_row_norm(total, weight, center=center), total

    x, residual = randn(7, width, dtype=data), randn(7, width, seed=4, dtype=stream)
    y, total = assert_parity(fused, exact, x, residual, affine(width)[0])
    assert y.dtype == total.dtype == stream
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_add_layer_norm_alone(backend, used):
    x, residual = randn(4, 9).requires_grad_(), randn(4, 9, seed=1).requires_grad_()
    dy, total = randn(4, 9, seed=2), x.double() + residual.double()
    (want,) = torch.autograd.grad((exact_row_norm(total), total)[used], total, dy.double())
    with on_kernels():
        fn.add_layer_norm(x, residual, (9,))[used].backward(dy)
    assert_near(x.grad, want)
    assert_near(residual.grad, want)
    assert x.grad.data_ptr() != residual.grad.data_ptr()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_one_feature_gives_the_bias_and_no_gradient(backend, dtype):
    x, weight, bias = (t.requires_grad_() for t in (randn(5, 1, scale=1e5, dtype=dtype), *affine(1, dtype=dtype)))
    y = layer_norm(x, weight, bias)
    y.backward(randn(5, 1, seed=3, dtype=dtype))
    assert torch.equal(y, bias.expand(5, 1))
    assert not x.grad.any() and not weight.grad.any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
)
def test_modules_match_torch(backend, name, options):
    x = randn(4, 3, 7)
    theirs, ours = (getattr(space, name)((3, 7), device=x.device, **options) for space in (nn, fusednorm))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs)) and repr(ours) == f"Fused{theirs!r}"
    with on_kernels("rows_forward"):
        assert_near(ours(x), theirs(x))


def test_weight_offset_starts_as_the_identity_and_is_added_in_float32(backend):
    x = randn(4, 16, dtype=BF16)
    norm = fusednorm.RMSNorm(16, 1e-5, device=x.device, dtype=BF16, weight_offset=1, out_dtype=F32)
    assert not norm.weight.any()
    nn.init.constant_(norm.weight, 2**-10)  # lost if 1 + w were rounded to bfloat16
    assert_near(norm(x), exact_row_norm(x.double(), 1 + 2**-10, center=False))

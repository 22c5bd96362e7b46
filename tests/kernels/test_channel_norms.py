import functools

import pytest
import torch
from torch import nn

import fusednorm
import helpers
from cases import CASES
from fusednorm import functional as fn
from helpers import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    affine,
    assert_near,
    assert_parity,
    channels_last,
    exact_channel_norm,
    exact_var_mean,
    on_kernels,
    randn,
)

LAYOUTS = {
    "2d": ((70, 19), torch.clone),
    "2d transposed": ((70, 19), lambda x: x.t().contiguous().t()),
    "3d": ((5, 3, 37), torch.clone),
    "nchw": ((3, 5, 7, 7), torch.clone),
    "odd planes, packed": ((7, 16, 7, 7), torch.clone),
    "nhwc": ((3, 70, 3, 5), channels_last),
    "ndhwc": ((2, 3, 4, 5, 6), channels_last),
    "one channel": ((6, 1, 5, 4), channels_last),
    "long planes": ((2, 2, 4500), torch.clone),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm_and_its_running_statistics(backend, dtype, layout):
    shape, arrange = LAYOUTS[layout]
    x = arrange(randn(*shape, offset=2, dtype=dtype))
    old_var, old_mean = affine(shape[1], dtype=dtype)
    mean, var = old_mean.clone(), old_var.clone()
    (y,) = assert_parity(
        lambda x, w, b: fn.batch_norm(x, mean, var, w, b, True, 0.25),
        exact_channel_norm,
        x,
        *affine(shape[1], dtype=dtype),
    )
    assert y.dtype == dtype
    batch_var, batch_mean = exact_var_mean(x.double(), (0, *range(2, x.dim())))
    assert_near(mean, 0.75 * old_mean.double() + 0.25 * batch_mean)
    assert_near(var, 0.75 * old_var.double() + 0.25 * batch_var)


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "arrange"), [(F32, torch.clone), (BF16, channels_last), (F64, channels_last)])
@pytest.mark.pairwise
def test_batch_norm_fusions(backend, activation, added, training, dtype, arrange):
    x, (var, mean) = arrange(randn(4, 19, 3, 7, scale=2, dtype=dtype)), affine(19, dtype=dtype)
    running = None if training else (mean, var.abs())
    assert_parity(
        lambda x, w, b, r: fn.batch_norm(x, mean, var.abs(), w, b, training, activation=activation, residual=r),
        functools.partial(exact_channel_norm, activation=activation, running=running),
        x,
        *affine(19, dtype=dtype),
        randn(*x.shape, seed=5, dtype=dtype) if added else None,
    )


@pytest.mark.parametrize(("inner", "name"), [(2, "batch_norm"), (49, "batch_norm_add_relu"), (63, "batch_norm_eval")])
def test_short_odd_planes_that_share_aligned_loads(backend, small_triton_tiles, inner, name):
    x, *rest = CASES[name].inputs((21, 8, inner), offset=1e6 if name == "batch_norm" else 0)
    assert_parity(CASES[name].fused, CASES[name].exact, x, *rest)
    assert_parity(lambda x: fusednorm.var_mean(x, (0, 2)), lambda x: exact_var_mean(x, (0, 2)), x)
    x[5, 3, 1] = torch.nan
    assert fusednorm.var(x, (0, 2)).isnan().tolist() == [channel == 3 for channel in range(8)]


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu6", "leaky_relu", "hardswish", "sigmoid"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_more_activations_and_their_derivatives(backend, activation, dtype):
    options = {"negative_slope": 0.3} if activation == "leaky_relu" else {}
    x, residual, (weight, bias) = (
        randn(4, 5, 21, dtype=dtype),
        randn(4, 5, 21, seed=1, dtype=dtype),
        affine(5, dtype=dtype),
    )

    def fused(x, w, r):
        return fn.batch_norm(x, None, None, w, bias, True, activation=activation, residual=r, **options)

    def exact(x, w, r):
        return helpers.ACTIVATE[activation](exact_channel_norm(x, w, bias, r), **options)

    assert_parity(fused, exact, x, 4 * weight, residual)
    x.requires_grad_()
    slopes = (torch.autograd.grad(f(x, 4 * weight, residual), x, residual, create_graph=True) for f in (fused, exact))
    assert_near(*(dx for (dx,) in slopes))


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hardswish"])
def test_slopes_at_the_kinks_are_torchs(backend, activation):
    z = torch.tensor([[-3.0], [0.0], [3.0], [6.0]], device=helpers.DEVICE)
    running = z.new_zeros(1), z.new_ones(1)
    assert_parity(lambda z: fn.batch_norm(z, *running, eps=0.0, activation=activation), helpers.ACTIVATE[activation], z)


@pytest.mark.parametrize("activation", [name for name in helpers.ACTIVATE if name])
def test_activations_over_their_whole_range(backend, activation):
    z = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, torch.nan])]).to(helpers.DEVICE)
    with on_kernels():
        y = fn.batch_norm(z[:, None], z.new_zeros(1), z.new_ones(1), eps=0.0, activation=activation)
    want = helpers.ACTIVATE[activation](z.double())
    torch.testing.assert_close(y[:, 0].double(), want, rtol=1e-6, atol=1e-6, equal_nan=True)


def test_a_wider_residual_promotes_the_result(backend):
    (y,) = assert_parity(
        lambda x, r: fn.batch_norm(x, None, None, training=True, activation="relu", residual=r),
        lambda x, r: exact_channel_norm(x, residual=r, activation="relu"),
        randn(6, 3, 5, dtype=BF16),
        randn(6, 3, 5, seed=1),
    )
    assert y.dtype == F32


@pytest.mark.parametrize(
    ("data", "weights", "buffers"), [(BF16, F32, F32), (BF16, BF16, F32), (F32, F16, BF16)], ids=str
)
@pytest.mark.parametrize("training", [True, False])
def test_any_mix_of_dtypes(backend, data, weights, buffers, training):
    var, mean = affine(5, dtype=buffers)
    assert_parity(
        lambda x, w, b: fn.batch_norm(x, mean, var, w, b, training),
        functools.partial(exact_channel_norm, running=None if training else (mean, var)),
        randn(6, 5, 9, dtype=data),
        *affine(5, dtype=weights),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize(("groups", "activation"), [(1, None), (4, "silu"), (18, "relu"), (36, "gelu")])
@pytest.mark.pairwise
def test_group_norm(backend, dtype, arrange, groups, activation):
    x = arrange(randn(2, 36, 3, 7, offset=1, dtype=dtype))
    (y,) = assert_parity(
        lambda x, w, b: fn.group_norm(x, groups, w, b, activation=activation),
        functools.partial(exact_channel_norm, groups=groups, activation=activation),
        x,
        *affine(36, dtype=dtype),
    )
    assert y.stride() == x.stride()


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize(("groups", "pool"), [(40, 3), (5, 10), (3, 37), (9, 40), (2, 600)], ids=str)
def test_groups_that_straddle_vectors_and_tiles(cpu, threads, teams, arrange, groups, pool):
    threads(2)
    assert_parity(
        lambda x, w, b: fn.group_norm(x, groups, w, b),
        functools.partial(exact_channel_norm, groups=groups),
        arrange(randn(9, groups * pool, 7, 11, offset=1e4)),
        *affine(groups * pool),
    )
    assert teams == [2, 2]


@pytest.mark.parametrize("shape", [(5, 12), (1, 12, 1, 1), (3, 12, 5), (2, 12, 2, 3, 2)], ids=str)
def test_group_norm_module(backend, shape):
    x = randn(*shape)
    for has_affine in True, False:
        ours, theirs = (space.GroupNorm(3, 12, affine=has_affine, device=x.device) for space in (fusednorm, nn))
        assert_parity(ours, theirs.double(), x)


@pytest.mark.parametrize(("name", "shape"), [("1d", (6, 3)), ("2d", (4, 3, 2, 5)), ("3d", (2, 3, 2, 3, 2))])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"momentum": 1}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_module_buffers_follow_torch_through_every_mode(backend, name, shape, options):
    ours, theirs = (
        getattr(space, f"BatchNorm{name}")(3, device=helpers.DEVICE, **options) for space in (fusednorm, nn)
    )
    theirs.double()
    tracks = theirs.track_running_stats
    for step, (training, tracking) in enumerate(
        [(1, tracks), (1, tracks), (0, tracks), (1, False), (0, False), (1, tracks)]
    ):
        x = randn(*shape, seed=step, offset=step)
        for module in ours, theirs:
            module.train(bool(training)).track_running_stats = tracking
        with on_kernels("channels_forward"):
            assert_near(ours(x), theirs(x.double()))
        for mine, torchs in zip(ours.state_dict().items(), theirs.state_dict().items(), strict=True):
            assert mine[0] == torchs[0]
            assert_near(mine[1], torchs[1], 2e-6, mine[0])


@pytest.mark.parametrize("shape", [(0, 3, 4), (4, 3, 0)], ids=str)
def test_an_empty_batch_changes_no_statistics(backend, shape):
    norm, x = fusednorm.BatchNorm1d(3, device=helpers.DEVICE), randn(*shape).requires_grad_()
    norm(x).sum().backward()
    assert x.grad.shape == shape and norm.num_batches_tracked == 1
    for values, want in (norm.running_mean, 0), (norm.running_var, 1), (norm.weight.grad, 0), (norm.bias.grad, 0):
        assert values.tolist() == [want] * 3


def test_eval_backward_uses_the_statistics_that_forward_saw(backend):
    norm, x = fusednorm.BatchNorm1d(3, eps=0.25, device=helpers.DEVICE), randn(5, 3).requires_grad_()
    y = norm.eval()(x)
    norm.train()(x.detach() * 100)
    y.sum().backward()
    assert_near(x.grad, torch.full((5, 3), 1.25**-0.5))


def test_strided_buffers_are_updated_in_place_and_their_gaps_are_not(backend):
    x, buffers = randn(8, 3), torch.ones(3, 3, device=helpers.DEVICE)
    with on_kernels():
        fn.batch_norm(x, buffers[:, 0], buffers[:, 2], training=True, momentum=1.0)
    variance, mean = exact_var_mean(x.double(), 0)
    assert_near(buffers, torch.stack([mean, torch.ones_like(mean), variance], 1))

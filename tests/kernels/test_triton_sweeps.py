"""The channel kernels give one result, whether a call's two sweeps take one launch or three."""

import gc
from functools import partial

import pytest
import torch

import fusednorm
import helpers
from cases import CASES
from fusednorm import functional as fn
from helpers import (
    ARRANGEMENTS,
    BF16,
    F32,
    F64,
    affine,
    as_tuple,
    assert_near,
    assert_parity,
    channels_last,
    exact_channel_norm,
    exact_var_mean,
    randn,
)

pytest.importorskip("triton")
from fusednorm.kernels.triton import cards
from fusednorm.kernels.triton.configs import Key
from fusednorm.kernels.triton.launch import Build

pytestmark = pytest.mark.gpu
LAYOUTS = {
    "nchw": ((9, 3, 10, 12), torch.clone),
    "short planes": ((21, 5, 2, 4), torch.clone),
    "packed": ((9, 16, 7, 7), torch.clone),
    "nhwc": ((5, 40, 3, 5), channels_last),
}


@pytest.fixture
def launches(triton, fresh_plans, monkeypatch):
    """The name of each kernel that is started."""
    started, bind = [], Build.bind

    def watched(build, *args, **numbers):
        launch = bind(build, *args, **numbers)
        return lambda *tensors: started.append(build.launcher.function.fn.__name__) or launch(*tensors)

    monkeypatch.setattr(Build, "bind", watched)
    return started


@pytest.fixture(params=ARRANGEMENTS)
def launches_each_way(request, launches, monkeypatch):
    owned = {"tile": 128, "deep_tile": 256, **ARRANGEMENTS[request.param]}
    monkeypatch.setattr(cards, "on_trial", {Key("streamed"): {"tile": 128, "fewest_steps": 1}, Key("owned"): owned})
    return {"owned": 1, "streamed": 3}[request.param]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "dtype", "offset"),
    [("batch_norm", F32, 1e6), ("batch_norm_add_relu", BF16, 0), ("batch_norm_gelu", F64, 1)],
)
def test_batch_norm(launches, launches_each_way, layout, name, dtype, offset):
    shape, arrange = LAYOUTS[layout]
    inputs = [arrange(t) if t.dim() > 1 else t for t in CASES[name].inputs(shape, dtype, offset=offset)]
    assert_parity(CASES[name].fused, CASES[name].exact, *inputs)
    assert len(launches) == 2 * launches_each_way


@pytest.mark.parametrize("layout", ["packed", "nhwc"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_buffers_are_updated_once(launches_each_way, layout, momentum):
    shape, arrange = LAYOUTS[layout]
    ours, theirs = (
        space.BatchNorm2d(shape[1], momentum=momentum).to(helpers.DEVICE) for space in (fusednorm, torch.nn)
    )
    for seed in range(2):
        x = arrange(randn(*shape, seed=seed, offset=3))
        with torch.profiler.profile() as profile:
            y = ours(x)
        assert_near(y, theirs.double()(x.double()))
        assert any(event.name == "aten::add_" for event in profile.events()) == (momentum is None)
    for got, want in zip(ours.buffers(), theirs.buffers(), strict=True):
        assert_near(got, want, 2e-6)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_the_range_holds_and_channels_stay_apart(launches_each_way, layout):
    shape, arrange = LAYOUTS[layout]
    x = arrange(randn(*shape))
    x[:, 0] *= 1e30
    x[:, 1] *= 1e-30
    x[-1, 2, 1, 1] = torch.nan
    y = fn.batch_norm(x, None, None, training=True, eps=1e-70)
    assert_near(y, exact_channel_norm(x.double(), eps=1e-70))


@pytest.mark.parametrize("layout", ["packed", "nhwc"])
def test_a_rebuilt_output_and_a_second_run_keep_the_bits(launches_each_way, layout):
    shape, arrange = LAYOUTS[layout]
    leaves = [t.requires_grad_() for t in (arrange(randn(*shape, offset=5)), *affine(shape[1]))]

    def loss():
        y = fn.batch_norm(leaves[0], None, None, *leaves[1:], True, activation="silu").sin()
        gc.collect()  # the interpreter's closures hold a launch's arguments in a cycle
        return fn.rms_norm(y, y.shape[-1:]).sum()

    with helpers.primitive_calls() as calls:
        rebuilt = torch.autograd.grad(fusednorm.recompute_norms()(loss)(), leaves)
    assert calls.count("channels_rebuild") == 1 and all(map(torch.equal, rebuilt, torch.autograd.grad(loss(), leaves)))


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(("groups", "pool", "plane"), [(11, 2, 6), (5, 10, 49), (3, 40, 64), (6, 1, 35), (1, 256, 9)])
@pytest.mark.pairwise
def test_a_program_that_owns_whole_groups(launches, arrange, samples, groups, pool, plane):
    x = randn(samples, groups, pool * plane, offset=1e4) + 100 * randn(samples, groups, 1, seed=3)
    assert_parity(
        lambda x, w, b: fn.group_norm(x, groups, w, b, activation="silu"),
        partial(exact_channel_norm, groups=groups, activation="silu"),
        arrange(x.view(samples, groups * pool, plane, 1)),
        *affine(groups * pool),
    )
    assert launches == ["normalize_kernel", "grad_input_kernel", *["finish_kernel"] * (samples > 1)]


@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 1500), 1), ((700, 3), 1), ((5, 128), 1), ((100, 70), 0)])
@pytest.mark.parametrize("name", ["var_mean", "std_mean"])
def test_a_short_reduction_is_one_launch_each_way_and_saves_only_its_input(launches, shape, dim, name):
    x = randn(*shape, offset=1e4)
    assert_parity(partial(getattr(fusednorm, name), dim=dim), partial(getattr(torch, name), dim=dim), x)
    prefix = "row_" if shape == (5, 128) else ""
    assert launches == [f"{prefix}moments_kernel", f"{prefix}moments_backward_kernel"]
    spread, _ = getattr(fusednorm, name)(x.requires_grad_(), dim)
    assert [t.shape for t in spread.grad_fn.saved_tensors if t is not None] == [x.shape]


def test_long_rows_keep_their_state_for_backward(launches):
    assert_parity(lambda x: fusednorm.var_mean(x, 1), lambda x: exact_var_mean(x, 1), randn(3, 4100, offset=1e6))
    assert launches == ["row_moments_kernel", "row_moments_backward_kernel"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large to interpret")
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["batch_norm", "group_norm_silu", "var_mean"])
@pytest.mark.parametrize("shape", [(32, 64, 56, 56), (32, 1024, 14, 14), (32, 2048, 7, 7), (128, 256, 56, 56)], ids=str)
def test_real_shapes_are_accurate_and_repeat_their_bits(triton, arrange, name, shape):
    _, *rest = CASES[name].inputs((2, *shape[1:]), F32)
    inputs = [arrange(torch.randn(shape, device="cuda") + 1e4), *rest]
    grads = [torch.randn_like(y) for y in as_tuple(CASES[name].fused(*inputs))]
    assert_parity(CASES[name].fused, CASES[name].exact, *inputs, grads=grads)

    def step():
        leaves = [t.detach().requires_grad_() for t in inputs]
        outputs = as_tuple(CASES[name].fused(*leaves))
        return *outputs, *torch.autograd.grad(outputs, leaves, grads)

    first = step()
    assert all(all(map(torch.equal, first, step())) for _ in range(10))


@pytest.mark.parametrize("name", ["var_mean", "std_mean"])
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
@pytest.mark.parametrize("shape", [(70, 17), (3, 11, 128), (9, 250), (5, 768), (2, 16384)], ids=str)
@pytest.mark.pairwise
def test_moments_of_contiguous_rows_run_on_the_row_tile(launches, name, dtype, shape):
    x = randn(*shape, offset=3 if dtype is BF16 else 1e6 if dtype is F32 else 10, dtype=dtype)
    assert_parity(partial(getattr(fusednorm, name), dim=-1), partial(getattr(torch, name), dim=-1), x)
    assert launches == ["row_moments_kernel", "row_moments_backward_kernel"]


@pytest.mark.parametrize("width", [40, 200])
def test_rows_beside_each_other_keep_their_range_and_their_infinities(launches, width):
    x = randn(7, width, offset=3, dtype=F64) * randn(1).new_tensor([1e-36, 1e-20, 1, 1e20, 1e37, 0, 1])[:, None]
    x[-1, 5] = torch.inf
    x = x.float()
    for got, want in zip(fusednorm.std_mean(x, -1), (x.double().std(-1), x.double().mean(-1)), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=2e-6, atol=0, equal_nan=True)
    assert launches == ["row_moments_kernel"]

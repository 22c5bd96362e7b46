import contextlib
import pickle

import pytest
import torch
from torch import nn

import fusednorm
import helpers
from fusednorm import functional as fn
from helpers import assert_near, assert_parity, channels_last, on_kernels, randn


@pytest.mark.pairwise
@pytest.mark.parametrize(("name", "shape"), [("1d", (3, 4, 9)), ("2d", (4, 2, 5)), ("3d", (2, 4, 2, 3, 2))], ids=str)
@pytest.mark.parametrize("has_affine", [False, True])
@pytest.mark.parametrize(
    "tracking", [{}, {"track_running_stats": True}, {"track_running_stats": True, "momentum": None}], ids=str
)
def test_modules_follow_torch(backend, name, shape, has_affine, tracking):
    ours, theirs = (
        getattr(space, f"InstanceNorm{name}")(4, affine=has_affine, device=helpers.DEVICE, **tracking)
        for space in (fusednorm, nn)
    )
    theirs.double()
    for step, training in enumerate([True, True, False]):
        assert_parity(ours.train(training), theirs.train(training), randn(*shape, seed=step, offset=step))
        for mine, torchs in zip(ours.buffers(), theirs.buffers(), strict=True):
            assert_near(mine, torchs, 2e-6)


def test_the_result_is_contiguous_as_torchs_is(backend):
    x = channels_last(randn(2, 4, 3, 5, offset=1e6))
    (y,) = assert_parity(
        lambda x: fn.instance_norm(x, activation="leaky_relu"),
        lambda x: helpers.exact_channel_norm(x, groups=4, activation="leaky_relu"),
        x,
    )
    assert y.stride() == nn.functional.instance_norm(x).stride()


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_other_back_ends_update_the_same_statistics(cpu, name):
    x, buffers = randn(3, 4, 6, offset=2), [(torch.zeros(4), torch.ones(4)) for _ in range(2)]
    want = fn.instance_norm(x, *buffers[0])
    with fusednorm.use_backend(name):
        assert_near(fn.instance_norm(x, *buffers[1]), want)
    torch.testing.assert_close(*buffers)


def test_it_scripts_traces_and_compiles(cpu):
    plain = nn.Sequential(nn.InstanceNorm2d(4, affine=True, track_running_stats=True))
    model, x = nn.Sequential(fusednorm.InstanceNorm2d(4, affine=True, track_running_stats=True)), randn(2, 4, 3, 3)
    assert_near(torch.jit.script(model)(x), plain(x))
    for wrap in (
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
    ):
        with on_kernels():
            assert_near(wrap(model)(x), plain(x))
    assert_near(model[0].running_var, plain[0].running_var)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "more than 1 spatial", lambda x: fn.instance_norm(x[..., :1])),
        (RuntimeError, "running_mean", lambda x: fn.instance_norm(x, use_input_stats=False)),
        (RuntimeError, "weight", lambda x: fn.instance_norm(x, weight=x[0, 0])),
        (ValueError, "expected 3D or 4D", lambda x: fusednorm.InstanceNorm2d(3)(x[0])),
    ],
)
def test_bad_input(error, words, call):
    with pytest.raises(error, match=words):
        call(randn(2, 3, 4))


@pytest.mark.parametrize("way", ["kernels", "torch", "reference", "scripted", "pickled"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
@pytest.mark.parametrize(("kind", "sizes", "groups"), [("GroupNorm", (2, 4), 2), ("InstanceNorm1d", (4,), 4)])
def test_out_dtype_rounds_once(backend, kind, sizes, groups, dtype, out_dtype, way):
    norm = getattr(fusednorm, kind)(*sizes, device=helpers.DEVICE, dtype=dtype, out_dtype=out_dtype)
    x = randn(3, 4, 70, offset=5, dtype=dtype)
    assert type(norm) != getattr(torch.nn, kind) and repr(norm).startswith(f"Fused{kind}(")  # noqa: E721
    norm = {"scripted": torch.jit.script, "pickled": lambda m: pickle.loads(pickle.dumps(m))}.get(way, lambda m: m)(
        norm
    )
    forced = fusednorm.use_backend(way) if way in ("torch", "reference") else contextlib.nullcontext()
    with forced, helpers.primitive_calls() as calls:
        y = norm(x)
    assert y.dtype is out_dtype and bool(calls) == (way in ("kernels", "pickled"))
    if way != "scripted":  # there it is a cast of torch's result
        helpers.assert_near(y, helpers.exact_channel_norm(x.double(), groups=groups))

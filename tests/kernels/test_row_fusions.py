"""Strided rows, parameters that vary, gates, activations, and the channel axis."""

import contextlib

import pytest
import torch
from torch.nn import functional as F

from fusednorm import functional as fn
from fusednorm import use_backend
from helpers import (
    ACTIVATE,
    BF16,
    F32,
    F64,
    affine,
    assert_near,
    assert_parity,
    channels_last,
    exact_row_norm,
    on_kernels,
    randn,
)


def norm(center, x, weight=None, bias=None, width=None, **options):
    shape = (width or x.shape[-1],)
    return (
        fn.layer_norm(x, shape, weight, bias, **options) if center else fn.rms_norm(x, shape, weight, 1e-5, **options)
    )


@contextlib.contextmanager
def no_copy_of(x):
    with torch.profiler.profile(record_shapes=True) as profile, on_kernels():
        yield
    assert not [e for e in profile.events() if e.name == "aten::copy_" and sorted(e.input_shapes[0]) == sorted(x.shape)]


@pytest.mark.pairwise
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("per_head", [True, False])
@pytest.mark.parametrize(("tokens", "width", "dtype"), [(37, 8, BF16), (9, 33, F32), (2, 150, F32)], ids=str)
def test_qk_norm_on_a_packed_projection(backend, small_triton_tiles, center, per_head, tokens, width, dtype):
    query = randn(2, tokens, 3, 4, width, dtype=dtype, offset=5)[:, :, 1]
    weight, dy = (
        affine(*query.shape[-2 if per_head else -1 :], dtype=dtype)[0],
        randn(2, 4, tokens, width, seed=3, dtype=dtype),
    )
    grads = [dy.transpose(1, 2)]
    assert_parity(
        lambda x, w: norm(center, x, w), lambda x, w: exact_row_norm(x, w, center=center), query, weight, grads=grads
    )
    with no_copy_of(query):
        y = norm(center, query.requires_grad_(), weight)
        torch.autograd.grad(y, query, grads)
    assert y.is_contiguous()


def test_rows_on_more_axes_than_the_kernels_walk_are_copied(backend):
    x = randn(4, 6, 4, 6, 5)[::2, ::2, 1:, ::2].permute(2, 0, 3, 1, 4)
    assert_parity(lambda x, w: norm(True, x, w), exact_row_norm, x, affine(5)[0])


@pytest.mark.parametrize(
    ("tokens", "scale_shape", "shift_shape"),
    [
        (70, (3, 1, 1, 9), (3, 1, 1, 9)),
        (70, (3, 1, 1, 9), None),
        (70, None, (4, 9)),
        (2, (3, 1, 4, 9), (2, 1, 9)),
        (2, (3, 2, 4, 9), (1,)),
        (70, (3, 1, 1, 1), ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_affine", [False, True])
def test_scale_and_shift_broadcast(backend, tokens, scale_shape, shift_shape, has_affine):
    def exact(x, w, b, scale, shift):
        return exact_row_norm(x, w, b) * (1 + (0 if scale is None else scale)) + (0 if shift is None else shift)

    modulation = [None if shape is None else randn(*shape, seed=5, scale=0.3) for shape in (scale_shape, shift_shape)]
    x = randn(3, tokens, 4, 9, offset=1e4)
    assert_parity(
        lambda x, w, b, scale, shift: fn.layer_norm(x, (9,), w, b, scale=scale, shift=shift),
        exact,
        x,
        *(affine(9) if has_affine else (None, None)),
        *modulation,
        grads=[randn(*x.shape, seed=6, offset=0.5) + exact_row_norm(x.double()).float()],
    )


def test_ada_ln_reads_the_chunks_of_one_projection_and_adds_1_in_float32(backend):
    x, chunks = randn(2, 70, 16, dtype=BF16), randn(2, 1, 48, scale=2**-9, dtype=BF16).chunk(3, -1)
    assert_parity(
        lambda x, scale, shift: fn.layer_norm(x, (16,), scale=scale, shift=shift, out_dtype=F32),
        lambda x, scale, shift: exact_row_norm(x, 1 + scale, shift),
        x,
        *chunks[1:],
    )


@pytest.mark.pairwise
@pytest.mark.parametrize("activation", ACTIVATE)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("width", [21, 150])
def test_gates_and_activations(backend, small_triton_tiles, activation, gated, width):
    def fused(x, w, b, gate):
        return fn.layer_norm(x, (width,), w, b, gate=gate, activation=activation)

    def exact(x, w, b, gate):
        z = exact_row_norm(x, w, b)
        return z * ACTIVATE[activation](gate) if gated else ACTIVATE[activation](z)

    x, gate = randn(2, 3, 2 * width, scale=3).chunk(2, -1)
    inputs = (x, *affine(width), gate if gated else None)
    assert_parity(fused, exact, *inputs)
    for name in "torch", "reference":
        with use_backend(name):
            assert_near(fused(*inputs), exact(x.double(), *inputs[1:]))


def test_a_gate_promotes_the_result_and_may_alone_need_a_gradient(backend):
    x, gate = randn(5, 8, dtype=BF16), randn(5, 8, seed=1)
    (y,) = assert_parity(
        lambda g: norm(False, x, gate=g, activation="silu"),
        lambda g: exact_row_norm(x.double(), center=False) * F.silu(g),
        gate,
    )
    assert y.dtype == F32


def over_channels(center):
    def exact(x, weight=None, bias=None):
        return exact_row_norm(x.movedim(1, -1), weight, bias if center else None, center=center).movedim(-1, 1)

    return lambda x, weight=None, bias=None: norm(center, x, weight, bias, x.shape[1], dim=1), exact


@pytest.mark.pairwise
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize(
    ("dtype", "offset", "scale"), [(F32, 1e6, 1), (F32, 0, 1e24), (BF16, 2, 1), (F64, 2, 1)], ids=str
)
@pytest.mark.parametrize("shape", [(2, 70, 5, 15), (3, 6, 8, 8)], ids=str)
def test_over_the_channel_axis_with_no_copy(backend, center, arrange, dtype, offset, scale, shape):
    x, (weight, bias) = arrange(randn(*shape, offset=offset, scale=scale, dtype=dtype)), affine(shape[1], dtype=dtype)
    fused, exact = over_channels(center)
    with on_kernels("columns_backward" if arrange is torch.clone else "rows_backward"):
        (y,) = assert_parity(fused, exact, x, weight, bias if center else None)
    assert y.stride() == x.stride()
    with no_copy_of(x):
        torch.autograd.grad(fused(x.requires_grad_(), weight), x, y.detach())


def test_the_channel_axis_with_no_parameters_an_outlier_or_a_fusion(backend):
    x = randn(2, 300, 3, 3)
    fused, exact = over_channels(True)
    assert_parity(fused, exact, x)
    (y,) = assert_parity(
        lambda x, scale: fn.layer_norm(x, (300,), dim=-3, scale=scale, activation="gelu"),
        lambda x, scale: F.gelu(exact(x) * (1 + scale)),
        x,
        randn(2, 300, 1, 1, seed=1),
    )
    assert y.is_contiguous()
    x[:, :2] += 1e5
    assert_parity(fused, exact, x)


@pytest.mark.parametrize(
    ("error", "names", "options"),
    [
        (RuntimeError, "gate", lambda x: {"gate": x[0]}),
        (TypeError, "gate", lambda x: {"gate": 1.0}),
        (RuntimeError, "scale must broadcast", lambda x: {"scale": x[:2]}),
        (RuntimeError, "shift must broadcast", lambda x: {"shift": x[None]}),
        (RuntimeError, "weight must have shape", lambda x: {"weight": x[:1, :1], "scale": x}),
        (IndexError, "dim", lambda x: {"dim": 3}),
        (RuntimeError, "normalized_shape", lambda x: {"dim": 1}),
        (ValueError, "activation", lambda x: {"activation": "tanh"}),
        (TypeError, "negative_slope", lambda x: {"activation": "leaky_relu", "negative_slope": None}),
    ],
)
def test_bad_fusions_are_named(error, names, options):
    x = randn(3, 4, 5)
    with pytest.raises(error, match=names):
        fn.layer_norm(x, (5,), **options(x))

"""Shapes whose statistics cover so few elements that they would outweigh the input."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fusednorm
from fusednorm import functional as fn
from fusednorm.measuring import memory_of
from fusednorm.ops import small_planes
from helpers import (
    BF16,
    F32,
    F64,
    affine,
    assert_near,
    assert_parity,
    channels_last,
    exact_channel_norm,
    on_kernels,
    randn,
)


@pytest.fixture
def at_any_size(fresh_plans, monkeypatch):
    monkeypatch.setattr(small_planes, "FEWEST_ELEMENTS", 0)
    monkeypatch.setitem(small_planes.SMALL_PLANE, "triton", 6)
    monkeypatch.setattr(small_planes, "SHORT_PLANE", 0)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(17, 12), (16, 12, 3, 2)], ids=str)
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("given", [(True, True), (True, False), (False, True), (False, False)], ids=str)
@pytest.mark.pairwise
def test_group_norm_of_small_planes_runs_as_rows(backend, at_any_size, dtype, shape, activation, given):
    parameters = [p if is_given else None for p, is_given in zip(affine(12, dtype=dtype), given, strict=True)]
    with on_kernels("rows_forward", "rows_backward"):
        assert_parity(
            lambda x, w, b: fn.group_norm(x, 3, w, b, activation=activation),
            lambda x, w, b: exact_channel_norm(x, w, b, groups=3, activation=activation),
            randn(*shape, offset=1e4 * (dtype == F32), dtype=dtype),
            *parameters,
        )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("shape", "groups", "arrange"),
    [
        ((150, 12), 6, torch.clone),
        ((3, 1050), 350, torch.clone),
        ((5, 180, 3), 60, torch.clone),
        ((2, 40, 3, 2), 40, torch.clone),
        ((70, 680, 2, 3), 40, channels_last),
        ((2, 1024, 1, 2), 4, channels_last),
    ],
)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_short_groups_save_no_statistics(cpu, dtype, shape, groups, arrange, activation):
    x = arrange(randn(*shape, offset=1e4 * (dtype == F32), scale=1 if shape[1] > 12 else 1e-3, dtype=dtype))
    with on_kernels("channels_forward", "channels_backward"):
        assert_parity(
            lambda x, w, b: fn.group_norm(x, groups, w, b, activation=activation),
            lambda x, w, b: exact_channel_norm(x, w, b, groups=groups, activation=activation),
            x,
            *affine(shape[1], dtype=dtype),
        )
    y = fn.group_norm(x.requires_grad_(), groups)
    assert y.grad_fn.saved_tensors[-1].numel() == 0


def test_as_rows_it_may_be_written_to_recomputed_and_differentiated_twice(cpu, at_any_size):
    x, weight, bias = leaves = [t.requires_grad_() for t in (randn(16, 6, 2, dtype=F64), *affine(6, dtype=F64))]
    for after in torch.relu_, torch.sin:
        with on_kernels("rows_backward"), fusednorm.recompute_norms():
            got = torch.autograd.grad(fn.rms_norm(after(fn.group_norm(x, 2, weight, bias)).exp(), (2,)).sum(), leaves)
        want = torch.autograd.grad(F.rms_norm(after(F.group_norm(x, 2, weight, bias)).exp(), (2,)).sum(), leaves)
        torch.testing.assert_close(got, want)
    assert torch.autograd.gradgradcheck(lambda x, w, b: fn.group_norm(x, 2, w, b), leaves, fast_mode=True)


@pytest.mark.parametrize("name", ["var_mean", "std"])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("dims", [1, (0, 1)], ids=str)
@pytest.mark.pairwise
def test_short_reductions(backend, name, keepdim, arrange, dims):
    x = arrange(randn(2, 3, 7, 5, offset=1e4))
    ours, theirs = (partial(getattr(library, name), dim=dims, keepdim=keepdim) for library in (fusednorm, torch))
    with on_kernels("moments", "moments_backward"):
        assert_parity(ours, theirs, x)


def test_short_reductions_under_the_rest_of_autograd(cpu):
    x = randn(4, 3, 5, dtype=F64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: fusednorm.std_mean(x, 1), x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: fusednorm.std_mean(x, 1), x)
    assert_near(torch.autograd.grad(fusednorm.var_mean(x, 1)[1].mul_(3).sum(), x)[0], torch.ones_like(x))
    with torch.inference_mode():
        assert_near(fusednorm.var(x.clone(), 1), x.var(1))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((32, 3, 224, 224), lambda library, x, w: library[0].var_mean(x, 1)),
        ((32768, 256), lambda library, x, w: (library[1].group_norm(x, 32, w, w),)),
        ((2048, 256), lambda library, x, w: (library[1].group_norm(x, 128, w, w),)),
    ],
)
def test_peak_memory_stays_near_torchs(cpu, shape, call, trains):
    x, weight = (torch.ones(size, dtype=BF16, requires_grad=trains) for size in (shape, shape[1]))

    def peak(*library):
        def backward(outputs):
            return trains and torch.autograd.grad(outputs, x, [output.detach() for output in outputs])

        return x.nbytes + memory_of(lambda: call(library, x, weight), backward, x.device).peak

    with on_kernels():
        assert peak(fusednorm, fn) <= 1.5 * peak(torch, F)

"""Seeded random graphs give the same bits with recomputing as without, or raise in both."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional as F

from fusednorm import functional as fn
from fusednorm import recompute_norms
from helpers import BF16, F32, affine, channels_last, primitive_calls, randn

SHAPE = (4, 4, 6, 6)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


def with_an_unused_reader(a, b):
    return a + 0 * a.std().detach()


NORMS = [
    lambda x, w, b, _: fn.batch_norm(x, None, None, w[:4], b[:4], True),
    lambda x, w, b, _: fn.batch_norm(x, b[:4].detach(), w[:4].detach().exp(), w[:4], b[:4]),
    lambda x, w, b, r: fn.batch_norm(x, None, None, w[:4], b[:4], True, activation="relu", residual=r),
    lambda x, w, b, _: fn.group_norm(x, 2, w[:4], b[:4], activation="silu"),
    lambda x, w, b, _: fn.layer_norm(x, (6,), w, b),
    lambda x, w, b, r: fn.add_rms_norm(x, r, (6,), w)[0],
    lambda x, w, b, r: fn.rms_norm(x, (6,), w, gate=r, activation="silu"),
    lambda x, w, b, _: F.layer_norm(x.float(), (6,), w, b),
]
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a * 0.3,
    lambda a, b: a.add_(b),
    lambda a, b: a.relu_(),
    lambda a, b: torch.add(a, b, alpha=2),
    lambda a, b: (a + b).relu_(),
    lambda a, b: (b + a).relu(),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: F.silu(a * b, inplace=True),
    lambda a, b: F.silu(a) * b,
    lambda a, b: F.hardswish(a, inplace=True),
    lambda a, b: F.mish(a[:, :, :, :1]).expand(SHAPE) + b,
    lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda a, b: F.relu6(a * 4, inplace=True),
    lambda a, b: F.hardtanh(a.clone(), -0.7, 0.7, inplace=True),
    lambda a, b: F.hardtanh(a),
    lambda a, b: F.gelu(a.transpose(2, -1)),
    lambda a, b: F.gelu(a.permute(1, 0, 3, -2).reshape(-1, 6), approximate="tanh").view(SHAPE),
    lambda a, b: a.to(BF16).float(),
    lambda a, b: a.to(BF16),
    lambda a, b: F.leaky_relu(a, 0.2),
    lambda a, b: F.leaky_relu_(a + b),
    lambda a, b: F.dropout(a, 0.2),
    lambda a, b: channels_last(a),
    lambda a, b: Square.apply(a).clamp(max=4),
    lambda a, b: torch.cat([a, b], 1).sin()[:, 2:6] + torch.cat([a, b, a], 1).cos()[:, 3:7],
    lambda a, b: torch.cat([(ab := torch.cat([a, b], -1)), a], -1).sin()[..., 9:15] + ab.cos()[..., :6],
    with_an_unused_reader,
]


def outcome(seed, around):
    torch.manual_seed(seed)
    generator = random.Random(seed)
    choose, dtype = generator.choice, generator.choice([F32, BF16])
    x, kernel, weight, bias = leaves = [randn(*SHAPE, dtype=dtype), randn(4, 4, 1, 1, seed=1, scale=0.5), *affine(6)]
    for leaf in leaves:
        leaf.requires_grad_()

    def convolved(y):
        return F.conv2d(y, kernel.to(y.dtype))

    def forward():
        results, total = [x * 1], 0
        for _ in range(6):
            results.append(choose(NORMS)(convolved(results[-1]), weight, bias, choose(results)))
            for _ in range(generator.randrange(4)):
                results.append(choose(STEPS)(results[-1], choose(results)))
            total = total + convolved(choose(results))
            results = [choose(results), results[-1]]
        return total + convolved(results[-1])

    try:
        with around():
            loss = fn.layer_norm(forward(), (6,)).float().sin().sum()
        passes = choose([[{}], [{"retain_graph": True}, {}], [{"create_graph": True}]])
        found = [g for options in passes for g in torch.autograd.grad(loss, leaves, materialize_grads=True, **options)]
        if found[0].requires_grad and seed % 3 == 0:
            found += torch.autograd.grad(found[0].square().sum(), leaves, materialize_grads=True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error) or "is not implemented" in str(error)
        return None
    return found


def assert_same_bits(first):
    checksums = refusals = 0
    for seed in range(first, first + 100):
        want = outcome(seed, contextlib.nullcontext)
        with primitive_calls() as calls:
            got = outcome(seed, recompute_norms)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=lambda text, n=seed: f"{n}: {text}")
        checksums, refusals = checksums + calls.count("checksum"), refusals + (want is None)
    assert checksums > 500 and refusals < 50


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (100, 200, 300))])
def test_random_graphs_keep_their_bits(cpu, first):
    assert_same_bits(first)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow to interpret")
def test_random_graphs_keep_their_bits_on_a_gpu(triton, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_same_bits(0)

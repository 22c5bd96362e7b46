"""`convert` on classes that it has never seen."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusednorm
from foreign import assert_same, centred, converted, module_of, rms
from helpers import BF16, F32, assert_near, channels_last, on_kernels, primitive_calls, randn

FORMULAS = {
    "rms_norm(x) * weight": [
        lambda s, x: s.w * rms(x.float()).to(x.dtype),
        lambda s, x: s.w * x * (s.eps + (x * x).mean(dim=-1, keepdim=True)) ** -0.5,
        lambda s, x: x * (s.w * (1 / torch.mean(x**2, axis=[-1], keepdims=True).add(s.eps).sqrt())),
        lambda s, x: (x / (x.square().mean(-1, True) + s.eps).sqrt()).mul_(s.w),
    ],
    "rms_norm(x) * (1 + weight)": [lambda s, x: (rms(x.float()) * (1.0 + s.w.float())).type_as(x)],
    "layer_norm(x) * weight + bias": [
        lambda s, x: s.w * rms(centred(x)) + s.b,
        lambda s, x: s.w * centred(x) / torch.sqrt(centred(x).pow(2).mean(-1, keepdim=True) + s.eps) + s.b,
        lambda s, x: s.w * centred(x) / (x.var(-1, keepdim=True, correction=0) + s.eps).sqrt() + s.b,
        lambda s, x: centred(x) / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + s.eps) * s.w + s.b,
        lambda s, x: F.layer_norm(x.float(), (8,), s.w.float(), s.b.float()).to(x.dtype),
    ],
    "rms_norm(x) * weight + bias": [
        lambda s, x: F.normalize(x, dim=-1) * 8**0.5 * s.w + s.b,
        lambda s, x: F.normalize(x.float(), 2, -1).to(x.dtype) * s.w * x.shape[-1] ** 0.5 + s.b,
    ],
    "gelu_tanh(layer_norm(x) * weight)": [lambda s, x: F.gelu(F.layer_norm(x, [8], s.w), approximate="tanh")],
    "relu6(rms_norm(x))": [lambda s, x: F.hardtanh(rms(x), 0.0, 6.0, True)],
    "layer_norm(x, dim=1) * weight": [lambda s, x: rms(centred(x, 1), dim=1) * s.w[:, None, None]],
}


@pytest.mark.parametrize(("formula", "forward"), [(text, f) for text, forwards in FORMULAS.items() for f in forwards])
def test_a_norm_is_known_by_what_it_computes_under_any_name(cpu, formula, forward):
    plain = module_of(forward, "Thing")
    fused, x = converted(plain), randn(3, 8, 2, 8, offset=1)
    assert f"fused: {formula}\n1 of 1 fused" in fusednorm.explain(fused)
    for arranged in x, channels_last(x), x.transpose(0, 2).contiguous().transpose(0, 2), x[:1]:
        assert len(assert_same(fused, plain, arranged)) == 2
    with torch.autocast("cpu", BF16):
        assert assert_same(fused, plain, x)
    assert assert_same(fused.to(BF16), plain.to(BF16), x.to(BF16), tolerance=0.05)


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("least", [1e-12, 0.5])
def test_normalize_keeps_its_floor_on_the_length(backend, dim, least):
    plain = module_of(
        lambda s, x: F.normalize(x, dim=dim, eps=least) * 8**0.5 * (s.w[:, None, None] if dim == 1 else s.w)
    )
    for size in 0, least / 1e6, least / 3, 1:
        assert len(assert_same(converted(plain), plain, randn(2, 8, 2, 8) * size)) == 2
    with fusednorm.use_backend("reference"):
        assert_same(converted(plain), plain, randn(2, 8, 2, 8) * least / 3)


def test_normalize_is_no_norm_at_another_width(cpu):
    plain = module_of(lambda s, x: F.normalize(x, dim=-1) * 8**0.5)
    fused = converted(plain)
    assert [bool(assert_same(fused, plain, randn(3, width))) for width in (5, 8, 6)] == [False, True, False]
    fused = converted(plain := module_of(lambda s, x: F.normalize(x, dim=-1) * 8**0.5))
    assert [bool(assert_same(fused, plain, randn(3, width))) for width in (8, 5, 8)] == [True, False, True]


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


LOOK_ALIKES = {
    "eps outside the root": lambda s, x: x / (mean_square(x).sqrt() + s.eps),
    "a clamp": lambda s, x: x * mean_square(x).clamp(min=1.0).rsqrt(),
    "normalize": lambda s, x: F.normalize(x, dim=-1) * s.w,
    "a sum": lambda s, x: x * (x.pow(2).sum(-1, keepdim=True) + s.eps).rsqrt(),
    "a detached variance": lambda s, x: x * (mean_square(x).detach() + s.eps).rsqrt(),
    "a detached mean": lambda s, x: (x - x.mean(-1, True).detach()) * (mean_square(centred(x)) + s.eps).rsqrt(),
    "an unbiased variance": lambda s, x: centred(x) * (x.var(-1, keepdim=True) + s.eps).rsqrt(),
    "an uncentred numerator": lambda s, x: x * (mean_square(centred(x)) + s.eps).rsqrt(),
    "an uncentred denominator": lambda s, x: centred(x) * (mean_square(x) + s.eps).rsqrt(),
    "another axis for the mean": lambda s, x: centred(x, 0) * (mean_square(centred(x)) + s.eps).rsqrt(),
    "a dimension not kept": lambda s, x: x * (x.pow(2).mean(-1) + s.eps).rsqrt(),
    "alpha": lambda s, x: x * mean_square(x).add(s.eps, alpha=9).rsqrt(),
    "a fourth power": lambda s, x: x * (x.pow(4).mean(-1, keepdim=True) + s.eps).rsqrt(),
    "a power of 2 by 2": lambda s, x: x * ((2**x).mean(-1, keepdim=True) + s.eps).rsqrt(),
    "the mean less x": lambda s, x: (x.mean(-1, True) - x) * (mean_square(centred(x)) + s.eps).rsqrt(),
    "the root over x": lambda s, x: (mean_square(x) + s.eps).sqrt() / x,
    "twice the inverse": lambda s, x: x * (2 / (mean_square(x) + s.eps).sqrt()),
    "a rounded division": lambda s, x: torch.div(x, (mean_square(x) + s.eps).sqrt(), rounding_mode="floor"),
    "a learnt eps": lambda s, x: x * (mean_square(x) + s.w[0].abs()).rsqrt(),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_gets_no_norm_kernel(cpu, name):
    plain = module_of(LOOK_ALIKES[name])
    calls = assert_same(converted(plain), plain, randn(8, 8, offset=0.5))
    assert "rows_forward" not in calls


def changed_in_between(s, x):
    x = x.detach().clone()
    y = F.layer_norm(x, (8,))
    x.mul_(0)
    return y * s.w + x


def used_twice(s, x):
    y = rms(x)
    return y * s.w + y.sum()


def weight_changed_in_between(s, x):
    gain = s.w.detach().clone()
    y = F.layer_norm(x.detach(), (8,), gain)
    gain.zero_()
    return y + s.b


@pytest.mark.parametrize(
    "forward",
    [
        changed_in_between,
        weight_changed_in_between,
        used_twice,
        lambda s, x: rms(x) * F.silu(rms(x + 1) * s.w),
        lambda s, x: rms(rms(x.bfloat16().float()) * s.w).tanh(),
        lambda s, x: F.dropout(rms(x) * s.w) + torch.rand(8),
        lambda s, x: (rms(x) + s.b) * s.w * s.b + s.w + s.b,
        lambda s, x: F.relu(rms(x)) * s.w + s.b,
        lambda s, x: rms(x.view(x.shape[0], 2, 4)).flatten(1) * s.w,
        lambda s, x: (rms(x) * s.w)[None] * x[:, None],
    ],
)
def test_what_surrounds_a_norm_stays_as_it_was(cpu, forward):
    plain = module_of(forward)
    fused = converted(plain)
    for rows in 3, 5, 1:
        assert "rows_forward" in assert_same(
            fused, plain, randn(rows, 8), tolerance=1e-2 if "bfloat16" in forward.__code__.co_names else 1e-5
        )


def test_float64_arithmetic_on_float32_input_stays_in_float64(cpu):
    plain = module_of(lambda s, x: rms(x.double()) * s.w)
    x = randn(3, 8)
    assert_near(converted(plain)(x), plain(x), 1e-14)
    plain = module_of(lambda s, x: rms(x) * s.w.double())
    assert assert_same(converted(plain), plain, x)


def test_a_gate_and_a_weight_for_each_head(cpu):
    plain = module_of(
        lambda s, x, gate: (s.w * rms(x.float()).to(x.dtype) * F.silu(gate.float())).to(x.dtype), shape=(3, 8)
    )
    fused, (x, gate) = converted(plain), randn(2, 5, 3, 16).chunk(2, -1)
    assert "rms_norm(x) * weight * silu(gate)" in fusednorm.explain(fused)
    assert assert_same(fused, plain, x, gate) == ["rows_forward", "rows_backward"]


class AdaNorm(nn.Module):
    def __init__(self, has_affine):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 16), nn.LayerNorm(8, elementwise_affine=has_affine)

    def forward(self, x, condition):
        scale, shift = self.linear(condition).chunk(2, dim=1)
        return self.norm(x) * (1 + scale[:, None]) + shift[:, None]


@pytest.mark.parametrize("has_affine", [False, True])
def test_ada_ln_is_fused_with_the_norm_that_it_holds(cpu, has_affine):
    plain, x, condition = AdaNorm(has_affine), randn(3, 5, 8), randn(3, 4)
    fused = converted(plain)
    assert "* (1 + scale) + shift" in fusednorm.explain(fused) and fusednorm.explain(fused).endswith("1 of 1 fused")
    assert assert_same(fused, plain, x, condition)
    fused(x, condition)
    with torch.profiler.profile(record_shapes=True) as profile:
        fused(x, condition)
    assert not [e for e in profile.events() if e.name in ("aten::mul", "aten::add") and [3, 5, 8] in e.input_shapes]
    with pytest.warns(UserWarning, match="excluded"):
        assert type(fusednorm.convert(plain, exclude="norm")) is AdaNorm


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_frozen_batch_norm(cpu, dtype):
    plain = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d(4)
    for seed, buffer in enumerate(plain.buffers()):
        buffer.copy_(randn(4, seed=seed).abs())
    x = channels_last(randn(2, 4, 3, 5, dtype=dtype))
    assert assert_same(converted(plain), plain, x, tolerance=2**-7 if dtype is BF16 else 1e-5) == [
        "channels_forward",
        "channels_backward",
    ]


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(randn(8))

    def forward(self, x):
        return self.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))


class Subclassed(nn.BatchNorm1d):
    def forward(self, x):
        return F.relu(F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_rest_of_torch_sees_the_same_model(cpu):
    plain, x = nn.Sequential(Subclassed(8), Written()), randn(5, 8)
    fused = converted(plain)
    for reentrant in False, True:
        leaf = x.clone().requires_grad_()
        with on_kernels("rows_backward", "channels_backward"):
            checkpoint(fused, leaf, use_reentrant=reentrant).sin().sum().backward()
        assert_near(leaf.grad, torch.autograd.grad(plain(leaf).sin().sum(), leaf)[0], 1e-5)
    with on_kernels("channels_forward"):
        assert_near(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), plain(x), 1e-5)
    fused.load_state_dict(plain.state_dict())
    want, _ = plain.eval()(x), fused.eval()
    with torch.inference_mode(), on_kernels("rows_forward"):
        assert_near(fused(x.clone()), want)
    with torch.device("cpu"), on_kernels("rows_forward"):
        assert_near(fused(x), want)
    assert_near(torch.vmap(fused)(x[None])[0], want)
    with primitive_calls() as calls:
        for program in (
            torch.jit.script(fused),
            torch.jit.trace(fused, x, check_trace=False),
            torch.export.export(fused, (x,)).module(),
        ):
            assert torch.equal(program(x), want)
        with fusednorm.use_backend("torch"):
            assert torch.equal(fused(x), want)
    assert not calls and fused.to("meta")(x.to("meta")).is_meta

"""torch.compile(model, backend="fusednorm")."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusednorm
import helpers
from fusing import assert_fuses_alike, assert_same, fused, logged, observed
from helpers import BF16, F32, F64, assert_near, channels_last, on_kernels, primitive_calls, randn, run_python


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class WrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(6)), 1e-3

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, F32))
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Norms(nn.Module):
    """Runs `body(self, a, b)`."""

    def __init__(self, body, dtype=F64):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.linear, self.relu = body, nn.Linear(6, 6), nn.ReLU(inplace=True)
        self.batch, self.other, self.group = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.frozen, self.instance = nn.BatchNorm2d(4).eval(), nn.InstanceNorm2d(4, track_running_stats=True)
        self.layer, self.rms, self.written = nn.LayerNorm(6), nn.RMSNorm(6), WrittenRMSNorm()
        self.bare = nn.LayerNorm(6, elementwise_affine=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.to(helpers.DEVICE, dtype)

    def forward(self, a, b):
        return self.body(self, a, b)


def pair(batch=3, dtype=F64):
    return randn(batch, 4, 2, 6, dtype=dtype), randn(batch, 4, 2, 6, seed=1, dtype=dtype)


def downsampling_block(m, a, b):
    y = m.batch(a)
    y += m.other(b)
    return m.relu(y)


def unassigned_writes(m, a, b):
    y = m.batch(a)
    y.add_(b).relu_()
    return y


def sum_with_users(m, a, b):
    total = a + b
    return total.sin(), m.layer(total), total


ADDED_LAYER_NORM = "layer_norm(x + residual) * weight + bias"
FUSIONS = {
    "relu": (lambda m, a, b: m.relu(m.batch(a)), "relu(batch_norm(x))"),
    "residual": (lambda m, a, b: b + m.batch(a), "batch_norm(x) + residual"),
    "downsampling": (downsampling_block, "batch_norm(x)", "relu(batch_norm(x) + residual)"),
    "unassigned": (unassigned_writes, "relu(batch_norm(x) + residual)"),
    "eval": (lambda m, a, b: F.hardswish(m.frozen(a) + b.cos()), "hardswish(batch_norm(x) + residual)"),
    "group": (lambda m, a, b: F.silu(m.group(a) + b.cos()), "silu(group_norm(x) + residual)"),
    "instance": (lambda m, a, b: F.leaky_relu(m.instance(a) + b.cos(), 0.2), "leaky_relu(instance_norm(x) + residual)"),
    "sum": (sum_with_users, ADDED_LAYER_NORM),
    "written": (lambda m, a, b: F.gelu(m.written(a + b)), "gelu(rms_norm(x + residual) * weight)"),
    "gate": (lambda m, a, b: m.rms(a) * F.silu(m.linear(b)), "rms_norm(x) * weight * silu(gate)"),
    "adaLN": (
        lambda m, a, b: m.bare(a + b) * (1 + b[:, :1, :1]) + b[:, 1:2, :1],
        "layer_norm(x + residual) * (1 + scale) + shift",
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fusions_across_modules(cpu, name):
    body, *formulas = FUSIONS[name]
    with primitive_calls() as calls:
        said = assert_fuses_alike(Norms(body), *pair())
    assert sorted(said["fused"].elements()) == formulas
    assert len(calls) == 4 * len(formulas), "forward and backward, converted and not"


@pytest.mark.parametrize("name", ["downsampling", "sum", "group"])
def test_fusions_on_triton(triton, name):
    with on_kernels():
        assert_fuses_alike(Norms(FUSIONS[name][0], F32), *pair(dtype=F32), tolerance=2e-5)


def whole_model(m, a, b):
    y = m.linear(F.silu(m.group(downsampling_block(m, a, m.linear(b)))))
    return m.written(y + a) + F.relu6(m.layer(y + b))


def test_dynamic_shapes_and_numbers(cpu):
    plain = Norms(whole_model)
    assert assert_fuses_alike(plain, *pair(), dynamic=True) == assert_fuses_alike(plain, *pair())
    model = copy.deepcopy(plain)
    compiled = fused(model, dynamic=True)
    for batch, eps in (3, 1e-3), (5, 1e-3), (7, 0.5):
        model.written.eps = plain.written.eps = eps
        with torch.compiler.set_stance("fail_on_recompile" if batch == 5 else "default"):
            assert_same(observed(compiled, pair(batch), model), observed(plain, pair(batch), plain), 1e-9)


def test_autocast(cpu):
    model, casting = Norms(whole_model, F32), functools.partial(torch.autocast, "cpu", BF16)
    nn.init.constant_(model.layer.bias, 3), nn.init.constant_(model.layer.weight, 0.5)  # rounding flips no ReLU
    model.relu = nn.SiLU()
    said = assert_fuses_alike(model, *pair(8, F32), tolerance=0.1, around=casting)
    assert said["fused"].total() == 5 and not any("batch_norm(x) +" in text for text in said["left"])


def write_between(m, a, b):
    total = a + b
    a.mul_(0)
    return m.layer(total)


def write_through_a_view(m, a, b):
    total = a + b
    total[0].mul_(2)
    return m.layer(total)


def sum_without_gradient(m, a, b):
    with torch.no_grad():
        total = a + b
    return m.layer(total) + a


def residual_written_later(m, a, b):
    y = F.silu(m.batch(a) + (residual := b * 2))
    return y + residual.mul_(2)


def output_used_twice(m, a, b):
    y = m.group(a)
    return F.relu(y), y


def sum_written_over_an_argument(m, a, b):
    a += b
    return m.layer(a)


REFUSALS = [
    (write_between, "in-place operator"),
    (write_through_a_view, "in-place operator"),
    (sum_without_gradient, "grad mode"),
    (residual_written_later, "could overwrite"),
    (output_used_twice, "another user"),
    (sum_written_over_an_argument, None),
]


@pytest.mark.parametrize(("body", "reason"), REFUSALS, ids=[body.__name__ for body, _ in REFUSALS])
def test_what_would_change_a_result_is_left_with_a_reason(cpu, body, reason):
    said = assert_fuses_alike(Norms(body), *pair())
    assert said["fused"].total() == 1
    assert not any("lu(" in text or "x + residual" in text for text in said["fused"])
    assert [reason in text for text in said["left"]] == [True] * bool(reason)


@pytest.mark.parametrize("activation", [F.relu, F.silu])
def test_a_callers_residual_may_be_overwritten_before_backward(cpu, activation):
    model, gradients = Norms(lambda m, a, b: activation(m.batch(a) + b)), []
    for run in fused(model), model:
        a, state = pair()
        y = run(a.requires_grad_(), state)
        state.copy_(y.detach())
        gradients += torch.autograd.grad(y.sin().sum(), a)
    assert_near(*gradients, 1e-9)


def test_a_returned_sum_gets_the_norms_share_of_its_gradient(cpu):
    model, gradients = Norms(sum_with_users), []
    for run in fused(model), model:
        first, y, total = run(*(x.requires_grad_() for x in pair()))
        gradients += torch.autograd.grad((first + y).sin().sum(), total)
    assert_near(*gradients, 1e-9)


def test_a_batch_norms_result_has_torchs_layout(cpu):
    for norm, x in (nn.BatchNorm1d(4), randn(3, 5, 4).mT), (nn.BatchNorm2d(4), channels_last(randn(3, 4, 2, 6))):
        with on_kernels():
            assert fused(lambda x, norm=norm: norm(x))(x).stride() == norm(x).stride()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_is_fused_recomputed_and_keeps_its_random_numbers(cpu, dynamic):
    def body(m, a, b):
        return checkpoint(lambda a, b: F.dropout(downsampling_block(m, a, b)).sin(), a, b, use_reentrant=False)

    with primitive_calls() as calls:
        said = assert_fuses_alike(Norms(body), *pair(), dynamic=dynamic)
    assert said["fused"]["relu(batch_norm(x) + residual)"] == 1 and calls.count("channels_forward") == 8


def test_a_subclass_with_its_own_forward_stays_in_a_checkpoints_graph(cpu):
    model = Norms(lambda m, a, b: checkpoint(m.batch, a, use_reentrant=False).sin())
    model.batch = pytest.importorskip("timm.layers").BatchNormAct2d(4).double()
    assert assert_fuses_alike(model, *pair())["fused"] == {"relu(batch_norm(x))": 1}


def test_a_cumulative_average(cpu):
    plain = Norms(FUSIONS["relu"][0])
    plain.batch.momentum = None
    model = fusednorm.convert(copy.deepcopy(plain))
    for batch in 3, 3, 3:
        with on_kernels():
            assert_same(observed(fused(model), pair(batch), model), observed(plain, pair(batch), plain), 1e-9)


def test_converted_norms_run_their_kernels_where_dynamo_skips_them(cpu):
    model = fusednorm.convert(Norms(torch.compiler.disable(whole_model)))
    with primitive_calls() as calls:
        fused(lambda a, b: F.layer_norm(model(a, b), (6,)))(*pair())
    assert len(calls) == 6


def test_it_warns_only_if_the_whole_model_has_no_norm(cpu, recwarn):
    def broken(x, last):
        x = x.sin()
        torch._dynamo.graph_break()
        return last(x)

    class Stem(nn.Module):
        def forward(self, x):
            return x.sin()

    class Skipped(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
                torch._dynamo.graph_break()  # in a loop, this makes Dynamo skip the frame
            return x

    for function, steps, warns in (
        (Skipped(Stem(), fusednorm.LayerNorm(6)), 2, False),
        (Skipped(Stem()), 2, True),
        (Stem(), 1, True),
        (lambda x: x.cos(), 1, True),
        (lambda x: broken(x, torch.cos), 2, True),
        (lambda x: broken(x, lambda x: F.layer_norm(x, (6,))), 2, False),
    ):
        torch.compiler.reset()
        recwarn.clear()
        warnings.simplefilter("always")
        compiled = fused(function)
        for _ in range(steps):
            compiled(randn(2, 6))
        assert sum("found no norm" in str(warning.message) for warning in recwarn) == warns


def test_an_unknown_formula_is_logged(cpu):
    with logged() as said, pytest.warns(UserWarning, match="found no norm"):
        fused(lambda x: x * (x.abs().mean(-1, True) + 1e-5).rsqrt())(randn(2, 6))
    assert list(said["left"]) == ["rsqrt to torch: no kernel suits its formula or its tensors"]


def test_it_is_found_with_no_import():
    program = """
import torch
model = torch.compile(torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.ReLU()), backend="fusednorm")
print(type(model(torch.ones(2, 4)).grad_fn).__name__)
"""
    assert run_python("-c", program).stdout == "RowNormFunctionBackward\n"

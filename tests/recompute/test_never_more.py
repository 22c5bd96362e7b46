"""A converted model's peak is never above torch's, whatever the norm, the mode and the gradients that are wanted."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn

import fusednorm
from fusednorm.measuring import memory_of
from helpers import BF16, assert_near, on_kernels, randn

CHANNELS, WIDTH = 16, 128


class Written(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))


class WrittenLayerNorm(Written):
    def forward(self, x):
        d = x - x.mean(-1, keepdim=True)
        return d * (d.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight + self.bias


class FrozenBatchNorm(Written):
    def __init__(self, activation=nn.Identity):
        super().__init__(CHANNELS)
        self.mean, self.var = nn.Buffer(torch.zeros(CHANNELS)), nn.Buffer(torch.ones(CHANNELS))
        self.activation = activation()

    def forward(self, x):
        weight, bias, mean, var = (t.reshape(1, -1, 1) for t in (self.weight, self.bias, self.mean, self.var))
        scale = weight * (var + 1e-5).rsqrt()
        return self.activation(x * scale + (bias - mean * scale))


NORMS = {
    "layer": partial(nn.LayerNorm, WIDTH),
    "rms": partial(nn.RMSNorm, WIDTH),
    "written": partial(WrittenLayerNorm, WIDTH),
    "batch": partial(nn.BatchNorm1d, CHANNELS),
    "batch in eval": lambda: nn.BatchNorm1d(CHANNELS).eval(),
    "group": partial(nn.GroupNorm, 4, CHANNELS),
    "instance": partial(nn.InstanceNorm1d, CHANNELS, affine=True),
    "frozen": FrozenBatchNorm,
    "frozen with relu": partial(FrozenBatchNorm, nn.ReLU),
    "frozen with leaky relu": partial(FrozenBatchNorm, partial(nn.LeakyReLU, inplace=True)),
}


class Transposed(nn.Module):
    """Its result is not contiguous, and is held by the operator that made it."""

    def forward(self, x):
        return x.transpose(1, 2).contiguous().tanh().transpose(1, 2)


def step(model, x, mode):
    with torch.autocast("cpu", BF16, enabled=mode == "autocast"):
        loss = model(x).float().square().mean()
    if mode == "penalty":
        wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
        loss = torch.autograd.grad(loss, wanted[0], create_graph=True)[0].square().sum()
    return loss


def peak(model, x, mode):
    step(model, x, mode).backward()
    model.zero_grad()
    x.grad = None
    return memory_of(partial(step, model, x, mode), torch.Tensor.backward, x.device).peak


@pytest.mark.parametrize(
    "mode", ["plain", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("autocast", "transposed", "penalty"))]
)
@pytest.mark.parametrize("name", NORMS)
def test_the_peak_is_at_most_torchs(cpu, name, mode):
    for needs in list(itertools.product([False, True], repeat=3))[1:]:
        torch.manual_seed(0)
        before = Transposed if mode == "transposed" else nn.Identity
        blocks = [(nn.Conv1d(CHANNELS, CHANNELS, 1), before(), NORMS[name](), nn.ReLU()) for _ in range(3)]
        plain = nn.Sequential(*itertools.chain(*blocks), nn.Conv1d(CHANNELS, 1, 1)).requires_grad_(needs[0])
        for _, _, norm, _ in blocks:
            for parameter, is_needed in zip(norm.parameters(), needs[1:], strict=False):
                parameter.requires_grad_(is_needed)
        if not any(parameter.requires_grad for parameter in plain.parameters()):
            continue
        x = randn(32, CHANNELS, WIDTH).requires_grad_(needs[0])
        allowed = 1.02 * peak(plain, x, mode)
        for recompute in False, True:
            model = fusednorm.convert(copy.deepcopy(plain), recompute=recompute)
            with on_kernels():
                assert peak(model, x, mode) <= allowed, f"{needs=}, {recompute=}"
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                if theirs.grad is not None and mode != "autocast" and theirs.grad.abs().max() > 1e-5:
                    assert_near(ours.grad, theirs.grad, 2e-2)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_frozen_batch_norm_saves_no_input(backend, activation):
    x, mean, var, weight = randn(3, 4, 5).requires_grad_(), randn(4, seed=1), randn(4, seed=2).exp(), randn(4, seed=3)
    bias, dy = randn(4, seed=4).requires_grad_(), randn(3, 4, 5, seed=5)
    y = fusednorm.functional.batch_norm(x, mean, var, weight, bias, activation=activation)
    assert y.grad_fn.saved_tensors[0] is None
    want = nn.functional.batch_norm(x, mean, var, weight, bias)
    with on_kernels("channels_backward"):
        got = torch.autograd.grad(y, (x, bias), dy)
    for pair in zip(got, torch.autograd.grad(want.relu() if activation else want, (x, bias), dy), strict=True):
        assert_near(*pair)

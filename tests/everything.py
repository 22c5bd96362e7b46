"""A model with one norm of each kind."""

import contextlib

import torch
from torch import nn

import fusednorm
import helpers
from helpers import assert_near, on_kernels, randn


class Everything(nn.Module):
    def __init__(self, momentum=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.batch = fusednorm.NormActivation(fusednorm.BatchNorm2d(4, momentum=momentum), "silu")
        self.frozen = fusednorm.BatchNorm2d(4).eval()
        self.group = fusednorm.GroupNorm(2, 4)
        self.added = fusednorm.AddNorm(fusednorm.LayerNorm(5))
        self.rms = fusednorm.RMSNorm(5, weight_offset=1)
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.to(helpers.DEVICE)

    def forward(self, x):
        y, total = self.added(self.group(self.frozen(self.batch(x, x))), x)
        spread, mean = fusednorm.std_mean(total, [1, 3], keepdim=True)
        return self.rms(y) * spread + mean


def image(batch=3, seed=0):
    return randn(batch, 4, 2, 5, seed=seed)


def assert_same_step(model, twin, run, x, replayed=False):
    """Compiled for a GPU, the row norms are inlined, and reach no kernel of ours."""
    results = []
    for module, call in (model, run), (twin, twin):
        leaf = x.detach().requires_grad_()
        primitives = ("moments", "channels_backward", "rows_forward", "rows_backward")
        if x.is_cuda and module is model:
            primitives = ("moments", "channels_backward")
        with contextlib.nullcontext() if replayed and module is model else on_kernels(*primitives):
            y = call(leaf)
            results.append([y, *torch.autograd.grad(y.sin().sum(), [leaf, *module.parameters()]), *module.buffers()])
    for pair in zip(*results, strict=True):
        assert_near(*pair, 2e-5)

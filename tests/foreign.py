"""Makes norm classes that `convert` has never seen, and holds them against their unconverted twins."""

import copy
import random
import warnings

import torch
from torch import nn

import fusednorm
from helpers import assert_near, primitive_calls, randn


def module_of(function, name="MyNorm", shape=(8,), **attributes):
    """A new class whose forward is `function(self, ...)`."""
    module = type(name, (nn.Module,), {"forward": function})()
    module.w, module.b = (nn.Parameter(randn(*shape, seed=seed, offset=1, scale=0.3)) for seed in (1, 2))
    for key, value in ({"eps": 0.1} | attributes).items():
        setattr(module, key, value)
    return module


def converted(module):
    with warnings.catch_warnings(action="ignore"):
        return fusednorm.convert(copy.deepcopy(module))


def assert_same(fused, plain, *inputs, tolerance=1e-5, **keywords):
    """Returns the kernels that ran."""
    results = []
    for module in plain, fused:
        torch.manual_seed(0), random.seed(0)
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        with primitive_calls() as calls:
            y = module(*(leaf * 1 for leaf in leaves), **keywords)
            wanted = [*leaves, *module.parameters()]
            results.append([y, *torch.autograd.grad(y, wanted, randn(*y.shape, seed=9).to(y), materialize_grads=True)])
    assert (results[0][0].dtype, results[0][0].stride()) == (results[1][0].dtype, results[1][0].stride())
    for want, got in zip(*results, strict=True):
        assert_near(got, want, tolerance)
    return calls


def rms(x, eps=0.1, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def centred(x, dim=-1):
    return x - x.mean(dim, keepdim=True)

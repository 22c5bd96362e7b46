"""Under the fusing compiler, tensors that nothing can write to unseen take no checksum."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import fusednorm
from fusednorm.recompute import values
from fusing import fused, observed
from helpers import primitive_calls, randn


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


def without_grad(y):
    with torch.no_grad():
        y.mul_(2)
    return y


class Net(nn.Module):
    def __init__(self, between=lambda y: y, shows=None, starts_with_the_norm=False):
        super().__init__()
        self.between, self.shows = between, shows
        self.first = nn.Identity() if starts_with_the_norm else nn.Linear(8, 8)
        self.norm, self.middle, self.last = nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        before = self.first(x)
        y = self.norm(before)
        result = self.last(self.between(self.middle(y)))
        return (result, {"input": before, "view": before[0]}[self.shows]) if self.shows else (result,)


def checks_made(model, x):
    torch.compiler.reset()
    compiled = fused(fusednorm.convert(model, recompute=True), fullgraph=True)
    with primitive_calls() as calls, mock.patch.object(values, "verify", wraps=values.verify) as verify:
        compiled(x)[0].sum().backward()
    assert calls.count("rows_rebuild") == 1 and calls.count("checksum") == verify.call_count
    return verify.call_count


@pytest.mark.parametrize("between", [lambda y: y, lambda y: y.add_(1), lambda y: y.view(-1).neg_().view(-1, 8)])
def test_a_private_tensor_takes_none_and_keeps_its_bits(cpu, between):
    plain = fusednorm.convert(Net(between))
    model, x = copy.deepcopy(plain), randn(64, 8)
    assert checks_made(model, x) == 0
    got, want = (observed(lambda x, m=m: fused(m)(x.detach())[0] + x, [x], m) for m in (model, plain))
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"between": lambda y: (y.data.mul_(2), y)[1]},
        {"between": lambda y: (y.detach().mul_(2), y)[1]},
        {"between": lambda y: (y.view(torch.int32).add_(1), y)[1]},
        {"between": without_grad},
        {"between": lambda y: Doubling.apply(y)},
        {"shows": "input"},
        {"shows": "view"},
        {"starts_with_the_norm": True},
    ],
)
def test_any_other_is_checked(cpu, options):
    assert checks_made(Net(**options), randn(64, 8)) == 1


def test_so_is_all_of_a_graph_whose_input_has_a_past(cpu):
    assert checks_made(Net(), randn(64, 8).requires_grad_()) == 0
    assert checks_made(Net(), randn(64, 8).requires_grad_() * 2) == 1


def test_a_write_to_a_source_that_left_the_graph_is_still_found(cpu):
    torch.compiler.reset()
    result, source = fused(fusednorm.convert(Net(shows="input"), recompute=True))(randn(64, 8))
    source.data.add_(randn(64, 8, seed=1))
    with pytest.raises(RuntimeError, match="differs from the one that forward used"):
        result.sum().backward()

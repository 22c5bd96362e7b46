"""Ordinary code that a rebuild could get wrong. Each must train as it does with `convert` alone."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusednorm
from fusednorm.measuring import memory_of
from helpers import primitive_calls, randn


class Net(nn.Module):
    """Its forward is `function(self, x)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(8, 8)


def one_step(model):
    model(randn(64, 8)).square().mean().backward()


def assert_trains_alike(block, step=one_step):
    """The first norm's result is there to be dropped, which shows that recomputing was on."""
    model = nn.Sequential(linear(), nn.LayerNorm(8), linear(), nn.LayerNorm(8), block, linear(), nn.LayerNorm(8))
    found = []
    for recompute in False, True:
        twin = fusednorm.convert(copy.deepcopy(model), recompute=recompute)
        torch.manual_seed(0)
        with primitive_calls() as calls:
            step(twin)
        assert ("checksum" in calls) == recompute
        found.append([parameter.grad for parameter in twin.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


class WritesOverItsInput(torch.autograd.Function):
    """As Liger's rotary kernel does, with no `mark_dirty`."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[:] *= 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.t()[:].t()])
def test_a_function_may_write_over_its_input_and_return_a_view(cpu, view):
    assert_trains_alike(Net(lambda _, x: view(WritesOverItsInput.apply(view(x)))))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64], ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_result_may_pass_through_a_dtype_that_has_no_kernels(cpu, dtype):
    assert_trains_alike(Net(lambda _, x: x.to(dtype).to(x.dtype)))


@pytest.mark.parametrize(
    "steps",
    [
        lambda m, x: F.dropout(F.gelu(m.layer(x))),
        lambda m, x: F.dropout(F.silu(x)),
        lambda m, x: F.gelu(F.dropout(x)),
        lambda m, x: F.hardtanh(x + x),
        lambda m, x: F.silu(m.layer(x), inplace=True),
        lambda m, x: x.double().float(),
    ],
)
def test_a_result_may_be_clipped_under_no_grad(cpu, steps):
    def clipped(m, x):
        y = steps(m, x)
        with torch.no_grad():
            y.clamp_(max=0.1)
        return y

    assert_trains_alike(Net(clipped, layer=linear()))


@pytest.mark.parametrize("shape", [(8,), (64, 8)])
@pytest.mark.parametrize("kind", [nn.Buffer, torch.Tensor.requires_grad_])
def test_a_scale_that_is_updated_through_its_data_is_not_taken_for_a_mask(cpu, kind, shape):
    def scaled(m, x):
        m.scale.data.add_(1)
        return x * m.scale

    def two_views(model):
        (model(randn(64, 8)) - model(randn(64, 8, seed=1))).square().mean().backward()

    assert_trains_alike(Net(scaled, scale=kind(torch.ones(shape))), two_views)


def test_pieces_may_come_from_threads_that_each_count_their_nodes_from_zero(cpu):
    def joined(m, x):
        made = []
        for layer in m.branches:
            worker = threading.Thread(target=lambda layer=layer: made.append(layer(x)))
            worker.start(), worker.join()
        return m.join(torch.cat(made[:2], 1)) + m.join(torch.cat(made[::2], 1))

    assert_trains_alike(Net(joined, branches=nn.ModuleList(linear() for _ in range(3)), join=nn.Linear(16, 8)))


def test_an_offloader_may_use_the_parameters_memory_again(cpu):
    def step(model):
        for norm in model[1], model[3]:
            norm.register_forward_hook(lambda norm, *_: (norm.weight.data.zero_(), None)[1])
        loss = model(randn(64, 8)).square().mean()
        for norm in model[1], model[3]:
            norm.weight.data = torch.ones(8)
        loss.backward()

    assert_trains_alike(nn.Identity(), step)


def assert_no_higher_peak(model, x):
    peaks = []
    for each in model, fusednorm.convert(copy.deepcopy(model), recompute=True):
        each(x).sum().backward()
        peaks.append(memory_of(partial(each, x), lambda y: y.sum().backward(), x.device).peak)
    assert peaks[1] <= 1.02 * peaks[0]


@pytest.mark.parametrize("batch", [4, 5, 8])
def test_a_recurrent_net_that_keeps_its_states_takes_no_more(cpu, batch):
    def recurrent(m, x):
        states = [x[0]]
        for row in x:
            states.append(m.norm(m.layer(states[-1]) + row))
        return m.head(torch.stack(states))

    model = Net(recurrent, layer=nn.Linear(256, 256), norm=nn.LayerNorm(256), head=nn.Linear(256, 4))
    assert_no_higher_peak(model, randn(400, batch, 256))


@pytest.mark.parametrize("small", [8, 256])
def test_a_concatenation_does_not_hold_a_later_one_past_the_peak(cpu, small):
    def forward(m, x):
        first = torch.cat([m.left(x), m.right(x)], 1)
        return m.norm(m.join(torch.cat([first, m.wide(m.down(F.relu(m.up(first))))], 1)))

    sizes = {"left": (8, small), "right": (8, small), "up": (2 * small, 2048), "down": (2048, 8), "wide": (8, 512)}
    layers = {name: nn.Linear(*size) for name, size in (sizes | {"join": (2 * small + 512, 8)}).items()}
    assert_no_higher_peak(Net(forward, norm=nn.LayerNorm(8), **layers), randn(2048, 8))

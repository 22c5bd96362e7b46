"""convert(model, recompute=True). tests/ranks.py has DDP and FSDP2."""

import copy
import gc
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusednorm
import helpers
from fusednorm.measuring import memory_of
from fusing import fused, observed
from helpers import BF16, primitive_calls, randn

SHAPE = (4, 8, 16, 16)
ONE = 4 * torch.Size(SHAPE).numel()  # the bytes of one activation


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x * self.conv(x.mean((2, 3), keepdim=True)).sigmoid()


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return nn.functional.silu(self.gate(x)) * self.up(x)


class Dense(nn.Module):
    """Each layer reads all that came before it, from a list or from the last concatenation."""

    def __init__(self, nests=False):
        super().__init__()
        self.nests, self.last = nests, nn.Conv2d(32, 8, 1)
        self.layers = nn.ModuleList(nn.Conv2d(8 * count, 8, 1) for count in (1, 2, 3))

    def forward(self, x):
        pieces = [x]
        for layer in self.layers:
            joined = torch.cat(pieces, 1)
            pieces = [joined, layer(joined)] if self.nests else [*pieces, layer(joined)]
        return self.last(torch.cat(pieces, 1))


class NativeDropout(nn.Module):
    """What `nn.Dropout` calls on a GPU."""

    def forward(self, x):
        return torch.native_dropout(x, 0.5, True)[0]


class Shortcut(nn.Module):
    """InstanceNorm saves a contiguous copy of the channels_last tensor that the shortcut saves."""

    def __init__(self):
        super().__init__()
        self.norm, self.shortcut = nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        x = helpers.channels_last(x.neg()).neg()
        return self.norm(x).neg() + self.shortcut(x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in "ab")

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


class Summed(Branches):
    """As in RepVGG."""

    def forward(self, x):
        first, second = (branch[:2](x) for branch in self.branches)
        y = first + second
        y += first
        return y.relu_()


def between_convolutions(*layers):
    torch.manual_seed(0)
    # What follows the last norm is kept.
    last = [nn.Conv2d(8, 2, 1), nn.BatchNorm2d(2)]
    return nn.Sequential(nn.Conv2d(8, 8, 1), *(layer() for layer in layers), *last).to(helpers.DEVICE)


BATCH_NORM = partial(nn.BatchNorm2d, 8)
# Each with the number of activations that are dropped.
MODELS = {
    "relu": ([BATCH_NORM, nn.ReLU], 1),
    "relu6 in place": ([BATCH_NORM, partial(nn.ReLU6, inplace=True)], 2),
    "silu": ([partial(nn.GroupNorm, 2, 8), nn.SiLU], 2),
    "leaky relu in place": ([partial(nn.InstanceNorm2d, 8), partial(nn.LeakyReLU, inplace=True)], 1),
    "gelu": ([partial(nn.LayerNorm, 16), nn.GELU], 2),
    "hand-written": ([HandWritten], 1),
    "residual blocks": ([BATCH_NORM, nn.ReLU, Residual, Residual], 3),
    "squeeze-excite": ([BATCH_NORM, nn.SiLU, SqueezeExcite], 3),
    "dropout": ([BATCH_NORM, nn.Dropout], 1),
    "a CPU's native dropout": ([BATCH_NORM, NativeDropout], 0),
    "a costly step": ([BATCH_NORM, partial(nn.Softmax, 1)], 0),
    "gelu with no norm": ([nn.GELU], 1),
    "silu in place with no norm": ([partial(nn.SiLU, inplace=True)], 1),
    "a gated product": ([Gated], 2),
    "dropout of a softmax": ([partial(nn.Softmax, 1), nn.Dropout], 1),
    "shared pieces": ([Dense], 6),
    "nested pieces": ([partial(Dense, nests=True)], 6),
    "a sum in place": ([Summed, partial(nn.Conv2d, 4, 8, 1), BATCH_NORM, Summed, partial(nn.Conv2d, 4, 8, 1)], 2),
    "the original of a norm's copy": ([Shortcut], 1),
    "pieces that are rebuilt": ([Branches], 2),
}


def held(model):
    """In activations."""
    x = randn(*SHAPE)
    model(x).sum().backward()
    return round(memory_of(lambda: model(x).sum(), torch.Tensor.backward, x.device).held / ONE)


def twins(name="residual blocks", **options):
    model = between_convolutions(*MODELS[name][0])
    return fusednorm.convert(copy.deepcopy(model), **options), fusednorm.convert(model, recompute=True, **options)


def assert_same_bits(plain, model, **options):
    want, got = (observed(m, [randn(*SHAPE)], m, **options) for m in (plain, model))
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_it_holds_less_with_the_same_gradients_and_statistics(cpu, name):
    plain, model = twins(name)
    assert_same_bits(plain, model)
    assert_same_bits(plain, model, around=lambda: torch.autocast("cpu", BF16))
    assert held(plain) - held(model) == MODELS[name][1]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), fused])
def test_it_survives_copies_and_the_fusing_back_end(cpu, copied):
    torch.compiler.reset()
    plain, model = twins()
    assert held(copied(model)) == held(plain) - 3


def test_a_gpus_dropout_is_rebuilt_from_its_mask(cpu, monkeypatch):
    """With a scale of two, a CPU has the same bits. tests/ecosystem/test_gpu_stack.py has other scales."""
    monkeypatch.setattr("fusednorm.recompute.lineage.DROPOUT_DEVICES", ("cpu",))
    plain, model = twins("a CPU's native dropout")
    assert_same_bits(plain, model, around=lambda: torch.autocast("cpu", BF16))
    assert held(plain) - held(model) == 1


def test_revert_undoes_it_and_exclude_is_obeyed(cpu):
    plain, model = twins("silu")
    fusednorm.revert(fusednorm.convert(model, recompute=True))
    assert b"fusednorm" not in pickle.dumps(model)
    assert held(fusednorm.convert(model)) == held(plain)
    plain, model = twins(exclude="4.norm")
    assert held(plain) - held(model) == 2


@pytest.mark.parametrize("compile", [lambda model: model, fused], ids=["eager", "fused"])
@pytest.mark.parametrize(("exclude", "dropped"), [((), 6), ("2", 3), ("2.2", 3)])
def test_what_is_excluded_keeps_its_activation(cpu, compile, exclude, dropped):
    """Each block has a norm's result and a GELU's to drop. An exclusion with no norm in it keeps every GELU's."""

    def block():
        return nn.Sequential(BATCH_NORM(), nn.Conv2d(8, 8, 1), nn.GELU(), nn.Conv2d(8, 8, 1))

    torch.compiler.reset()
    model = between_convolutions(block, block, block)
    before = held(model)
    if compile is fused and exclude == "2":
        dropped = 2
    assert before - held(compile(fusednorm.convert(model, recompute=True, exclude=exclude))) == dropped


def test_what_the_model_holds_at_its_last_norm_goes_when_backward_begins(cpu):
    (_, model), results = twins("relu"), []
    model[2].register_forward_hook(lambda _, given, y: results.append(y))
    loss = model(randn(*SHAPE)).sum()
    memory = weakref.ref(results.pop().untyped_storage())
    torch.autograd.grad(loss, model[-1].weight, retain_graph=True)
    assert memory() is None


def test_anything_but_a_bool_is_refused_before_a_change():
    model = between_convolutions(BATCH_NORM)
    with pytest.raises(TypeError, match="recompute must be True or False"):
        fusednorm.convert(model, recompute="no")
    assert type(model[1]) is nn.BatchNorm2d


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_still_frees_all_and_runs_once(cpu, reentrant):
    results = []
    for model in twins():
        x = randn(*SHAPE).requires_grad_()
        with primitive_calls() as calls:
            memory = memory_of(
                lambda model=model, x=x: checkpoint(model, x, use_reentrant=reentrant).sum(),
                torch.Tensor.backward,
                x.device,
            )
        results.append((memory.held // ONE, x.grad, int(model[1].num_batches_tracked)))
        assert calls.count("channels_backward") == 4
    (_, want, batches), (activations, got, our_batches) = results
    assert activations == 0 and torch.equal(got, want) and our_batches == batches


@pytest.mark.parametrize("ending", ["backward", "no backward", "an error"])
def test_nothing_is_kept_afterwards(cpu, ending):
    _, model = twins()
    memories = []
    for module in model.modules():
        module.register_forward_hook(lambda _, given, y: memories.append(weakref.ref(y.untyped_storage())))
    if ending == "an error":
        model[-1].register_forward_hook(lambda *_: 1 / 0)
    gc.disable()
    try:
        try:
            loss = model(randn(*SHAPE)).sum()
            loss.backward() if ending == "backward" else (loss := None)
        except ZeroDivisionError:
            pass
        assert memories and not any(memory() for memory in memories)
    finally:
        gc.enable()


WRITES = [lambda y: y.data.mul_(2), lambda y: y.detach().numpy().__imul__(2), lambda y: setattr(y, "data", y.data * 2)]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("place", [1, 2])
def test_an_unseen_write_in_forward_is_followed_or_refused(cpu, write, place):
    plain, model = twins("silu")
    for each in plain, model:
        each[place].register_forward_hook(lambda _, given, y: (write(y), None)[1])
    try:
        assert_same_bits(plain, model)
    except RuntimeError as error:
        assert "differs from the one that forward used" in str(error)


@pytest.mark.parametrize("write", WRITES[:2])
def test_an_unseen_write_after_forward_is_followed(cpu, write):
    gradients, outputs = [], []
    for model in twins("silu"):
        model[2].register_forward_hook(lambda _, given, y: outputs.append(y))
        loss = model(randn(*SHAPE)).sum()
        write(outputs.pop())
        gradients += torch.autograd.grad(loss, model[-2].weight)
    assert torch.equal(*gradients)


def test_relu6_and_its_reader_share_one_rebuild(cpu):
    plain, model = twins("relu6 in place")
    for each in plain, model:
        nn.init.constant_(each[1].weight, 5)  # so that both bounds are reached
    with primitive_calls() as calls:
        assert_same_bits(plain, model)
    assert calls.count("channels_rebuild") == 1


@pytest.mark.parametrize("name", ["relu6 in place", "gelu", "residual blocks"])
@pytest.mark.gpu
def test_it_keeps_its_bits_on_the_triton_kernels(triton, name, monkeypatch):
    monkeypatch.setitem(globals(), "SHAPE", (4, 8, 2, 16))
    plain, model = twins(name)
    model[-2].register_forward_hook(lambda *_: (gc.collect(), None)[1])  # the interpreter holds tensors in cycles
    with primitive_calls() as calls:
        assert_same_bits(plain, model, around=lambda: torch.autocast(helpers.DEVICE, BF16))
    assert "checksum" in calls


def test_it_puts_no_hook_on_the_model(cpu):
    _, model = twins("relu")
    x = randn(*SHAPE)
    helpers.assert_near(torch.jit.script(model)(x), model(x), 1e-5)


def residual_net(blocks):
    return fusednorm.convert(between_convolutions(BATCH_NORM, nn.ReLU, *[Residual] * blocks), recompute=True)


def test_equal_steps_hold_equal_memory(cpu):
    model, x = residual_net(12), randn(*SHAPE)
    model(x).sum().backward()
    steps = {memory_of(lambda: model(x).sum(), lambda loss: loss.backward(), x.device) for _ in range(10)}
    assert len(steps) == 1


def test_each_backward_of_a_retained_graph_rebuilds_each_block_once_and_lets_go(cpu):
    model, x = residual_net(6), randn(*SHAPE)
    model(x).sum().backward()
    loss = model(x).sum()
    for _ in range(3):
        with primitive_calls() as calls:
            memory = memory_of(lambda: loss.backward(retain_graph=True), id, x.device)
        assert calls.count("channels_rebuild") == 7 and memory.held < ONE / 2


def test_an_unused_head_holds_no_more_after_backward_than_in_torch(cpu):
    def step(model):
        h = model[:-2](randn(*SHAPE))
        side = model[-2:](h)
        loss = model[-2:](h).sum()
        del h
        model[-1](side)  # this norm lets go of h
        loss.backward()
        return side

    plain, model = twins()
    step(plain), step(model)
    torchs, ours = (memory_of(partial(step, each), id, torch.device("cpu")).held for each in (plain, model))
    assert ours < torchs + ONE / 10


def test_the_work_is_linear_in_the_calls_while_results_are_held(cpu):
    cell = fusednorm.convert(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), recompute=True)

    def python_calls(steps):
        events, states = [], [randn(16, 8)]
        sys.setprofile(lambda *_: events.append(None))
        try:
            for _ in range(steps):
                states.append(cell(states[-1]))
        finally:
            sys.setprofile(None)
        return len(events)

    python_calls(2)
    assert python_calls(1000) < 11 * python_calls(100)


@pytest.mark.parametrize("batch", [1, 4, 32])
def test_large_parameters_are_not_held_once_for_each_call(cpu, batch):
    def step(cell):
        h = randn(batch, 4, 8, 8)
        for _ in range(10):
            h = cell(h)
        return h.sum()

    plain = nn.Sequential(nn.Conv2d(4, 4, 1), nn.LayerNorm([4, 8, 8]), nn.Tanh())
    model = fusednorm.convert(copy.deepcopy(plain), recompute=True)
    torchs, ours = (memory_of(partial(step, m), id, torch.device("cpu")).held for m in (plain, model))
    assert ours < 1.02 * torchs

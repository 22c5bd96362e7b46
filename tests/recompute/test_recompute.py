"""What is dropped and what is kept, seen through `recompute_norms`."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusednorm
import helpers
from cases import CASES
from fusednorm import functional as fn
from fusednorm import recompute_norms
from fusednorm.measuring import memory_of
from fusing import fused, observed
from helpers import BF16, F32, affine, as_tuple, channels_last, primitive_calls, randn

NORMS = [name for name in CASES if "norm" in name]
CPU = torch.device("cpu")


def storage_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def assert_same_bits(function, inputs, module=None, around=recompute_norms):
    """Returns the primitives that recomputing added."""
    twin = copy.deepcopy(module)
    with primitive_calls() as plain:
        want = observed(function or twin, inputs, twin)
    with primitive_calls() as calls:
        got = observed(function or module, inputs, module, around)
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))
    return len(calls) - len(plain)


@pytest.mark.pairwise
@pytest.mark.parametrize("name", NORMS)
def test_an_output_is_dropped_and_rebuilt_to_the_bit(backend, name):
    memories = []

    def function(*inputs):
        y = as_tuple(CASES[name].fused(*inputs))[0]
        memories.append(storage_of(y))
        return y.sin()

    @contextlib.contextmanager
    def collected():
        with recompute_norms():
            yield
            gc.collect()  # the interpreter's closures hold a launch's arguments in a cycle
        is_alive.append(memories[-1]() is not None)

    is_alive, is_kept = [], name.startswith("batch_norm") and "add" in name  # its residual is not saved
    assert assert_same_bits(function, CASES[name].inputs((3, 4, 2, 6)), around=collected) == (not is_kept)
    assert is_alive == [is_kept]


@pytest.mark.parametrize("dtypes", [(BF16, F32), (F32, BF16)], ids=str)
def test_a_sum_of_two_dtypes(backend, dtypes):
    inputs = [randn(5, 600, dtype=dtypes[0]), randn(5, 600, seed=1, dtype=dtypes[1]), *affine(600)]
    assert assert_same_bits(lambda x, r, w, b: fn.add_layer_norm(x, r, (600,), w, b)[0].sin(), inputs) == 1


USES = {
    "three casts": lambda y: sum(y.to(BF16).sin() for _ in range(3)),
    "a slice": lambda y: y[1:, ::2].sin(),
    "a transposed copy": lambda y: y.transpose(-1, 1).reshape(-1, 4).sin(),
    "a permuted cast": lambda y: y.view(3, 4, 12).permute(2, 0, -2).to(BF16)[2:].sin(),
    "another layout": lambda y: channels_last(y).sin(),
    "the output and a cast": lambda y: y.cos() + y.double().sin(),
    "an activation in place": lambda y: y.relu_().sin(),
    "a gate": lambda y: (y * y.mean((2, 3), keepdim=True).sigmoid()).sin(),
}


@pytest.mark.parametrize("use", USES)
def test_views_and_copies_are_rebuilt_from_one_recomputation(cpu, use):
    assert assert_same_bits(lambda x: USES[use](fn.group_norm(x, 2)), [randn(3, 4, 2, 6)]) == 1


def changed_quietly(y):
    with torch.no_grad():
        return y.mul_(2)


def replaced(y):
    y.data = y.data.round()
    return y


CHANGES = [
    torch.exp_,
    changed_quietly,
    replaced,
    lambda y: changed_quietly(y).double(),
    lambda y: changed_quietly(y.double()),
]


@pytest.mark.parametrize("change", CHANGES)
def test_an_output_that_was_changed_is_kept(cpu, change):
    assert assert_same_bits(lambda x: change(fn.layer_norm(x, (6,))).sin(), [randn(3, 6)]) == 0


@pytest.mark.parametrize("change", [lambda y: replaced(y).double(), lambda y: changed_quietly(y.double()).float()])
def test_a_change_that_left_no_trace_is_refused(cpu, change):
    with pytest.raises(RuntimeError, match="differs from the one that forward used"):
        assert_same_bits(lambda x: change(fn.layer_norm(x, (6,))).sin(), [randn(3, 6)])


@pytest.mark.parametrize("changed", ["another tensor", "the output", "a view of it", "the input", "a parameter"])
def test_a_change_in_place_before_backward_still_raises(cpu, changed):
    weight, x = randn(6).requires_grad_(), randn(3, 6).requires_grad_() * 1
    with recompute_norms():
        y = fn.layer_norm(x, (6,))
        other = y.exp()
        loss = (y * weight + other * weight + x.sum() * (weight * weight)).sum()
        targets = {
            "another tensor": other,
            "the output": y,
            "a view of it": y[0],
            "the input": x,
            "a parameter": weight,
        }
        target = targets[changed].detach()
        del y, targets
    changed_quietly(target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, weight)


def block():
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.LayerNorm(32), nn.Linear(32, 2)]
    return nn.Sequential(*layers).to(helpers.DEVICE)


@pytest.mark.parametrize("prepare", [fusednorm.convert, fused], ids=["convert", "back end"])
def test_a_model_holds_less_and_updates_its_statistics_once(cpu, prepare):
    torch.compiler.reset()
    x, model = randn(4, 4, 32, 32), prepare(block())

    def held(model, around):
        def forward():
            with around(), torch.autocast("cpu", BF16):
                return model(x).float().sum()

        return memory_of(forward, torch.Tensor.backward, CPU).held

    held(model, contextlib.nullcontext)
    saving = held(block(), contextlib.nullcontext) - held(model, recompute_norms)
    assert saving == pytest.approx(3 * 2 * x.numel() * BF16.itemsize, rel=0.1)
    assert model.get_submodule("1").num_batches_tracked == 2


def test_parameters_may_be_freed_as_fsdp_does(cpu):
    (weight, bias), x, gain = affine(6), randn(3, 6).requires_grad_(), randn(6).requires_grad_()
    want = fn.layer_norm(x, (6,), weight, bias).sum(0)
    with recompute_norms():
        loss = (fn.layer_norm(x, (6,), weight, bias) * gain).sum()
    for parameter in weight, bias:
        parameter.untyped_storage().resize_(0)
    assert torch.equal(torch.autograd.grad(loss, gain)[0], want)


def test_backward_twice_and_second_derivatives(cpu):
    results = []
    for around in recompute_norms, contextlib.nullcontext:
        x = randn(3, 6).requires_grad_()
        with around():
            y = fn.layer_norm(x, (6,))
            loss = (y.sin() * y).sum()
        (first,), (again,) = (torch.autograd.grad(loss, x, None, True, twice) for twice in (False, True))
        results.append([first, *torch.autograd.grad(again.square().sum(), x)])
    assert all(map(torch.equal, *results))


def test_nothing_outlives_backward_or_a_dropped_graph(cpu):
    gc.disable()
    try:
        with recompute_norms():
            for runs_backward in True, False:
                x = randn(3, 6).requires_grad_() * 1
                memory, loss = storage_of(x), fn.layer_norm(x, (6,)).sin().exp().sum()
                del x
                loss.backward() if runs_backward else (loss := None)
                assert memory() is None
    finally:
        gc.enable()


def inside(function):
    def wrapped(x):
        with recompute_norms():
            return function(x)

    return wrapped


def test_it_does_nothing_under_other_hooks_and_transforms(cpu):
    def function(x):
        return fn.layer_norm(x, (6,)).sin()

    x = randn(3, 6)
    assert assert_same_bits(lambda x: checkpoint(inside(function), x, use_reentrant=False), [x]) == 0
    assert torch.equal(*(torch.func.grad(lambda x, f=f: f(x).sum())(x) for f in (inside(function), function)))
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t.detach(), lambda t: t):
        inside(function)(x.requires_grad_())
    assert len(packed) == 3


def test_it_does_nothing_under_inductor(cpu):
    torch.compiler.reset()
    function = torch.compile(lambda x: F.silu(fn.rms_norm(x, (6,))), fullgraph=True)
    assert assert_same_bits(function, [randn(3, 6)]) == 0
    with pytest.warns(UserWarning, match="around the compiled call"):
        torch.compile(inside(torch.sin), backend="eager", fullgraph=True)(randn(3, 6))


def test_dynamo_does_not_compile_the_hooks_of_code_that_it_skips(cpu):
    @torch.compiler.disable(recursive=False)
    def step(y, gain):
        return torch.autograd.grad((y.pop() * gain).sum() + (gain * gain).sum(), gain)

    torch.compiler.reset()
    x, gain, graphs = randn(3, 6).requires_grad_(), randn(6).requires_grad_(), []
    with primitive_calls() as calls, recompute_norms():
        y = [fn.layer_norm(x, (6,))]
        torch.compile(lambda: step(y, gain), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs and calls.count("rows_forward") == 2


def test_readers_on_two_streams_do_not_share_a_rebuilt_output(cpu, monkeypatch):
    def three_readers(x):
        y = fn.layer_norm(x, (5,))
        return y.sin() + y.cos() + y.square()

    streams = iter(["side", "side", "main"])
    monkeypatch.setattr("fusednorm.recompute.values._current_stream", lambda device: next(streams))
    assert assert_same_bits(three_readers, [randn(3, 5)]) == 2

"""What is dropped and what is kept, seen through `recompute_norms`."""

import contextlib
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


def last_norm(y):
    """Only what lies before a norm is dropped."""
    return fn.rms_norm(y, y.shape[-1:])


def assert_same_bits(function, inputs, around=recompute_norms):
    """Returns how many norms were run again."""
    with primitive_calls() as plain:
        want = observed(lambda *given: last_norm(function(*given)), inputs)
    with primitive_calls() as calls:
        got = observed(lambda *given: last_norm(function(*given)), inputs, None, around)
    assert all(torch.equal(*pair) for pair in zip(got, want, strict=True))
    return len(calls) - calls.count("checksum") - len(plain)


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
        gc.collect()
        is_alive.append(memories[-1]() is not None)

    is_alive, is_kept = (
        [],
        name.startswith("batch_norm") and "add" in name and "silu" not in name,
    )  # its residual is not saved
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
    assert assert_same_bits(lambda x: change(fn.layer_norm(x, (6,))).sin(), [randn(8, 6)]) == 0


@pytest.mark.parametrize("change", [lambda y: replaced(y).double(), lambda y: changed_quietly(y.double()).float()])
def test_a_change_that_left_no_trace_is_refused(backend, change):
    with pytest.raises(RuntimeError, match=r"differs from the one that forward used.*through \.data"):
        assert_same_bits(lambda x: change(fn.layer_norm(x, (6,))).sin(), [randn(8, 6)])


@pytest.mark.parametrize("changed", ["another tensor", "the output", "a view of it", "the input", "a parameter"])
def test_a_change_in_place_before_backward_still_raises(cpu, changed):
    weight, x = randn(6).requires_grad_(), randn(3, 6).requires_grad_() * 1
    with recompute_norms():
        y = fn.layer_norm(x, (6,))
        other = y.exp()
        loss = last_norm(y * weight + other * weight + x.sum() * (weight * weight)).sum()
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
    layers.append(nn.LayerNorm(2))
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


@pytest.mark.parametrize(
    ("rows", "is_freed_early", "rebuilds"), [(8, False, 1), (8, True, 1), (4, True, 1), (2, True, 0), (512, True, 1)]
)
@pytest.mark.parametrize("operand", ["gain", "its data", "the input"])
def test_parameters_may_be_freed_as_fsdp_does(cpu, rows, is_freed_early, rebuilds, operand):
    """They are copied at once, unless they are so large that the result is kept."""
    weight, bias, gain, x = parameters = [*map(nn.Parameter, (*affine(6), randn(6), randn(rows, 6)))]
    later = randn(6, 6).requires_grad_()

    def free():
        for parameter in parameters:
            parameter.untyped_storage().resize_(0)

    def loss(between):
        y = fn.layer_norm(x if operand == "the input" else x * 1, (6,), weight, bias)
        y = y @ later + (y * (gain.data if operand == "its data" else gain)) @ later
        between()
        return last_norm(y).sum()

    (want,) = torch.autograd.grad(loss(list), later)
    with recompute_norms():
        dropping = loss(free if is_freed_early else list)
    free()
    with primitive_calls() as calls:
        assert torch.equal(torch.autograd.grad(dropping, later)[0], want)
    assert calls.count("rows_rebuild") == (0 if operand == "the input" else rebuilds)


def test_backward_twice_and_second_derivatives(cpu):
    results = []
    for around in recompute_norms, contextlib.nullcontext:
        x = randn(3, 6).requires_grad_()
        with around():
            y = fn.layer_norm(x, (6,))
            loss = last_norm(y.sin() * y).sum()
            del y
        (first,), (again,) = (torch.autograd.grad(loss, x, None, True, twice) for twice in (False, True))
        results.append([first, *torch.autograd.grad(again.square().sum(), x)])
    assert all(map(torch.equal, *results))


def test_nothing_outlives_backward_or_a_dropped_graph(cpu):
    gc.disable()
    try:
        with recompute_norms():
            for runs_backward in True, False:
                x = randn(3, 6).requires_grad_() * 1
                memory, loss = storage_of(x), last_norm(fn.layer_norm(x, (6,)).sin().exp()).sum()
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
    assert assert_same_bits(function, [randn(8, 6)]) == 0
    with pytest.warns(UserWarning, match="around the compiled call"):
        torch.compile(inside(torch.sin), backend="eager", fullgraph=True)(randn(3, 6))


def test_dynamo_does_not_compile_the_hooks_of_code_that_it_skips(cpu):
    @torch.compiler.disable(recursive=False)
    def step(y, gain):
        return torch.autograd.grad((y.pop() * gain).sum() + (gain * gain).sum(), gain)

    torch.compiler.reset()
    x, gain, graphs = randn(3, 6).requires_grad_(), randn(6).requires_grad_(), []
    with recompute_norms():
        y = [fn.layer_norm(x, (6,)) * gain]
        last_norm(y[0])
    with primitive_calls() as calls:
        torch.compile(lambda: step(y, gain), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs and calls.count("rows_rebuild") == 1


class Sneaky(torch.autograd.Function):
    """It uses the names that torch's own nodes have, and expects the very tensor that it saved."""

    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        ctx.name, ctx.record, y.limit = "mine", "mine", 0.5
        return y.round()

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        assert ctx.name == ctx.record == "mine"
        return dy * (y.abs() < y.limit)


def conjugated(y):
    z = y * torch.tensor(1 + 2j).expand(6)
    return (z * z.conj()).real


def through_a_sparse_tensor(y):
    scores = torch.sparse_coo_tensor(torch.arange(8).expand(2, 8), y[:, 0], (8, 8), check_invariants=True)
    return y * torch.sparse.softmax(scores, 1).coalesce().values()[:, None]


def beside_an_unused_reader(y):
    unused = y.std()
    return y.relu_().sin() + unused.detach()


@pytest.mark.parametrize(
    ("use", "rebuilds"),
    [(Sneaky.apply, 0), (conjugated, 0), (through_a_sparse_tensor, 0), (beside_an_unused_reader, 1)],
)
def test_what_is_not_on_the_allow_list_is_left_as_it_is(cpu, use, rebuilds):
    assert assert_same_bits(lambda x: use(fn.layer_norm(x, (6,))), [randn(8, 6)]) == rebuilds


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("bound", [0.7, 1.0])
def test_a_clamp_shares_its_result_only_if_the_dtype_holds_its_bounds(cpu, dtype, bound):
    def function(x):
        return F.hardtanh_(fn.batch_norm(x, None, None, training=True), -bound, bound).sin()

    assert assert_same_bits(function, [randn(64, 6, dtype=dtype)]) == (1 if bound == 1 else 2)


def test_a_clamp_does_not_see_a_later_write_to_its_result(cpu):
    results = []

    def function(x):
        results.append(F.hardtanh_(fn.layer_norm(x, (6,))))
        y = last_norm(results[-1].sin())
        results[-1].data.zero_()
        return y

    assert assert_same_bits(function, [randn(8, 6)]) == 0


@pytest.mark.parametrize("activation", [torch.relu, F.relu6, F.leaky_relu])
def test_a_norm_its_residual_and_its_activation_are_one_launch(backend, activation):
    x, weight = randn(4, 8, 6, dtype=BF16).requires_grad_(), randn(6, 6, dtype=BF16).requires_grad_()

    def loss():
        h = x @ weight
        return last_norm(activation(fn.batch_norm(h @ weight, None, None, training=True).add_(h)) @ weight).sum()

    (want,), dropping = torch.autograd.grad(loss(), weight), recompute_norms()(loss)()
    with primitive_calls() as calls:
        assert torch.equal(torch.autograd.grad(dropping, weight)[0], want)
    if helpers.DEVICE == "cuda" or backend == "cpu":  # the interpreter's cycles keep tensors from being released
        assert calls.count("channels_rebuild") == 1 and calls.count("checksum") == (activation is F.leaky_relu)


def test_an_overflow_is_no_write(cpu):
    x = randn(3, 6, 7, 7, dtype=torch.float16)
    x[0, 1, 2, 2] = torch.inf
    with recompute_norms():
        y = last_norm(channels_last(fn.batch_norm(x.requires_grad_(), None, None, training=True)).float().sin())
    with primitive_calls() as calls:
        assert torch.autograd.grad(y.sum(), x)[0].isnan().any() and "channels_rebuild" in calls


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.transpose(0, 1), lambda y: y.view(2, -1, 8)])
def test_a_row_norm_is_rebuilt_in_one_launch_in_its_readers_dtype(backend, view):
    x, gain = randn(64, 8).requires_grad_(), randn(1, dtype=torch.bfloat16).requires_grad_()

    def loss():
        return last_norm(view(fn.layer_norm(x * 1, (8,))).bfloat16() * gain).float().sin().sum()

    want = torch.autograd.grad(loss(), gain)
    with recompute_norms():
        dropping = loss()
    with primitive_calls() as calls:
        assert torch.equal(*torch.autograd.grad(dropping, gain), *want)
    assert calls.count("rows_rebuild") == 1 and "checksum" not in calls


def test_a_rebuild_runs_under_the_settings_of_forward(cpu, threads):
    @contextlib.contextmanager
    def other_settings():
        threads(3)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), recompute_norms():
            yield
        threads(1)

    x, weight = randn(2003, 37).requires_grad_(), randn(37, 4).requires_grad_()
    with other_settings():
        loss = last_norm(F.silu(F.gelu(fn.layer_norm(x, (37,)))) @ weight).sum()
    with primitive_calls() as calls:
        loss.backward()
    assert calls.count("checksum") == 2 and torch.get_num_threads() == 1 and torch.backends.mkldnn.enabled


def test_a_dispatch_mode_is_told_that_it_sees_no_saving(cpu):
    model = fusednorm.convert(block(), recompute=True)
    with helpers.CustomOpCalls(), pytest.warns(UserWarning, match="does nothing under a dispatch mode"):
        model(randn(4, 4, 32, 32))

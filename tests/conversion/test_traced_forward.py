"""A converted class runs its own forward, whatever that does and however it changes."""

import copy
import functools
import os
import random
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusednorm
from foreign import assert_same, centred, converted, module_of, rms
from fusednorm import compat
from fusednorm.graph import forward as front_end
from helpers import assert_near, on_kernels, randn

SETTINGS = {"eps": 0.1}


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


def counting(s, x):
    s.calls = s.calls + 1
    return rms(x)


def without_gradients(s, x):
    with torch.no_grad():
        gain = s.w * 2
    return rms(x) * gain


@pytest.mark.parametrize(
    "forward",
    [
        counting,
        without_gradients,
        lambda s, x: rms(x) * random.random(),
        lambda s, x: s.seen.append(len(s.seen)) or rms(x),
        lambda s, x: rms(x, s.config.eps),
        lambda s, x: s.register_buffer("power", s.w.detach() + x.detach().pow(2).mean()) or rms(x),
    ],
)
def test_a_forwards_effects_happen_once_for_each_call_and_never_in_convert(cpu, forward):
    plain = module_of(forward, calls=0, seen=[], config=types.SimpleNamespace(eps=0.3))
    drawn, fused = random.getstate(), converted(plain)
    assert (fused.calls, fused.seen, list(fused.buffers()), random.getstate()) == (0, [], [], drawn)
    is_untraceable = torch.__version__ < "2.12" and "random" in forward.__code__.co_names
    for seed in range(2):
        assert assert_same(fused, plain, randn(3, 8, seed=seed)) or is_untraceable
    assert (fused.calls, fused.seen) == (plain.calls, plain.seen)
    torch.testing.assert_close(list(fused.buffers()), list(plain.buffers()))


@functools.cache
def cached_settings():
    return {"eps": 0.1}


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda s, x: rms(x) if x.sum() > 0 else x, "Data-dependent"),
        (lambda s, x: print(end="") or rms(x), "builtin"),
        (lambda s, x: Reversal.apply(rms(x)), "autograd Function"),
        (lambda s, x: rms(x, cached_settings()["eps"]), "cached function"),
        (lambda s, x: rms(x) * float(os.environ.get("GAIN", "1")), "environment"),
        (lambda s, x: rms(x) * (1 + torch.distributed.is_initialized()), "process group"),
        (lambda s, x: rms(x) * vars(s).get("gain", 1), "`vars`"),
        (lambda s, x: rms(x) * s.__dict__.get("gain", 1), "__dict__"),
    ],
)
def test_what_cannot_be_traced_runs_as_it_was_written_and_explain_says_so(cpu, forward, reason):
    plain = module_of(forward)
    fused = converted(plain)
    for _ in range(2):
        assert not assert_same(fused, plain, randn(3, 8), tolerance=0)
    report = fusednorm.explain(fused)
    assert "cannot be traced" in report and reason in report
    assert report.endswith("0 of 1 fused")


def test_with_dynamo_switched_off_it_runs_as_it_was_written(cpu, monkeypatch):
    plain, x = module_of(lambda s, x: rms(x) * s.w), randn(3, 8)
    fused = converted(plain)
    assert assert_same(fused, plain, x)
    with torch.compiler.set_stance("force_eager"):
        assert not assert_same(fused, plain, x, tolerance=0) and "switched off" in fusednorm.explain(fused)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert not assert_same(fused, plain, x[0], tolerance=0) and "switched off" in fusednorm.explain(fused)


def test_past_the_limit_on_graphs_the_known_calls_stay_fused(cpu, monkeypatch):
    monkeypatch.setitem(compat.SETTINGS, "recompile_limit", 2)
    plain, x = module_of(lambda s, x: rms(x) * len(s.label), label="a"), randn(3, 8)
    fused, ran = converted(plain), []
    for plain.label in "a", "bb", "ccc", "a":
        fused.label = plain.label
        ran.append(bool(assert_same(fused, plain, x)))
    assert ran == [True, True, False, True] and "other kinds of call" in fusednorm.explain(fused)


def test_an_error_while_the_graph_runs_is_the_callers_and_repeats_no_effect(cpu):
    def forward(s, x, index=None):
        s.total.add_(1)
        return rms(x) if index is None else rms(x)[index]

    fused = converted(module_of(forward, total=torch.zeros(())))
    with pytest.raises(IndexError):
        fused(randn(3, 8), torch.tensor([5]))
    assert fused.total == 1 and fusednorm.explain(fused).endswith("1 of 1 fused")


def test_a_value_that_leaves_the_forward_keeps_its_share_of_the_gradient(cpu):
    def forward(s, x):
        inverse = (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()
        return x * inverse * s.w, inverse, rms(x + 1)

    plain, x = module_of(forward), randn(3, 8).requires_grad_()
    with on_kernels():
        results = [module(x) for module in (plain, converted(plain))]
    assert_near(*(torch.autograd.grad(y.sum(), inverse)[0] for y, inverse, _ in results), 1e-5)


def test_weights_that_are_empty_during_convert(cpu):
    plain = module_of(lambda s, x: rms(x) * s.w + s.b)
    fused = copy.deepcopy(plain)
    fused.w.data, fused.b.data = torch.empty(0), torch.empty(0)
    fusednorm.convert(fused)
    fused.w.data, fused.b.data = plain.w.data, plain.b.data
    assert assert_same(fused, plain, randn(3, 8))


def test_threads_may_trace_and_run_one_class_at_once(cpu):
    plain = module_of(lambda s, x: rms(x) * s.w)
    fused, before = converted(plain), torch._dynamo.config.get_config_copy()

    def gradient(module, rank):
        x = randn(*[3] * rank, 8).requires_grad_()
        return [torch.autograd.grad(checkpoint(module, x, use_reentrant=False).sin().sum(), x)[0] for _ in range(20)][
            -1
        ]

    with ThreadPoolExecutor(4) as pool, on_kernels():
        for rank, got in enumerate(pool.map(functools.partial(gradient, fused), range(4))):
            assert_near(got, gradient(plain, rank), 1e-5)
    assert torch._dynamo.config.get_config_copy() == before


def moody(s, x, extra=None, twice=False):
    y = rms(x, s.eps + SETTINGS["eps"], s.dims[0]) * (s.w if s.training else s.b) * s.class_gain
    y = y if s.b is None or x.shape[0] < 4 else y + s.b
    y = s.act(y if extra is None else y + extra)
    return 2 * y if twice else y


CHANGES = {
    "eps": lambda m, patch: setattr(m, "eps", 2.0),
    "eval": lambda m, patch: m.eval(),
    "an item of a list": lambda m, patch: m.dims.__setitem__(0, 0),
    "a new parameter": lambda m, patch: setattr(m, "w", nn.Parameter(randn(8, seed=5))),
    "a parameter of another shape": lambda m, patch: setattr(m, "w", nn.Parameter(randn(1, seed=5))),
    "no bias": lambda m, patch: setattr(m, "b", None),
    "a dtype": lambda m, patch: m.double(),
    "a child": lambda m, patch: setattr(m, "act", nn.Tanh()),
    "a child's option": lambda m, patch: setattr(m.act, "negative_slope", 0.5),
    "a hook on a child": lambda m, patch: m.act.register_forward_hook(lambda _, inputs, y: y + 1),
    "a class attribute": lambda m, patch: patch.setattr(type(m).__mro__[-3], "class_gain", 3.0),
    "an attribute over the class's": lambda m, patch: setattr(m, "class_gain", 3.0),
    "a global's item": lambda m, patch: patch.setitem(SETTINGS, "eps", 5.0),
    "a global function": lambda m, patch: patch.setitem(globals(), "rms", lambda x, *_: x.cos()),
    "one of torch's": lambda m, patch: patch.setattr(torch, "rsqrt", lambda x: x.sqrt()),
    "a parametrisation": lambda m, patch: nn.utils.parametrize.register_parametrization(m, "w", nn.Softplus()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_followed(cpu, monkeypatch, change):
    plain = module_of(moody, dims=[-1], act=nn.LeakyReLU())
    type(plain).class_gain = 1.0
    fused, x = converted(plain), randn(5, 8)
    assert assert_same(fused, plain, x)
    before = plain(x)
    for module in plain, fused:
        CHANGES[change](module, monkeypatch)
    assert change == "a dtype" or not torch.equal(plain(x), before)
    assert_same(fused, plain, x)


def family():
    """New classes each time, since the tests change them."""

    class Settings:
        def gain(self):
            return 1.0

    class Activation(nn.Module):
        def forward(self, x):
            return x.tanh()

    class Base(nn.Module):
        level = property(lambda self: 1.0)

        def normalised(self, x):
            return rms(x)

    class FamilyNorm(Base):
        def __init__(self):
            super().__init__()
            self.settings, self.act = type("Own", (Settings,), {})(), type("Own", (Activation,), {})()

        def forward(self, x):
            return self.act(self.normalised(x)) * self.settings.gain() * self.level

    return FamilyNorm


def tripled(self, x):
    return 3 * rms(x)


PATCHES = {
    "the converted class": lambda m: (type(m), "normalised", tripled),
    "a base class": lambda m: (type(m).__mro__[-3], "normalised", tripled),
    "the instance": lambda m: (m, "normalised", functools.partial(tripled, m)),
    "reloaded code": lambda m: (type(m).normalised, "__code__", tripled.__code__),
    "a property": lambda m: (type(m).__mro__[-3], "level", property(lambda self: 3.0)),
    "an override in a helper's class": lambda m: (type(m.settings), "gain", lambda self: 3.0),
    "a helper's base class": lambda m: (type(m.settings).__base__, "gain", lambda self: 3.0),
    "a child's class": lambda m: (type(m.act), "forward", tripled),
    "a child's call": lambda m: (type(m.act), "__call__", tripled),
    "a method of tensors": lambda m: (torch.Tensor, "pow", lambda x, power: x.abs()),
}


@pytest.mark.parametrize("place", PATCHES)
def test_a_patch_that_dynamo_does_not_guard_is_followed(cpu, monkeypatch, place):
    kind, x = family(), randn(3, 8)
    with on_kernels():
        before = (fused := fusednorm.convert(kind()))(x)
    monkeypatch.setattr(*PATCHES[place](fused), raising=False)
    want = kind.forward(fused, x)
    assert not torch.allclose(want, before)
    assert_near(fused(x), want, 1e-5)


def test_a_global_hook_sees_the_children(cpu):
    fused, x, seen = fusednorm.convert(family()()), randn(3, 8), []
    fused(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fused(x)
    assert seen == [fused.act, fused]


def generated(pick):
    """The source of a forward, from parts that a user might write."""
    spelling = pick(["rms(x, s.eps)", "rms(centred(x), s.eps)", "F.layer_norm(x, (8,), eps=s.eps)", "s.helper(x)"])
    steps = [
        "y * s.w",
        "y * (1 + s.w if getattr(s.w, 'centred', False) else s.w)",
        "y + s.b if s.b is not None else y",
        "y + s.extra if hasattr(s, 'extra') else y",
        "y * getattr(s, 'gain', 1.0)",
        "y * s.class_gain",
        "s.act(y)",
        "F.silu(y) if s.training else y",
        "y * 2 if x.shape[0] > 3 else y",
        "y * SETTINGS['eps']",
    ]
    lines = [f"y = {spelling}", *(f"y = {pick(steps)}" for _ in range(5)), "return y"]
    return "def forward(s, x):\n    " + "\n    ".join(lines)


EDITS = [
    lambda m: setattr(m, "eps", m.eps * 3),
    lambda m: setattr(m, "b", None),
    lambda m: setattr(m, "extra", nn.Parameter(randn(8, seed=3))),
    lambda m: setattr(m, "gain", 3.0),
    lambda m: setattr(m, "gain", randn(8, seed=4)),
    lambda m: setattr(m.w, "centred", True),
    lambda m: setattr(m, "act", nn.Tanh()),
    lambda m: m.act.register_forward_hook(lambda _, inputs, y: y + 1),
    lambda m: m.train(not m.training),
    lambda m: setattr(type(m), "class_gain", 0.5),
    lambda m: setattr(type(m), "helper", tripled),
    lambda m: m.w.requires_grad_().data.mul_(2),
]


@pytest.mark.parametrize("seed", range(8))
def test_generated_classes_that_change_between_calls_match_their_twins(cpu, seed):
    pick, names = random.Random(seed).choice, {"rms": rms, "centred": centred, "F": F, "SETTINGS": SETTINGS}
    exec(generated(pick), names)
    first = module_of(names["forward"], act=nn.ReLU())
    type(first).class_gain, type(first).helper = 1.0, lambda self, x: rms(x)
    plain = nn.Sequential(first, copy.deepcopy(first))
    fused = converted(plain)
    for step in range(5):
        assert "rows_backward" in assert_same(fused, plain, randn(pick([1, 3, 5]), 8, seed=step), tolerance=1e-4)
        edit, layer = pick(EDITS), pick([0, 1])
        edit(plain[layer]), edit(fused[layer])


def test_other_arguments_and_a_branch_on_the_shape(cpu):
    plain = module_of(moody, dims=[-1], act=nn.Identity(), class_gain=1.0)
    fused = converted(plain)
    for rows in 5, 3, 6, 2:
        assert assert_same(fused, plain, randn(rows, 8))
        assert assert_same(fused, plain, randn(rows, 8), randn(rows, 8, seed=1))
        assert assert_same(fused, plain, randn(rows, 8), twice=True)
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(randn(3, 7))


def test_one_graph_serves_every_length_and_every_layer(cpu, monkeypatch):
    graphs, fuse = [], front_end.fuse
    monkeypatch.setattr(front_end, "fuse", lambda *args, **options: graphs.append(1) or fuse(*args, **options))
    first = module_of(lambda s, x: rms(x, s.eps) * s.w, layer_index=0)
    model = fusednorm.convert(nn.Sequential(first, copy.deepcopy(first)))
    model[1].layer_index = 1
    for length in range(2, 9):
        with on_kernels(), torch.no_grad():
            model(randn(2, length, 8))
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", [None, "fusednorm", "aot_eager"])
def test_a_subclass_of_torchs_norm_that_calls_super(cpu, backend):
    class ChannelNorm(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    plain, x = ChannelNorm(8), randn(2, 8, 8)
    fused = converted(plain)
    with on_kernels("rows_forward"):
        y = (torch.compile(lambda x: fused(x), backend=backend, fullgraph=True) if backend else fused)(x)
    assert_near(y, plain(x), 1e-5)

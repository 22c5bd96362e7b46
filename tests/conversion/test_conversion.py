import contextlib
import copy
import functools
import inspect
import io
import pickle
import pkgutil
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import fusednorm
import helpers
from fusednorm import functional as fn
from helpers import BF16, CustomOpCalls, assert_near, channels_last, on_kernels, primitive_calls, randn


def small_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.RMSNorm(5)]
    return nn.Sequential(*layers).to(helpers.DEVICE)


class OnePlusWeight(nn.LayerNorm):
    def forward(self, hidden):
        return nn.functional.layer_norm(hidden, self.normalized_shape, self.weight + 1, self.bias, self.eps)


def test_convert_changes_classes_and_nothing_else(backend):
    model, x = small_model(), randn(2, 3, 4, 5)
    model.append(model[4])
    model[1].eval().weight.requires_grad_(False)
    hooked = []
    model[4].register_forward_hook(lambda *_: hooked.append(True))
    twin, members, state = copy.deepcopy(model), list(model), model.state_dict(keep_vars=True)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    assert fusednorm.convert(model) is model and list(model) == members
    assert [type(m) for m in model][3:6] == [fusednorm.GroupNorm, fusednorm.LayerNorm, fusednorm.RMSNorm]
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    with on_kernels("rows_backward", "channels_backward"):
        (model(x) * x[:, :1]).sum().backward()
    assert len(hooked) == 2 and not model[1].training and model[1].weight.grad is None
    assert_near(model(x), twin(x), 1e-4)
    optimizer.step()
    assert not torch.equal(model[4].weight, twin[4].weight)
    assert [type(m) for m in fusednorm.revert(model)] == [type(m) for m in twin]


def test_a_bare_norm_and_a_meta_model():
    assert type(fusednorm.convert(nn.BatchNorm3d(2))) is fusednorm.BatchNorm3d
    assert type(fusednorm.convert(nn.SyncBatchNorm(2))) is fusednorm.SyncBatchNorm
    model = fusednorm.convert(small_model().to("meta", BF16))
    y = model(torch.empty(2, 3, 4, 5, device="meta", dtype=BF16))
    assert (y.shape, y.dtype, y.is_meta) == ((2, 4, 4, 5), BF16, True)


def test_on_cuda_a_view_may_follow_a_converted_group_norm():
    pytest.importorskip("triton")
    with torch._subclasses.FakeTensorMode(), CustomOpCalls() as recorder:
        x = torch.empty(2, 8, 4, 4, device="cuda", memory_format=torch.channels_last)
        norm = fusednorm.convert(nn.GroupNorm(2, 8, device="cuda"))
        for module in norm, fusednorm.NormActivation(norm, "silu"):
            assert module(x).view(2, -1).shape == (2, 128)
        assert fusednorm.GroupNorm(2, 8, device="cuda")(x).stride() == x.stride()
    assert len(recorder.calls) == 3
    assert vars(fusednorm.revert(norm)).keys() == vars(nn.GroupNorm(2, 8)).keys()
    on_cpu = channels_last(torch.randn(2, 8, 4, 4))
    assert fusednorm.convert(nn.GroupNorm(2, 8))(on_cpu).stride() == nn.GroupNorm(2, 8)(on_cpu).stride()


def rows(model):
    return [" ".join(line.split()) for line in fusednorm.explain(model).splitlines()]


def test_explain_groups_by_class_with_formulas_and_reasons():
    patched, parametrised = nn.LayerNorm(2), nn.LayerNorm(2)
    patched.forward = lambda x: x
    nn.utils.parametrize.register_parametrization(parametrised, "weight", nn.Softplus())
    model = nn.Sequential(nn.LocalResponseNorm(2), patched, nn.LazyBatchNorm1d(), parametrised, nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="converted nothing.*skipped"):
        fusednorm.convert(model)
    model.extend(
        [nn.LayerNorm(2), OnePlusWeight(2), nn.LayerNorm(3), nn.TransformerEncoderLayer(4, 1, batch_first=True)]
    )
    assert "5 LayerNorm×2 would be converted: layer_norm(x)" in rows(model)
    assert rows(model)[-1] == "convert would fuse 5 of 9"
    assert rows(fusednorm.convert(model)) == [
        "module class status",
        "0 LocalResponseNorm skipped: computes a formula that fusednorm has no kernel for",
        "1 LayerNorm skipped: forward was replaced on this instance",
        "2 LazyBatchNorm1d skipped: lazy; run one batch, then convert",
        "3 ParametrizedLayerNorm skipped: parametrised or sharded; convert before that",
        "5 LayerNorm×2 fused: layer_norm(x)",
        "6 OnePlusWeight fused: layer_norm(x) * (1 + weight) + bias",
        "8.norm1 LayerNorm×2 fused: layer_norm(x); "
        "but in eval under no_grad, torch's fast path for the layer does not call it",
        "5 of 9 fused",
    ]
    assert (
        "(5): FusedLayerNorm((2,)" in repr(model)
        and "(6): FusedOnePlusWeight" in repr(model)
        and "(1): LayerNorm" in repr(model)
    )


@pytest.mark.parametrize(
    ("exclude", "fused"),
    [("0", "ab"), ("1", "0"), (["1.a", "0"], "b"), ("*.a", "0b"), (nn.LayerNorm, "b"), ("RMSNorm", "0a"), ((), "0ab")],
)
def test_exclude(exclude, fused):
    model = nn.Sequential(nn.LayerNorm(2), nn.ModuleDict({"a": OnePlusWeight(2), "b": nn.RMSNorm(2)}))
    fusednorm.convert(model, exclude=exclude)
    assert "".join(name[-1] for name, module in model.named_modules() if repr(module).startswith("Fused")) == fused


@pytest.mark.parametrize(("exclude", "error"), [("nrom", ValueError), ([3], TypeError), (nn.LayerNorm(2), ValueError)])
def test_a_wrong_exclusion_changes_nothing(exclude, error):
    model = nn.Sequential(nn.LayerNorm(2))
    with pytest.raises(error, match="exclude"):
        fusednorm.convert(model, exclude=exclude)
    assert type(model[0]) is nn.LayerNorm


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.BatchNorm1d, OnePlusWeight])
@pytest.mark.parametrize("patch_first", [True, False])
def test_a_forward_put_on_the_class_keeps_running(cpu, monkeypatch, kind, patch_first):
    norm, x, stock = kind(4), randn(3, 4), kind.forward
    want = norm(x).clamp(-0.5, 0.5)
    model = fusednorm.NormActivation(norm, None)
    if not patch_first:
        fusednorm.convert(model)(x)
    monkeypatch.setattr(kind, "forward", lambda self, x: stock(self, x).clamp(-0.5, 0.5))
    assert_near((fusednorm.convert(model) if patch_first else model)(x), want)


def test_a_forward_put_on_torchs_class_cannot_drop_a_weight_offset(cpu, monkeypatch):
    norm, x, stock = fusednorm.RMSNorm(4, weight_offset=1), randn(3, 4), nn.RMSNorm.forward
    want = norm(x)
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: stock(self, x))
    assert torch.equal(norm(x), want)


@pytest.mark.parametrize("kind", [nn.LayerNorm, OnePlusWeight])
@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerates_hooks_come_and_go(cpu, kind, hook_first):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    norm, x = kind(4), randn(3, 4)
    want, steps = 2 * norm(x), [lambda: hooks.add_hook_to_module(norm, Doubling()), lambda: fusednorm.convert(norm)]
    for step in steps if hook_first else steps[::-1]:
        step()
    with on_kernels():
        assert_near(norm(x), want)
    assert torch.equal(fusednorm.revert(norm)(x), want) and type(norm) is kind


def test_a_converted_sync_batch_norm_is_still_one():
    assert isinstance(fusednorm.convert(nn.SyncBatchNorm(2)), nn.SyncBatchNorm)


def test_torchs_names_may_have_been_replaced_before_the_import():
    script = """
import torch
stock, torch.nn.LayerNorm = torch.nn.LayerNorm, type("Foreign", (torch.nn.Module,), {})
import fusednorm
print(fusednorm.LayerNorm.__bases__[-1] is stock, type(fusednorm.convert(stock(2))) is fusednorm.LayerNorm)
"""
    assert helpers.run_python("-c", script).stdout == "True True\n"


def test_a_converted_class_keeps_its_name_and_loads_with_weights_only(cpu):
    model, x, file = fusednorm.convert(nn.Sequential(OnePlusWeight(4))), randn(2, 4), io.BytesIO()
    assert type(model[0]).__name__ == "OnePlusWeight" and list(inspect.signature(model[0].forward).parameters) == [
        "hidden"
    ]
    torch.save(model, file)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]), on_kernels():
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)(x), model(x))


def test_revert_keeps_a_norm_that_something_else_now_depends_on(cpu):
    model = fusednorm.convert(nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2)))
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    model[1].forward = lambda x, fused=model[1].forward: 2 * fused(x)
    want = model(randn(3, 2))
    with pytest.warns(UserWarning, match="kept") as caught:
        assert torch.equal(fusednorm.revert(model)(randn(3, 2)), want)
    assert len(caught) == 2


def test_revert_keeps_what_torch_cannot_express():
    with pytest.warns(UserWarning, match="weight_offset"):
        assert isinstance(fusednorm.revert(fusednorm.RMSNorm(2, weight_offset=1)), fusednorm.RMSNorm)


def one_plus_weight(module, hidden):
    return fn.layer_norm(hidden, module.normalized_shape, module.weight + 1, module.bias, module.eps)


def test_a_users_adapter(backend, monkeypatch):
    monkeypatch.setattr(fusednorm.adapters, "_registered", {})
    fusednorm.register_adapter(OnePlusWeight, one_plus_weight)
    x = randn(3, 5)
    norm = OnePlusWeight(5, device=x.device)
    want = norm(x)
    stored = pickle.dumps(fusednorm.convert(norm))
    for module in norm, pickle.loads(stored), copy.deepcopy(norm):
        with on_kernels():
            assert_near(module(hidden=x), want)
    assert_near(torch.jit.script(norm)(x), want)
    assert_near(torch.fx.symbolic_trace(nn.Sequential(norm))(x), want)
    assert isinstance(norm, OnePlusWeight) and type(fusednorm.revert(norm)) is OnePlusWeight
    fusednorm.adapters._registered.clear()
    assert type(pickle.loads(stored)) is OnePlusWeight


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        (one_plus_weight, None),
        (lambda module, x: fn.rms_norm(x, (5,), module.weight + 1, module.eps), "off by"),
        (lambda module, x: one_plus_weight(module, x).double(), "returns torch.float64"),
    ],
)
def test_an_adapter_is_checked_against_the_original_once(cpu, monkeypatch, recwarn, adapter, words):
    monkeypatch.setattr(fusednorm.adapters, "_registered", {})
    fusednorm.register_adapter(OnePlusWeight, lambda module, x: adapter(module, x))
    norm = fusednorm.convert(OnePlusWeight(5))
    for _ in range(2):
        norm(randn(3, 5))
    assert [words in str(warning.message) for warning in recwarn] == [True] * (words is not None)


def adapted(monkeypatch, kind, adapter, *arguments):
    torch.compiler.reset()
    monkeypatch.setattr(fusednorm.adapters, "_registered", {})
    fusednorm.register_adapter(kind, lambda *args, **kwargs: adapter(*args, **kwargs))
    return fusednorm.convert(nn.Sequential(kind(*arguments)))


def under_a_dispatch_mode(model, x):
    with CustomOpCalls():
        return model(x)


WAYS_TO_RUN = {
    "eager": lambda model: model,
    "fusing compiler": lambda model: torch.compile(model, backend="fusednorm", fullgraph=True),
    "another compiler": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
    "dispatch mode": lambda model: functools.partial(under_a_dispatch_mode, model),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_a_wrong_adapter_never_serves_and_has_no_effect(cpu, monkeypatch, way):
    def wrong(module, x):
        module.running_mean.add_(1)
        return fn.layer_norm(x, (5,))

    class Shifted(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + 1

    plain, model, x = Shifted(5), adapted(monkeypatch, Shifted, wrong, 5), randn(3, 5)
    run = WAYS_TO_RUN[way](model)
    with pytest.warns(UserWarning, match="differs from its forward"):
        torch.testing.assert_close([run(x), run(x), *model.buffers()], [plain(x), plain(x), *plain.buffers()])
    assert "skipped: runs as it was written, since its adapter differs" in fusednorm.explain(model)


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_a_right_adapter_serves_where_its_original_cannot_be_traced(cpu, monkeypatch, way):
    class Branching(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) if x.isfinite().all() else x

    model = adapted(monkeypatch, Branching, lambda m, x: fn.layer_norm(x, (5,), m.weight, m.bias), 5)
    run, x = WAYS_TO_RUN[way](model), randn(3, 5)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(x)
    with on_kernels("rows_forward"):
        assert_near(run(x), helpers.exact_row_norm(x.double()))


def test_an_adapter_is_checked_for_each_module_and_after_a_bad_input(cpu, monkeypatch):
    model, x = adapted(monkeypatch, OnePlusWeight, lambda m, x: fn.layer_norm(x, (5,), m.weight + 1), 5), randn(3, 5)
    model.append(OnePlusWeight(5, eps=0.5))
    want = model[1](x)
    fusednorm.convert(model)[0](x)
    with pytest.warns(UserWarning, match="unchecked"), pytest.raises(RuntimeError):
        model[1](randn(3, 4))
    with pytest.warns(UserWarning, match="differs from its forward"):
        assert torch.equal(model[1](x), want)


def test_an_adapter_that_was_never_checked_does_not_serve_where_it_cannot_be(cpu, monkeypatch):
    model, x = adapted(monkeypatch, OnePlusWeight, lambda _, x: 0 * x, 5), randn(3, 5)
    for got in torch.vmap(model)(x), torch.export.export(model, (x,)).module()(x):
        assert_near(got, OnePlusWeight(5)(x))


def test_checking_an_adapter_leaves_no_trace(cpu, monkeypatch, recwarn):
    class Noisy(nn.BatchNorm1d):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x))

    monkeypatch.setattr(fusednorm.adapters, "_registered", {})
    fusednorm.register_adapter(
        Noisy, lambda module, x: nn.functional.dropout(fusednorm.modules.run_batch_norm(module, x))
    )
    results = []
    for norm in Noisy(5), fusednorm.convert(Noisy(5)):
        torch.manual_seed(0)
        results.append([norm(randn(3, 5)), *norm.buffers(), torch.rand(1)])
    torch.testing.assert_close(*results)
    assert not recwarn


def test_stored_models(cpu):
    plain, fused, x = small_model(), fusednorm.convert(small_model()), randn(2, 3, 4, 5)
    fused(x)
    plain.load_state_dict(fused.state_dict())
    fused.load_state_dict({key: value for key, value in plain.state_dict().items() if "num_batches" not in key})
    torch.save(fused.eval(), file := io.BytesIO())
    for restored in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(fused):
        with on_kernels():
            assert_near(restored(x), plain.eval()(x), 1e-4)


@pytest.mark.parametrize(("file", "norms"), [("model_0_1.pt", 6), ("model_with_foreign_norms.pt", 8)])
def test_a_model_pickled_by_an_earlier_release_still_runs(cpu, file, norms):
    pytest.importorskip("timm"), pytest.importorskip("transformers")
    model, x, want = torch.load(Path(__file__).parents[1] / "stored" / file, weights_only=False)
    with on_kernels():
        assert_near(model(x), want)
    assert fusednorm.explain(model).endswith(f"{norms} of {norms} fused")


def test_a_recomputing_model_pickled_by_release_0_2_still_recomputes(cpu):
    model, x, want = torch.load(Path(__file__).parents[1] / "stored" / "model_0_2_recomputing.pt", weights_only=False)
    loss = model(x).square().sum()
    with primitive_calls() as calls:
        assert_near(torch.autograd.grad(loss, model[3].weight)[0], want, 1e-5)
    assert [name for name in calls if not name.endswith("backward")]
    assert b"fusednorm" not in pickle.dumps(fusednorm.revert(model))


def test_so_does_one_of_release_0_3(cpu):
    model, x, want = torch.load(Path(__file__).parents[1] / "stored" / "model_0_3_recomputing.pt", weights_only=False)
    with on_kernels("channels_rebuild"):
        assert_near(torch.autograd.grad(model(x).sin().sum(), model[3].weight)[0], want, 1e-4)


def test_swa_update_bn(cpu):
    plain, fused = small_model(), fusednorm.convert(small_model())
    for model in plain, fused:
        torch.optim.swa_utils.update_bn([randn(2, 3, 4, 5, seed=seed) for seed in range(3)], model)
    assert_near(fused[1].running_var, plain[1].running_var)


def test_eager_quantisation_fuses_after_revert():
    model = fusednorm.revert(fusednorm.convert(small_model())).eval()
    assert type(torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])[0]).__name__ == "ConvReLU2d"


@pytest.mark.pairwise
@pytest.mark.parametrize("activation", helpers.ACTIVATE)
@pytest.mark.parametrize(
    "make", [lambda s: s.BatchNorm2d(4), lambda s: s.SyncBatchNorm(4), lambda s: s.GroupNorm(2, 4)]
)
def test_norm_activation_is_the_same_fused_or_not(backend, make, activation):
    x, residual = randn(2, 4, 3, 5), randn(2, 4, 3, 5, seed=1)
    fused, plain = (fusednorm.NormActivation(make(space), activation).to(x.device) for space in (fusednorm, nn))
    with on_kernels(), torch.profiler.profile() as profile:
        y = fused(x)
    assert f"aten::{activation}" not in {event.name for event in profile.events()}
    assert_near(y, plain(x))
    assert_near(fused(x, residual), helpers.ACTIVATE[activation](plain.norm(x) + residual))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_add_norm_is_the_same_fused_or_not(backend, name):
    x, residual = randn(2, 4).requires_grad_(), randn(2, 4, seed=1)
    fused, plain = (fusednorm.AddNorm(getattr(space, name)(4, device=x.device)) for space in (fusednorm, nn))
    with on_kernels():
        y, total = fused(x, residual)
    assert y.grad_fn is total.grad_fn
    torch.testing.assert_close((y, total), plain(x, residual))
    torch.testing.assert_close(fused(x), plain(x))


@pytest.mark.parametrize(
    "make_residual",
    [
        lambda: randn(4, 4),
        lambda: randn(3, 2, 4, 4),
        lambda: randn(2, 4, 4).long(),
        lambda: randn(dtype=torch.float64),
        lambda: 2.0,
    ],
    ids=["broadcast", "larger", "integer", "0-d float64", "number"],
)
def test_containers_add_whatever_torch_can(cpu, make_residual):
    x, residual = randn(2, 4, 4, seed=1), make_residual()
    for block in fusednorm.AddNorm(nn.LayerNorm(4)), fusednorm.NormActivation(nn.BatchNorm1d(4)):
        want = block(x, residual)
        with on_kernels():
            torch.testing.assert_close(fusednorm.convert(block)(x, residual), want)


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, CustomOpCalls], ids=["eager", "custom op"])
def test_a_sum_of_constants_needs_no_gradient(backend, watcher):
    x, residual = randn(2, 4), randn(2, 4, seed=1)
    block = fusednorm.AddNorm(fusednorm.LayerNorm(4, device=x.device))
    with on_kernels("rows_backward"), watcher():
        y, total = block(x, residual)
        y.backward(x)
    assert not total.requires_grad and block(x, residual.clone().requires_grad_())[1].requires_grad
    assert_near(block.norm.weight.grad, (helpers.exact_row_norm((x + residual).double()) * x).sum(0))


def test_a_hook_on_a_contained_norm_sees_the_norms_own_output(cpu):
    module, seen = fusednorm.NormActivation(fusednorm.BatchNorm1d(3)), []
    module.norm.register_forward_hook(lambda _, inputs, output: seen.append(output))
    y = module(randn(5, 3))
    assert (seen[0] < 0).any() and torch.equal(y, seen[0].relu())


@pytest.mark.parametrize("tool", ["torch's sync", "our sync", "fold into conv", "timm's freeze"])
def test_the_activation_survives_tools_that_replace_batch_norm(cpu, tool):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), fusednorm.NormActivation(fusednorm.BatchNorm2d(4))), randn(2, 3, 4, 5)
    model(x)
    want = model.eval()(x)
    if tool == "fold into conv":
        model[0], model[1].norm = fuse_conv_bn_eval(model[0], model[1].norm), nn.Identity()
    elif tool == "timm's freeze":
        pytest.importorskip("timm").utils.freeze(model)
    else:
        (fusednorm if tool == "our sync" else nn).SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[1].norm) is not fusednorm.BatchNorm2d
    assert_near(model(x), want)


def test_convert_sync_batchnorm_keeps_sharing_and_refuses_custom_forwards():
    class Doubling(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.BatchNorm1d(2, momentum=None).eval()
    with pytest.raises(ValueError, match="Doubling"):
        fusednorm.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(shared, Doubling(2), shared))
    model = fusednorm.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(shared, nn.ReLU(), shared))
    assert [type(m) for m in model] == [fusednorm.SyncBatchNorm, nn.ReLU, fusednorm.SyncBatchNorm]
    assert model[0] is model[2] and model[0].weight is shared.weight and not model[0].training


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_encoders_fast_path_and_nested_tensors(cpu):
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    fused, x = fusednorm.convert(copy.deepcopy(plain)), randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    nested = []
    fused.layers[0].norm1.register_forward_hook(lambda _, inputs, output: nested.append(inputs[0].is_nested))
    with torch.no_grad(), primitive_calls() as calls:
        assert_near(fused(x, src_key_padding_mask=padding), plain(x, src_key_padding_mask=padding), 1e-5)
    assert nested == [True] and not calls

"""compile, export, tracing, torch.func and the rest of a training stack."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusednorm
import helpers
from cases import CASES
from everything import Everything, assert_same_step, image
from fusednorm import functional as fn
from fusednorm.kernels.contracts import ChannelNorm
from fusednorm.ops import channels, rank_passes
from fusednorm.ops.plans import forget_plans
from helpers import (
    BF16,
    F64,
    CustomOpCalls,
    as_tuple,
    assert_near,
    channels_last,
    on_kernels,
    primitive_calls,
    randn,
    run_python,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(("dynamic", "momentum"), [(False, 0.1), (True, None)])
def test_inductor_runs_the_kernels_in_one_graph(backend, dynamic, momentum):
    model = Everything(momentum)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=dynamic)
    for seed, batch in enumerate((3, 6, 7) if dynamic else (3, 3)):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_same_step(model, twin, compiled, channels_last(image(batch, seed)))
    assert model.batch.norm.num_batches_tracked == seed + 1


def test_inductor_puts_no_transpose_around_a_batch_norm(cpu):
    """It runs convolutions channels_last, whatever the layout of the model's input."""
    torch.manual_seed(0)
    batch_norm = fusednorm.NormActivation(nn.BatchNorm2d(16), "silu")
    layers = [nn.Conv2d(4, 16, 3), batch_norm, nn.Conv2d(16, 16, 3), nn.GroupNorm(2, 16), nn.Conv2d(16, 4, 3)]
    twin, x = nn.Sequential(*layers), randn(2, 4, 9, 9)
    model, layouts, bind = fusednorm.convert(copy.deepcopy(twin)), [], channels.norm_view
    with (
        torch._inductor.config.patch(force_layout_optimization=True),
        mock.patch.object(channels, "norm_view", lambda *view: layouts.append(view[1]) or bind(*view)),
    ):
        forget_plans()
        for module in torch.compile(model, fullgraph=True), twin:
            module(x).sin().sum().backward()
    assert [strides[1] for strides in layouts] == [1] * 4, "each pass should get the convolution's channels_last"
    assert_near(model[0].weight.grad, twin[0].weight.grad, 1e-4)
    assert_near(model[1].norm.running_var, twin[1].norm.running_var, 1e-5)


def test_a_compiled_function_follows_a_change_of_back_end(cpu):
    compiled = torch.compile(lambda x: fn.layer_norm(x, (5,)), fullgraph=True, backend="aot_eager")
    with on_kernels():
        want = compiled(image())
    with fusednorm.use_backend("reference"), primitive_calls() as calls:
        assert_near(compiled(image()), want)
    assert not calls


@pytest.mark.parametrize("arrange", [channels_last, lambda x: x.repeat(1, 1, 1, 2)[..., ::2]], ids=["nhwc", "sliced"])
def test_opcheck_on_every_op_as_it_is_really_called(backend, lone_rank, arrange):
    with CustomOpCalls() as recorder:
        for model in Everything(), fusednorm.SyncBatchNorm(4, device=helpers.DEVICE):
            model(arrange(image()).requires_grad_()).sum().backward()
        mean, var, count = fusednorm.BatchNorm1d(4, device=helpers.DEVICE).buffers()
        norm = ChannelNorm("batch_norm", 1e-5, momentum=0.1, backend=backend, counts=True)
        rank_passes.UPDATE.op(torch.ones(5, 4, device=helpers.DEVICE) * 2, mean, var, count, *norm)
    first_calls = dict(recorder.calls[::-1])
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusednorm::")}
    assert {op.name() for op in first_calls} == registered
    for op, args in first_calls.items():
        differentiable = not op.name().endswith(("backward", "rank_state"))
        leaves = [
            a.detach().requires_grad_(a.requires_grad and differentiable) if torch.is_tensor(a) else a for a in args
        ]
        torch.library.opcheck(op, leaves)


LOAD_ARTEFACTS = """
import sys
sys.modules["fusednorm"] = None
import onnxruntime, torch
x, want = torch.load("example.pt")
for got in (
    torch.export.load("exported.pt2").module()(x),
    torch.export.load("strict.pt2").module()(x),
    torch.jit.load("traced.pt")(x),
    torch.jit.load("scripted.pt")(x),
    torch.from_numpy(onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})[0]),
):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
print("loaded")
"""


def test_artefacts_load_without_fusednorm(tmp_path):
    pytest.importorskip("onnxruntime")
    model, x = Everything(), image()
    model(x)
    torch.save((image(6), model.eval()(image(6)).detach()), tmp_path / "example.pt")
    any_batch = [{0: torch.export.Dim.DYNAMIC}]
    for name, strict in ("exported", False), ("strict", True):
        program = torch.export.export(model, (x,), dynamic_shapes=any_batch, strict=strict)
        assert all(f"aten.{op}" in str(program.graph) for op in ("layer_norm", "batch_norm", "group_norm", "rms_norm"))
        torch.export.save(program, tmp_path / f"{name}.pt2")
    torch.jit.trace(model, x).save(tmp_path / "traced.pt")
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamic_shapes=any_batch, verbose=False)
    assert run_python("-c", LOAD_ARTEFACTS, cwd=tmp_path).stdout == "loaded\n"


def test_scripted_modules_train_and_keep_their_options():
    model, twin = torch.jit.script(Everything()), Everything()
    assert_near(model(image()), twin(image()), 1e-5)
    assert_near(model.batch.norm.running_var, twin.batch.norm.running_var)
    assert torch.jit.script(fusednorm.LayerNorm(5, out_dtype=BF16))(image()).dtype == BF16
    for plain in nn.LayerNorm(5, elementwise_affine=False), nn.RMSNorm(5), nn.BatchNorm2d(4, track_running_stats=False):
        want = plain(image())
        assert_near(torch.jit.script(fusednorm.convert(plain))(image()), want)


def test_a_scripted_sync_batch_norm_never_trains_alone():
    model = nn.Sequential(fusednorm.NormActivation(fusednorm.SyncBatchNorm(4)))
    with pytest.raises(RuntimeError, match="call eval"):
        torch.jit.script(model)
    scripted = torch.jit.script(model.eval())
    assert_near(scripted(image()), model(image()))
    with pytest.raises(torch.jit.Error, match="cannot synchronise"):
        scripted.train()(image())


def test_a_scripted_function_calls_torch():
    def normalise(x: torch.Tensor):
        return fn.layer_norm(x, [5])

    assert_near(torch.jit.script(normalise)(image()), normalise(image()))


def test_fx_keeps_modules_whole_so_that_eval_still_switches(cpu):
    model = Everything()
    traced, twin = torch.fx.symbolic_trace(model), copy.deepcopy(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == list(model._modules)
    assert_same_step(model, twin, traced, image())
    assert torch.equal(traced.eval()(image(seed=1)), twin.eval()(image(seed=1)))


def test_torchvision_feature_extractor(cpu):
    create = pytest.importorskip("torchvision.models.feature_extraction").create_feature_extractor
    model = fusednorm.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    with on_kernels():
        assert torch.equal(create(model, ["0"]).eval()(image())["0"], model[0].eval()(image()))


def test_make_fx_and_fake_tensors(cpu):
    def gradient(x):
        return torch.autograd.grad(fn.layer_norm(x, (5,)).sin().sum(), x)[0]

    graph, other = make_fx(gradient)(image().requires_grad_()), image(seed=1).requires_grad_()
    assert "fusednorm.row_norm_backward" in graph.code and torch.equal(graph(other), gradient(other))
    with FakeTensorMode(), primitive_calls() as calls:
        x = torch.empty(3, 4, 2, 5, requires_grad=True)
        fusednorm.var(fusednorm.LayerNorm(5)(fusednorm.BatchNorm2d(4)(x))).backward()
    assert x.grad.shape == x.shape and not calls


@pytest.mark.parametrize("name", CASES)
def test_torch_func_is_exact(name):
    x, *rest = CASES[name].inputs((3, 4, 2), F64)

    def derivatives(function):
        def loss(x, *rest):
            return sum(y.sin().sum() for y in as_tuple(function(x, *rest)))

        everything = tuple(range(1 + len(rest)))
        return [
            *torch.func.vmap(torch.func.grad(loss, everything), (0, *[None] * len(rest)))(
                torch.stack([x, x * x]), *rest
            ),
            torch.func.jvp(loss, (x, *rest), (x.cos(), *rest))[1],
            torch.func.hessian(loss)(x, *rest),
            torch.func.jacfwd(torch.func.jacfwd(loss))(x, *rest),
        ]

    for pair in zip(derivatives(CASES[name].fused), derivatives(CASES[name].exact), strict=True):
        assert_near(*pair, 1e-9)


def test_running_statistics_update_under_torch_func_as_in_torch():
    buffers = {space: (torch.zeros(4), torch.ones(4)) for space in (fn, nn.functional)}
    for space, running in buffers.items():
        torch.func.grad(lambda x, s=space, r=running: s.batch_norm(x, *r, training=True).sum())(image())
    torch.testing.assert_close(*buffers.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_statistics_twice_as_in_torch(backend, reentrant):
    results = []
    for space in fusednorm, nn:
        model = nn.Sequential(space.BatchNorm2d(4), space.LayerNorm(5), nn.Tanh()).to(helpers.DEVICE)
        x = image().requires_grad_()
        with primitive_calls() as calls:
            (checkpoint(model, x, use_reentrant=reentrant) * image(seed=1)).sum().backward()
        assert calls.count("channels_forward") == 2 * (space is fusednorm)
        results.append([x.grad, *model.buffers()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert results[0][-1] == 2


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm1d"])
def test_grad_scaler_sees_an_overflow(backend, name):
    norm = getattr(fusednorm, name)(4, device=helpers.DEVICE)
    optimizer, scaler = torch.optim.SGD(norm.parameters(), 1.0), torch.amp.GradScaler(helpers.DEVICE, 2.0**17)
    for skipped in True, True, False:
        optimizer.zero_grad()
        with on_kernels():
            scaler.scale(norm(randn(3, 4, dtype=torch.float16)).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert norm.bias.tolist() == [0 if skipped else -3] * 4

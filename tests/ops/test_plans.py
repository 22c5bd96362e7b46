"""A plan is made once, and serves only calls that it suits."""

import ast
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fusednorm
import helpers
from cases import CASES
from fusednorm import functional as fn
from fusednorm.ops import dispatch, plans, replay
from helpers import BF16, as_tuple, assert_near, assert_parity, channels_last, exact_row_norm, randn


@pytest.fixture
def routed(fresh_plans, monkeypatch):
    """The name of each plan that is made."""
    ops, logged = [], dispatch._logged
    monkeypatch.setattr(dispatch, "_logged", lambda op, *rest: ops.append(op) or logged(op, *rest))
    return ops


def step(name, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = as_tuple(CASES[name].fused(*leaves))[0]
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach() + 1)


@pytest.mark.parametrize("name", CASES)
def test_later_calls_reuse_the_plans_which_keep_no_tensor(backend, routed, name):
    inputs = CASES[name].inputs()
    storages = [weakref.ref(t.untyped_storage()) for t in (*inputs, *step(name, inputs))]
    del inputs
    gc.collect(1)
    torch.ones(1, device=helpers.DEVICE, requires_grad=True).sum().backward()  # the device's thread then lets go
    assert not any(storage() is not None for storage in storages)
    step(name, CASES[name].inputs(offset=1))
    assert len(routed) == 2


def test_each_kind_of_call_on_one_shape_gets_its_own_plan(cpu):
    x, weight = randn(3, 4, 2, 5), randn(5, seed=1)
    for _ in range(2):
        for data in x, channels_last(x), x.to(BF16), x.double():
            for w, b in (weight, None), (None, weight), (weight, weight):
                for eps in 1e-5, 0.5:
                    y = fn.layer_norm(data, (5,), w, b, eps)
                    assert_near(y, exact_row_norm(data.double(), w, b, eps=eps))
    assert fn.layer_norm(x, (5,), weight.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not fn.layer_norm(x, (5,), weight).requires_grad
    with torch.autograd.forward_ad.dual_level():
        y = fn.layer_norm(torch.autograd.forward_ad.make_dual(x, x), (5,), weight)
        assert torch.autograd.forward_ad.unpack_dual(y).tangent is not None


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["add_layer_norm", "gated_rms_norm", "batch_norm_add_relu", "group_norm_silu"])
def test_a_new_size_needs_no_new_plan(backend, routed, name, arrange):
    for batch, length in (3, 9), (5, 9), (1, 11), (4, 13):
        inputs = [
            arrange(t) if t.dim() > 1 and "_norm_" in name else t for t in CASES[name].inputs((batch, 4, length, 8))
        ]
        assert_parity(CASES[name].fused, CASES[name].exact, *inputs, tolerance=1e-5)
        if batch == 3:
            routed.clear()
    assert not routed


def test_a_new_size_is_checked_like_the_first(cpu):
    norm = fusednorm.BatchNorm1d(4)
    norm(randn(3, 4)), fn.layer_norm(randn(3, 4), (4,)), fn.add_layer_norm(randn(3, 4), randn(3, 4), (4,))
    for call, words in [
        (lambda: norm(randn(1, 4)), "more than 1 value"),
        (lambda: norm(randn(5, 3)), "must have shape"),
        (lambda: fn.layer_norm(randn(2, 6), (4,)), "must end in"),
        (lambda: fn.add_layer_norm(randn(5, 4), randn(3, 4), (4,)), "residual must have shape"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=words):
            call()
    assert norm.num_batches_tracked == 1 and norm(randn(0, 4)).shape == (0, 4)


def test_options_that_can_change_or_only_look_valid_are_not_remembered(cpu):
    x, eps = randn(3, 4), torch.tensor(1e-5)
    fn.layer_norm(x, (4,), eps=eps), fn.group_norm(x, 2), fusednorm.var(x, 1)
    assert_near(fn.layer_norm(x, (4,), eps=eps.fill_(2.0)), exact_row_norm(x.double(), eps=2.0))
    for call in lambda: fn.group_norm(x, 2.0), lambda: fusednorm.var(x, 1.0):
        with pytest.raises(TypeError):
            call()


def test_one_tensor_in_two_roles(backend):
    for _ in range(2):
        assert_parity(
            lambda x, w: fn.add_layer_norm(x, x, (5,), w, w),
            lambda x, w: (exact_row_norm(2 * x, w, w), 2 * x),
            randn(3, 5),
            randn(5, seed=1),
        )


def test_threads_that_evict_each_others_plans(cpu):
    x = randn(plans.KEYS_KEPT + 50, 6)
    want = fn.layer_norm(x, (6,))

    def sweep(seed):
        sizes = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)).add(1).tolist()
        return all(torch.equal(fn.layer_norm(x[:size], (6,)), want[:size]) for size in sizes)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(sweep, range(4)))


@pytest.mark.parametrize("name", ["std_mean", "rms_norm", "add_layer_norm", "batch_norm", "group_norm"])
def test_each_call_has_its_name_in_the_profiler(backend, name):
    inputs = CASES[name].inputs()
    step(name, inputs)
    with torch.profiler.profile() as profile:
        step(name, inputs)
        with torch.no_grad():
            CASES[name].fused(*inputs)
    names = [event.name.removeprefix("fusednorm::") for event in profile.events() if "fusednorm::" in event.name]
    assert sorted(names) == [name, name, f"{name}_backward"]


def test_a_warning_points_at_the_callers_line(cpu):
    with pytest.warns(UserWarning, match="degrees of freedom") as caught:
        fusednorm.var(randn(1)), fusednorm.std_mean(randn(1))
    assert [warning.filename for warning in caught] == [__file__] * 2


LAYERS = [
    "tables",
    "compat",
    "kernels.forks",
    "kernels.pages",
    "kernels.layout",
    "kernels.slopes",
    "kernels.description",
    "kernels.contracts",
    "kernels.cpu",
    "kernels.triton",
    "kernels",
    "ops.checks",
    "ops.layouts",
    "ops.activations",
    "ops.distributed",
    "ops.reference",
    "ops.inlined",
    "ops.native",
    "ops.dispatch",
    "ops.subclasses",
    "ops.keys",
    "ops.plans",
    "ops.replay",
    "ops.passes",
    "ops.saving",
    "ops.rebuilding",
    "ops.second_order",
    "ops.rows",
    "ops.row_autograd",
    "ops.channels",
    "ops.channel_autograd",
    "ops.rank_maths",
    "ops.rank_passes",
    "ops.synchronised",
    "ops.moment_passes",
    "ops.moments",
    "ops.small_planes",
    "ops.channel_norm",
    "ops.row_norm",
    "ops.traced",
    "ops",
    "moments",
    "recompute.nodes",
    "recompute.recipes",
    "recompute.contexts",
    "recompute.verifying",
    "recompute.values",
    "recompute.notes",
    "recompute.norms",
    "recompute.lineage",
    "recompute.concatenations",
    "recompute.walk",
    "recompute.tally",
    "recompute.dropping",
    "recompute",
    "graph.bytecode",
    "graph.nodes",
    "graph.match",
    "graph.grow",
    "graph.readers",
    "graph.calls",
    "graph.effects",
    "graph.from_fx",
    "graph.privacy",
    "graph.splice",
    "graph.fusing",
    "graph.marks",
    "graph.running",
    "graph.for_compilers",
    "graph.cuda_graphs",
    "graph.backend",
    "graph.assumptions",
    "graph.forward",
    "graph",
    "norms",
    "functional",
    "sync_mode",
    "progress",
    "measuring",
    "passing",
    "modules",
    "adapter_check",
    "liger",
    "adapters",
    "fusions",
    "conversion.screening",
    "conversion.probe",
    "conversion.synchronising",
    "conversion.choosing",
    "conversion.swapping",
    "conversion.explanation",
    "conversion",
    "comparison.holders",
    "comparison.trial",
    "comparison.result",
    "comparison.errors",
    "comparison.share",
    "comparison.run",
    "comparison",
    "lightning",
    "",
    "commands",
    "train",
]


# torch makes `convert_sync_batchnorm` a method of the class to which it converts.
LATE_IMPORT = "fusednorm.modules", "fusednorm.conversion.synchronising"


def layer_of(module):
    parts = module.split(".")[1:]
    return next(LAYERS.index(name) for n in range(len(parts), -1, -1) if (name := ".".join(parts[:n])) in LAYERS)


def test_imports_run_downwards():
    root = Path(fusednorm.__file__).parent
    paths = [
        path
        for folder in ("", "ops", "compat", "graph", "recompute", "conversion", "comparison", "kernels/**")
        for path in root.glob(f"{folder}/*.py".lstrip("/"))
    ]
    modules = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path for path in paths
    }
    for module, path in modules.items():
        assert (
            module.removeprefix("fusednorm").lstrip(".") in LAYERS or module.count(".") == 3 or ".compat." in module
        ), f"{module} has no layer"
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fusednorm"):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    imported = name if name in modules else node.module
                    if (module, imported) != LATE_IMPORT:
                        assert layer_of(imported) <= layer_of(module), f"{module} imports {imported}"


@pytest.mark.parametrize("kind", ["LayerNorm", "BatchNorm1d", "InstanceNorm1d"])
def test_a_warm_call_has_no_closure_on_its_stack_and_no_planning(cpu, monkeypatch, kind):
    from fusednorm.kernels.cpu.launch import BoundJob

    norm, x, stacks = (
        getattr(fusednorm, kind)(4, affine=True) if "1d" in kind else fusednorm.LayerNorm(4),
        randn(3, 4, 4),
        [],
    )
    norm(x).sum().backward()
    run = BoundJob.__call__
    monkeypatch.setattr(BoundJob, "__call__", lambda *a: (stacks.append(inspect.stack(0)), run(*a))[1])
    norm(x).sum().backward()
    package = str(Path(fusednorm.__file__).parent)
    forward, backward = ([s.frame.f_code for s in stack if s.filename.startswith(package)] for stack in stacks)
    assert not any("<locals>" in code.co_qualname or "<lambda>" in code.co_qualname for code in forward + backward)
    assert 0 < sum("/ops/" in code.co_filename for code in forward) <= 5


def test_moments_and_short_groups_of_new_sizes_need_no_new_plan(cpu, routed):
    for batch in 3, 5, 700:
        assert_parity(CASES["var_mean"].fused, CASES["var_mean"].exact, randn(batch, 4, 50))
        assert_parity(
            CASES["group_norm"].fused,
            CASES["group_norm"].exact,
            *CASES["group_norm"].inputs((batch, 4, 2)),
            tolerance=1e-5,
        )
        case = CASES["channel_layer_norm"]
        assert_parity(case.fused, case.exact, *case.inputs((batch, 4, batch)), tolerance=1e-5)
    assert len(routed) == 6


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "group_norm", "var_mean"])
def test_slices_of_other_lengths_need_no_new_plan(cpu, routed, name):
    case = CASES[name]
    for length in 9, 11, 13:  # GroupNorm plans for each size of a smaller plane
        whole, *others = case.inputs((3, 4, 15, 8))
        assert_parity(case.fused, case.exact, whole[:, :, :length], *others, tolerance=1e-5)
        if length == 9:
            routed.clear()
    assert not routed


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "var_mean"])
def test_a_warm_call_describes_nothing_and_still_sees_a_shrunk_storage(backend, monkeypatch, name):
    inputs = CASES[name].inputs()
    want, *_ = [step(name, inputs) for _ in range(6)]
    monkeypatch.setattr(replay.Replay, "__init__", None)
    assert all(map(torch.equal, step(name, inputs), want))
    inputs[0].untyped_storage().resize_(inputs[0].nbytes - 4)
    with pytest.raises(RuntimeError, match="storage holds"):
        step(name, inputs)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm"])
def test_a_warm_call_takes_a_misaligned_input(backend, name):
    x, *others = CASES[name].inputs()
    shifted = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    for data in *[x] * 6, shifted:
        assert_parity(CASES[name].fused, CASES[name].exact, data, *others, tolerance=1e-5)


def test_a_warm_custom_op_still_goes_to_whatever_must_see_it(cpu):
    x = randn(3, 4)
    with helpers.CustomOpCalls() as recorder:
        fn.layer_norm(x, (4,))
    ((op, (_, *others)),) = recorder.calls
    with torch.no_grad():
        want = [op(x, *others)[0] for _ in range(3)][-1]
        assert_near(want, exact_row_norm(x.double()))
        assert torch.equal(op(torch._neg_view(x), *others)[0], -want)
        assert op(x.to("meta"), *others)[0].is_meta
        with recorder:
            op(x, *others)
    assert len(recorder.calls) == 2 and op(x.requires_grad_(), *others)[0].requires_grad

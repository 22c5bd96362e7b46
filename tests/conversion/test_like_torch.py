"""Under default settings, nothing that a user or a tool can see differs from torch."""

import abc
import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
from torch import nn
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fusednorm
from foreign import assert_same, converted, module_of, rms
from fusing import assert_fuses_alike, fused, logged
from helpers import BF16, F32, assert_near, on_kernels, primitive_calls, randn

NORMS = {
    "layer_norm": lambda shape: nn.LayerNorm(shape[-1]),
    "rms_norm": lambda shape: nn.RMSNorm(shape[-1]),
    "batch_norm": lambda shape: {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)(shape[1]),
    "group_norm": lambda shape: nn.GroupNorm(1, shape[1]),
    "instance_norm": lambda shape: {4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}.get(len(shape), nn.InstanceNorm1d)(
        shape[1]
    ),
}
SHAPE = (3, 4, 2, 8)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_converted_class_passes_for_its_original_in_any_table():
    foreign = module_of(lambda s, x: rms(x))
    for plain in nn.BatchNorm2d(2), nn.LayerNorm(2), nn.SyncBatchNorm(2), foreign:
        kind, original = type(converted(plain)), type(plain)
        assert kind is not original and kind in [original] and original in [kind] and kind in {original}
        assert issubclass(kind, original) and not isinstance(plain, kind)
    assert nn.BatchNorm2d not in (fusednorm.BatchNorm1d, type("Own", (fusednorm.BatchNorm2d, abc.ABC), {}))


def test_a_module_with_options_does_not_pass_for_torchs():
    norm = fusednorm.RMSNorm(2, weight_offset=1)
    for module in norm, pickle.loads(pickle.dumps(norm)), fusednorm.LayerNorm(2, out_dtype=BF16):
        assert type(module) not in (nn.RMSNorm, nn.LayerNorm)
    norm.weight_offset = 0.0
    assert type(norm) is fusednorm.RMSNorm


@pytest.mark.filterwarnings("ignore")
def test_opacus_refuses_and_replaces_a_converted_batch_norm():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    for model in converted(nn.Sequential(nn.BatchNorm2d(4))), nn.Sequential(fusednorm.BatchNorm2d(4)):
        assert not validator.is_valid(model) and isinstance(validator.fix(model)[0], nn.GroupNorm)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_folds_a_converted_batch_norm_and_torchscript_tells_the_classes_apart(cpu):
    model = converted(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())).eval()
    assert type(torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])[0]).__name__ == "ConvReLU2d"
    mixed, x = nn.Sequential(nn.RMSNorm(8), fusednorm.RMSNorm(8), fusednorm.RMSNorm(8, weight_offset=1)), randn(3, 8)
    assert_near(torch.jit.script(mixed)(x), mixed(x))


def strided(pick, rank):
    """A shape and strides in any order, with gaps, repeats and dimensions of size 1."""
    shape, strides, step = [pick.choice([1, 2, 3]) for _ in range(rank)], [0] * rank, 1
    order = pick.choice([range(rank), [0, *range(2, rank), 1], pick.sample(range(rank), rank)])
    for d in reversed(order):
        strides[d], step = step * (pick.random() > 0.05), step * shape[d] * pick.choice([1, 1, 1, 2])
    return shape, strides


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", NORMS)
def test_a_result_has_torchs_strides(name, device):
    """The strides of dimensions of size 1 only suggest a format to later operators. CUDA's tensors are fake."""
    pytest.importorskip("triton" if device == "cuda" else "numba")
    pick, compared = random.Random(0), 0
    with torch._subclasses.FakeTensorMode() if device == "cuda" else torch.enable_grad():
        for _ in range(150 if device == "cpu" else 25):
            shape, strides = strided(pick, pick.choice([2, 3, 4, 4, 5]))
            dtype = pick.choice([F32, BF16]) if device == "cuda" and name == "batch_norm" else F32
            with torch.device(device):
                x, plain = (
                    torch.empty_strided(shape, strides, dtype=dtype),
                    NORMS[name](shape).train(pick.random() < 0.8),
                )
                ours = fusednorm.convert(NORMS[name](shape).train(plain.training))
            try:
                want = plain(x)
            except (RuntimeError, ValueError):
                continue
            got, compared = ours(x), compared + 1
            counted = [d for d, size in enumerate(shape) if size > 1]
            is_ambiguous = device == "cuda" or (name == "rms_norm" and shape[1] == 1)
            assert is_ambiguous or suggest_memory_format(got) == suggest_memory_format(want), (shape, strides)
            assert [got.stride(d) for d in counted] == [want.stride(d) for d in counted], (shape, strides)
    assert compared > 10


@pytest.mark.parametrize("dim", [1, -1])
def test_a_written_out_norm_has_the_strides_that_its_forward_gave(cpu, dim):
    plain, pick = module_of(lambda s, x: F.silu(rms(x, dim=dim))), random.Random(1)
    for shape, strides in (
        ([2, 4, 1, 1], [4, 1, 1, 1]),
        ([2, 4, 1, 1], [4, 1, 4, 4]),
        *(strided(pick, 4) for _ in range(8)),
    ):
        x = randn(999).as_strided(shape, strides)
        with on_kernels():
            got, want = converted(plain)(x), plain(x)
        assert_near(got, want, 1e-5)
        assert F.interpolate(got, 3).stride() == F.interpolate(want, 3).stride(), (shape, strides)


@pytest.mark.parametrize("owner", [F, torch])
@pytest.mark.parametrize("name", NORMS)
def test_a_replaced_function_is_the_one_that_runs(cpu, monkeypatch, name, owner):
    model, x, stock = fusednorm.NormActivation(converted(NORMS[name](SHAPE))), randn(*SHAPE), getattr(owner, name)
    want = 3 * model(x)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 3 * stock(*args, **kwargs))
    assert_near(model(x), want, 1e-5)


class Tripling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 3 * result if function.__name__.endswith(("_norm", "rsqrt")) else result


@pytest.mark.parametrize("name", [*NORMS, "written out"])
def test_a_function_mode_sees_torchs_function(cpu, name):
    plain = NORMS[name](SHAPE) if name in NORMS else module_of(lambda s, x: rms(x))
    model, x = converted(plain), randn(*SHAPE)
    want = 3 * model(x)
    with Tripling():
        assert_near(model(x), want, 1e-5)


def test_convert_does_not_make_a_class_again(cpu):
    made = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args, **options):
            made.append(cls)

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls, gain=1.0):
            cls.gain = gain

        def forward(self, x):
            return rms(x) * self.gain

    class TripledNorm(Base, gain=3.0):
        pass

    assert assert_same(converted(TripledNorm()), TripledNorm(), randn(3, 8)) and len(made) == 2


def test_convert_leaves_nothing_in_a_cache():
    ramp = functools.cache(lambda: torch.linspace(1, 2, 8))
    converted(module_of(lambda s, x: rms(x) * ramp()))
    assert ramp.cache_info().currsize == 0


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["plain", "MONAI"])
@pytest.mark.parametrize("name", NORMS)
def test_a_plain_subclass_runs_the_kernels_and_keeps_its_type(cpu, name, kind):
    x, plain = randn(*SHAPE).requires_grad_(), NORMS[name](SHAPE)
    tagged = (
        x.as_subclass(Tagged) if kind == "plain" else pytest.importorskip("monai.data").MetaTensor(x, meta={"id": 7})
    )
    with on_kernels():
        y = converted(plain)(tagged)
    assert type(y) is type(tagged) and (kind == "plain" or y.meta["id"] == 7)
    assert_near(*(torch.autograd.grad(out.as_subclass(torch.Tensor).sin().sum(), x)[0] for out in (y, plain(x))), 1e-4)


def test_a_subclass_with_its_own_norm_is_left_to_torch_with_a_warning(cpu):
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "own" if function is F.layer_norm else super().__torch_function__(function, types, args, kwargs)

    with pytest.warns(RuntimeWarning, match="leaves a Own to torch"):
        assert fusednorm.LayerNorm(8)(randn(3, 8).as_subclass(Own)) == "own"


class Block(nn.Module):
    def __init__(self, norm=None, around=lambda function, x: function(x)):
        super().__init__()
        self.linear, self.norm, self.around = nn.Linear(8, 8), norm or nn.LayerNorm(8), around

    def forward(self, x):
        return self.around(lambda x: self.norm(self.linear(x)).relu(), x)


def test_the_back_end_obeys_exclude_in_each_block_that_shares_a_graph(cpu):
    model, x = fusednorm.convert(nn.Sequential(Block(), Block(), nn.RMSNorm(8)), exclude="1"), randn(3, 8)
    fusednorm.revert(model[0])
    model = copy.deepcopy(model)
    for block, runs_kernels in (model[0], True), (model[1], False), (model[1].norm, False):
        with primitive_calls() as calls:
            fused(block)(x)
        assert bool(calls) == runs_kernels
    with logged() as said:
        fused(fusednorm.convert(fusednorm.revert(model), exclude="1.norm"))(x)
    assert said["fused"].total() == 2


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": False}}])
def test_the_back_end_takes_a_mode_and_options(cpu, options):
    assert assert_fuses_alike(Block().double(), randn(3, 8).double(), **options)["fused"]


KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize("options", [{"context_fn": KEEP_PRODUCTS}, {"debug": True}], ids=["selective", "debug"])
def test_the_back_end_runs_any_checkpoint(cpu, options):
    norm = nn.BatchNorm1d(8) if "debug" in options else nn.LayerNorm(8)
    block = Block(norm, lambda function, x: checkpoint(function, x, use_reentrant=False, **options))
    x = randn(5, 8).requires_grad_()
    with on_kernels():
        assert_near(*(torch.autograd.grad(run(x).sin().sum(), x)[0] for run in (fused(block), block)), 1e-5)


@pytest.mark.filterwarnings("ignore:.*found no norm")
def test_the_back_end_survives_a_dimension_that_changes(cpu):
    compiled, x = fused(lambda x, dims: rms(x, dim=dims)), randn(3, 5, 8)
    for dims in (2,), (1,), (0,):
        assert_near(compiled(x, dims), rms(x, dim=dims), 1e-5)


def test_after_a_caught_error_autocast_and_grad_mode_are_as_they_were(cpu):
    def function(x, index):
        with torch.autocast("cpu", BF16), torch.no_grad():
            return F.layer_norm(x, (8,))[index]

    nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
    with pytest.raises(IndexError):
        fused(function)(randn(3, 8), torch.tensor([5]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == nesting


def test_a_write_that_the_original_allowed_gets_an_error_that_says_what_to_do(cpu):
    norm, x = converted(module_of(lambda s, x: rms(x.float()).to(x.dtype))), randn(3, 8, dtype=BF16).requires_grad_()
    stream = x * 1
    stream += norm(stream)
    with pytest.raises(RuntimeError, match=r"rms_norm .*exclude="):
        stream.sum().backward()


AROUND = {
    "a back end": lambda: fusednorm.use_backend("torch"),
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "a function mode": lambda: torch.overrides.BaseTorchFunctionMode(),
}


@pytest.mark.parametrize("half", ["forward", "backward"])
@pytest.mark.parametrize("around", AROUND)
def test_a_checkpoint_recomputes_by_the_path_that_its_forward_took(cpu, around, half):
    plain = nn.Sequential(module_of(lambda s, x: rms(x) * s.w), nn.LayerNorm(8), nn.GroupNorm(4, 8), nn.Linear(8, 8))
    model, x = converted(plain), randn(2048, 8, 8).requires_grad_()
    nothing = contextlib.nullcontext
    with (AROUND[around] if half == "forward" else nothing)():
        loss = checkpoint(model, x, use_reentrant=False).sin().sum()
    with (AROUND[around] if half == "backward" else nothing)():
        loss.backward()
    assert_near(x.grad, torch.autograd.grad(plain(x).sin().sum(), x)[0], 1e-4)

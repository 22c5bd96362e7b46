"""Modules that torch accepts and that `convert` could trip over, and models that are converted already."""

import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusednorm
from foreign import assert_same, converted, module_of, rms
from helpers import assert_near, on_kernels, primitive_calls, randn


class MyNorm(nn.Module):
    def forward(self, x):
        return rms(x)


@pytest.mark.parametrize("name", ["modules", "parameters", "buffers", "named_parameters", "named_buffers"])
def test_a_submodule_may_use_the_name_of_a_method_that_torch_does_not_call_on_it(cpu, name):
    block = nn.Sequential(nn.LayerNorm(8), module_of(lambda s, x: rms(x) * s.w))
    for member in list(block.modules()):
        vars(member)[name] = [1]
    model = fusednorm.convert(nn.Sequential(block, nn.LayerNorm(8)), exclude="1", recompute=True)
    assert fusednorm.explain(model).endswith("2 of 3 fused; convert would fuse 1 more")
    with primitive_calls() as calls:
        model(randn(3, 8))
    assert calls.count("rows_forward") == 2 and type(fusednorm.revert(model)[0][0]) is nn.LayerNorm


def test_a_module_that_cannot_be_judged_is_left_with_the_reason(cpu):
    class OddNorm(MyNorm):
        hidden_size = property(lambda _: 1 / 0)

    model = fusednorm.convert(nn.Sequential(OddNorm(), nn.LayerNorm(8)))
    assert type(model[0]) is OddNorm and type(model[1]) is fusednorm.LayerNorm
    assert "skipped: it could not be examined: ZeroDivisionError: division by zero" in fusednorm.explain(model)


@pytest.mark.parametrize("dim", [-1, 1.5, "last", (-1,)])
def test_an_empty_buffer_and_a_dim_that_is_no_width(cpu, dim):
    plain = module_of(lambda s, x: rms(x) * s.w, dim=dim, anchor=nn.Buffer(torch.empty(0)))
    assert assert_same(converted(plain), plain, randn(3, 8))


class AdaNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x, condition):
        return self.norm(x) * (1 + self.linear(condition)[:, None])


@pytest.mark.parametrize("name", ["0", "1", "2.norm"])
def test_exclude_gives_back_what_an_earlier_call_converted(cpu, name):
    def model():
        return nn.ModuleList([nn.LayerNorm(8), MyNorm(), AdaNorm()])

    def state(model):
        return [(id(type(m)), sorted(key for key in vars(m) if "fusednorm" in key)) for m in model.modules()]

    with warnings.catch_warnings(action="error", category=UserWarning):
        later = fusednorm.convert(fusednorm.convert(model(), recompute=True), exclude=name)
    assert state(later) == state(fusednorm.convert(model(), exclude=name, recompute=True))


def test_an_excluded_norm_that_cannot_go_back_is_no_longer_recomputed(cpu):
    model = nn.Sequential(fusednorm.RMSNorm(8, weight_offset=1), nn.Linear(8, 8), nn.LayerNorm(8))
    with pytest.warns(UserWarning, match="convert kept 0: torch.nn has no weight_offset"):
        fusednorm.convert(fusednorm.convert(model, recompute=True), exclude="0")
    with primitive_calls() as calls:
        model(randn(512, 8)).sum().backward()
    assert calls.count("rows_forward") == 2


def test_a_converted_class_can_be_pickled(cpu):
    """As it is in a wrap policy that goes to spawned ranks."""
    for kind in map(type, fusednorm.convert(nn.Sequential(MyNorm(), nn.LayerNorm(8)))):
        assert pickle.loads(pickle.dumps(kind)) is kind
    with on_kernels():
        pickle.loads(pickle.dumps(type(fusednorm.convert(MyNorm()))))()(randn(3, 8))


class Scaled(nn.BatchNorm1d):
    def forward(self, x):
        return F.relu(super().forward(x)) * 2


class ScaledOverRanks(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x) * 2


def test_a_batch_norm_that_would_stay_unsynchronised_is_refused_before_any_change():
    model = nn.Sequential(nn.BatchNorm1d(8), ScaledOverRanks(8), Scaled(8))
    with pytest.raises(ValueError, match=r"2 \(Scaled\) has its own forward"):
        fusednorm.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d
    model = fusednorm.SyncBatchNorm.convert_sync_batchnorm(model[:2], group := object())
    assert type(model[1]) is ScaledOverRanks and model[1].process_group is group


class CastingNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.casting_mode = "wide"

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:]) * (2 if self.casting_mode == "wide" else 3)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_attribute_with_the_name_of_ligers_is_like_any_other(cpu, is_compiled):
    torch.compiler.reset()
    model, x = fusednorm.convert(nn.Sequential(CastingNorm())), randn(4, 8)
    call = torch.compile(model, backend="fusednorm", fullgraph=True) if is_compiled else model
    for mode, factor in ("wide", 2), ("narrow", 3):
        model[0].casting_mode = mode
        with on_kernels():
            assert_near(call(x), factor * F.rms_norm(x, (8,)))
    assert fusednorm.explain(model).endswith("1 of 1 fused")

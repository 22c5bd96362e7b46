"""`compare`. Nothing here depends on how fast anything is."""

import copy
import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import fusednorm
from fusednorm import measuring
from fusednorm.comparison import run
from fusednorm.comparison.result import Comparison, Row
from fusednorm.comparison.share import share_of_norms
from fusednorm.comparison.trial import Trial, relative_error
from helpers import on_kernels, primitive_calls, randn, run_python

NAMES = ["torch", "convert", "recompute", "fused", "fused + recompute", "Dynamo alone"]


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(run, "MOST_ROUNDS", 2)


def convnet(*extra):
    blocks = [(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU6()) for _ in range(4)]
    return nn.Sequential(*itertools.chain(*blocks), *extra, nn.Conv2d(8, 1, 1))


def test_it_measures_the_contenders_and_leaves_everything_as_it_was(cpu):
    model, x = convnet(nn.Dropout(0.5, inplace=False)), randn(4, 8, 32, 32).requires_grad_()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with on_kernels("channels_forward", "channels_backward"):
        result = fusednorm.compare(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert type(model[1]) is nn.BatchNorm2d and all(module.training for module in model.modules())
    assert all(leaf.grad is None for leaf in (x, *model.parameters())) and torch.get_rng_state().equal(random_state)
    assert list(result.rows) == NAMES and result.errors_are_exact and 0 < result.norm_share <= 1
    assert all(0 < row.output_error < 1e-5 and 0 < row.gradient_error < 1e-2 for row in result.rows.values())
    plain, _, one_call, fused, recomputing, _ = (row.peak_bytes for row in result.rows.values())
    assert max(one_call, recomputing) < fused < plain
    text = repr(result)
    assert (
        text == str(result)
        and "dropout off" in text
        and text.partition("\n\nstill held")[0].endswith(result.recommendation)
    )
    assert "less peak memory" in result.recommendation


def test_it_shows_torchs_error_on_badly_centred_data(cpu):
    result = fusednorm.compare(nn.LayerNorm(256), randn(8, 256, offset=1e6))
    assert result.rows["convert"].output_error < 1e-6 and result.rows["torch"].output_error > 1e-3
    assert "For accuracy, use fusednorm.convert(model)" in result.recommendation


def test_torchs_row_is_torchs_even_for_a_converted_and_compiled_model(cpu):
    model = torch.compile(fusednorm.convert(nn.Sequential(nn.LayerNorm(256))), backend="fusednorm")
    result = fusednorm.compare(model, randn(8, 256, offset=1e6))
    assert result.rows["torch"].output_error > 1e-3 and type(model._orig_mod[0]) is fusednorm.LayerNorm


def test_it_follows_no_grad_and_autocast(cpu):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), primitive_calls() as calls:
        result = fusednorm.compare(convnet().eval(), randn(2, 8, 4, 4))
    assert list(result.rows) == [name for name in NAMES if "recompute" not in name] and set(calls) == {
        "channels_forward"
    }
    assert all(row.gradient_error is None and 1e-4 < row.output_error < 0.1 for row in result.rows.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "half weights"])
def test_in_a_half_type_torchs_row_has_its_error_too(cpu, dtype):
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.float32):
        result = fusednorm.compare(convnet().to(dtype), randn(2, 8, 4, 4, dtype=dtype), with_float64=False)
    assert result.errors_are_exact and "relative to float32" in str(result) and "eval mode" not in str(result)
    assert all(1e-4 < row.output_error < 0.1 and row.gradient_error > 1e-4 for row in result.rows.values())


def test_it_prints_every_time_and_names_eval_mode_and_a_waiting_card(cpu, monkeypatch):
    monkeypatch.setattr(measuring, "busy_seconds", lambda *_: 1e-9)
    text = str(fusednorm.compare(nn.LayerNorm(8).eval(), randn(4, 8)))
    assert "no clear difference" in text and "unclear" not in text
    assert "in eval mode" in text and "The host was the limit" in text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_tries_cuda_graphs(triton):
    rows = fusednorm.compare(convnet().cuda(), randn(4, 8, 32, 32)).rows
    assert rows["fused + graphs"].failure is None and rows["fused + graphs"].output_error < 1e-5
    assert rows["fused + graphs"].peak_bytes == pytest.approx(rows["fused"].peak_bytes, rel=0.5)
    assert all(row.busy_seconds for row in rows.values())


@dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy, self.norm, self.unused = nn.LazyLinear(8), nn.LayerNorm(8), nn.Linear(2, 2)
        self.head = nn.utils.spectral_norm(nn.Linear(8, 3))
        self.head(torch.ones(8))  # leaves a weight with a history

    def forward(self, batch, *, model):
        logits = self.head(self.norm(self.lazy(batch["x"].mul_(model))))
        masked = logits.masked_fill(torch.tensor([False, False, True]), -math.inf)
        return Output(nn.functional.cross_entropy(masked, batch["target"]), masked)


def test_a_model_that_is_lazy_stateful_and_writes_to_its_input(cpu):
    model, batch = Awkward(), {"x": randn(4, 5), "target": torch.tensor([0, 1, 1, 0])}
    result = fusednorm.compare(model, batch, model=2.0)
    assert batch["x"].equal(randn(4, 5)) and type(model.lazy) is nn.LazyLinear and result.errors_are_exact
    assert all(row.output_error < 1e-5 and row.gradient_error < 1e-5 for row in result.rows.values())


class Normed(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.norm, self.after = nn.LayerNorm(8), after

    def forward(self, x):
        return self.after(self.norm(x))


@pytest.mark.parametrize(
    ("after", "cause"),
    [(lambda y: y + torch.randn_like(y), "draws random numbers"), (lambda y: y @ torch.eye(8), "float64 fails")],
)
def test_where_float64_is_no_yardstick_it_says_so(cpu, after, cause):
    result = fusednorm.compare(Normed(after), randn(4, 8))
    assert not result.errors_are_exact and cause in str(result)
    assert result.rows["torch"].output_error == 0 and result.rows["fused"].output_error < 1e-5


def test_a_contender_that_fails_is_reported(cpu, monkeypatch):
    monkeypatch.setattr(run, "_compiled", lambda *_: lambda x: 1 / 0)
    result = fusednorm.compare(nn.LayerNorm(8), randn(4, 8))
    assert "fused failed: ZeroDivisionError" in str(result) and result.rows["convert"].seconds


@pytest.mark.filterwarnings("error:.*fusednorm")
def test_a_model_without_norms(cpu):
    result = fusednorm.compare(nn.Linear(8, 8), randn(4, 8))
    assert result.recommendation.startswith("No gain") and not result.norm_share


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (torch.relu, TypeError, "must be an nn.Module"),
        (nn.LayerNorm(8, device="meta"), ValueError, "on cpu, meta"),
        (Normed(torch.argmax), TypeError, "no floating-point tensor"),
        (nn.Linear(3, 3), RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_input(model, error, message):
    with pytest.raises(error, match=message):
        fusednorm.compare(model, torch.ones(4, 8))


def test_the_share_counts_norms_and_their_neighbours_forward_and_backward(monkeypatch):
    class Written(nn.Module):
        def forward(self, x):
            return x * x.norm()

    def model(x):
        y = nn.functional.layer_norm(x.exp() + x, (8,)).relu()  # the addition, the norm and the ReLU count
        return written(y.exp().relu()).exp()  # and both calls of the module

    written, ticks = Written(), itertools.count()
    monkeypatch.setattr(measuring, "now", lambda device: next(ticks))  # so each call and each node takes 1
    trial = Trial(written, ((torch.ones(4, 8, requires_grad=True),), {}), torch.device("cpu"), model)
    assert share_of_norms(trial, {written}) == 5 / 9 and not written._forward_hooks


def test_errors_are_those_of_one_vector():
    want = [torch.tensor([3.0, -math.inf]), torch.tensor([4.0])]
    assert relative_error([torch.tensor([3.0, -math.inf]), torch.tensor([4.5])], want) == 0.1
    assert not relative_error([torch.tensor([3.0, math.nan]), torch.tensor([4.0])], want) < math.inf
    assert relative_error(want[:1], want) == math.inf


@pytest.mark.parametrize(
    ("times", "peaks", "errors", "advice"),
    [
        ((1, 1, 1), (100, 100, 97), (1, 1, 1), ["No gain"]),
        ((0.9, 0.9, 1), (100, 100, 100), (1, 1, 1), ["For speed, 1.11× (1.11 to 1.11), use fusednorm.convert(model)."]),
        ((1.1, 0.8, 0.9), (100, 90, 50), (1, 1, 1), ['backend="fusednorm").', "For 50% less peak memory"]),
        ((0.5, 0.5, 0.5), (50, 50, 50), (1, 9, 1), ["Keep torch: results with fused are"]),
        ((0.5, 0.5, 0.5), (50, 50, 50), (math.nan, 1, 1), ["Keep torch: results with convert are"]),
    ],
)
def test_the_recommendation(times, peaks, errors, advice):
    figures = zip(
        ["torch", "convert", "fused", "fused + recompute"], (1, *times), (100, *peaks), (1, *errors), strict=True
    )
    rows = {name: Row(1e-3 * error, 1e-3, [time] * 9, peak) for name, time, peak, error in figures}
    lines = Comparison(rows, 0.2, True, []).recommendation.splitlines()
    assert all(text in line for text, line in zip(advice, lines, strict=True))


def test_noise_is_no_gain():
    rows = {"torch": Row(seconds=[1] * 9, peak_bytes=1), "convert": Row(seconds=[0.5] * 6 + [1.1] * 3, peak_bytes=1)}
    result = Comparison(rows, 0.2, True, [])
    assert "no clear difference" in str(result) and result.recommendation.startswith("No gain")


def test_it_needs_no_optional_dependency():
    absent = ["hydra", "lightning", "matplotlib", "rich", "sklearn", "PIL", "tqdm", "omegaconf"]
    code = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys({absent}))
        import fusednorm, torch
        print(fusednorm.compare(torch.nn.LayerNorm(8), torch.randn(4, 8)))"""
    output = run_python("-c", code).stdout
    assert "fused + recompute" in output and "failed" not in output


def test_what_dynamo_alone_gains_is_not_credited():
    figures = {"torch": (1, 100), "fused": (0.8, 70), "Dynamo alone": (0.8, 71)}
    rows = {name: Row(seconds=[time] * 9, peak_bytes=peak) for name, (time, peak) in figures.items()}
    assert Comparison(rows, 0.2, True, []).recommendation.startswith("No gain")


def test_it_takes_one_copy_of_the_weights_and_counts_them_in_the_peak(cpu):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)) for _ in range(12)))
    weights, x, results = sum(p.nbytes for p in model.parameters()), randn(2, 512), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "memory", lambda _: measuring.Memory(0, 0))  # profilers do not nest
        patch.setattr("fusednorm.comparison.trial.MOST_SAMPLED", 256)
        step = measuring.memory_of(lambda: fusednorm.compare(model, x, with_float64=False), results.append, x.device)
    assert step.peak < 2.2 * weights, "the copy, and its gradients"
    assert results[0].rows["torch"].peak_bytes == weights and "with_float64=True" in str(results[0])
    assert 0 < results[0].rows["convert"].gradient_error < 1e-4


@pytest.mark.parametrize("draw", [np.random.rand, random.random], ids=["numpy", "python"])
def test_other_random_numbers_give_no_false_errors_and_keep_their_state(cpu, draw):
    def draws():
        np.random.seed(0), random.seed(0)
        yield draw()
        np.random.seed(0), random.seed(0)
        yield fusednorm.compare(Normed(lambda y: y * float(draw())), randn(4, 8))
        yield draw()

    before, result, after = draws()
    assert before == after and all(row.output_error < 1e-5 for row in result.rows.values())


def test_a_generator_that_cannot_be_restored_gives_no_errors(cpu):
    generator = np.random.default_rng(0)
    result = fusednorm.compare(Normed(lambda y: y * float(generator.random())), randn(4, 8))
    assert "no errors to show" in str(result) and result.rows["convert"].output_error is None


@pytest.mark.slow
def test_rows_for_checkpointing_and_plain_compile(cpu, capsys):
    model = pytest.importorskip("timm").create_model("test_vit", img_size=96)
    rows = fusednorm.compare(model, randn(16, 3, 96, 96), with_compile=True).rows
    assert rows["checkpointing"].peak_bytes < rows["torch"].peak_bytes and not model.grad_checkpointing
    assert all(rows[name].gradient_error < 1e-4 for name in ("checkpointing", "compile", "compile + convert"))
    assert 4 <= capsys.readouterr().err.count("compare: ") <= 20


@pytest.mark.parametrize("checkpoints", [False, True])
def test_it_ends_with_what_is_still_held(cpu, checkpoints):
    class Model(nn.Sequential):
        def forward(self, x):
            return (
                torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)
                if checkpoints
                else super().forward(x)
            )

    layers = [nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)]
    table = fusednorm.compare(Model(*layers), randn(1024, 64))
    assert ("checkpointing has left recompute=True nothing to drop" in repr(table)) == checkpoints
    if not checkpoints:
        assert [line.split()[:2] for line in repr(table).splitlines()[-2:]] == [
            ["Gelu", "1.0"],
            ["RowNormFunction", "0.5"],
        ]

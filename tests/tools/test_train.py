import json
import math
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch

from commands import SHORT, call, log, needs_extra, run, train, weights
from fusednorm.kernels.description import Launch
from helpers import on_kernels, run_python

pytestmark = needs_extra
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("experiment", ["digits", "gpt"])
def test_a_run_trains_both_norms_alike_and_reports(cpu, tmp_path, capsys, experiment):
    with on_kernels():
        results = train(tmp_path, f"experiment={experiment}", "seeds=[0,1]")
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("back end: cpu", "validation loss", "PASS agreement with torch", "PASS gradients")
    )
    for text in output, (tmp_path / "results.md").read_text(encoding="utf-8"):
        assert (
            "recompute=True" in text
            and "unclear" not in text
            and "no clear difference (too few rounds)" in text
            and "validation loss" in text
        )
    assert results["seeds"] == [0, 1] and results["versions"]["torch"] == torch.__version__
    for norm in "fused", "torch":
        assert results[norm]["step_ms"] > 0 and 0 <= results[norm]["val_accuracy"] <= 1
        assert float(log(tmp_path, norm, 1)[-1]["val_loss"]) == results[norm]["val_loss_by_seed"][1]
    ours, theirs = ([float(row["train_loss"]) for row in log(tmp_path, norm)] for norm in ("fused", "torch"))
    assert len(ours) == 6 and ours == pytest.approx(theirs, abs=1e-3)
    assert results["fused"]["saved_for_backward_bytes"] < results["torch"]["saved_for_backward_bytes"]
    assert results["fused"]["step_peak_bytes"] > results["fused"]["saved_for_backward_bytes"]
    assert log(tmp_path, "control") != log(tmp_path, "torch") and "control" in output
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_run_shows_each_line_with_its_step_and_peak(cpu, tmp_path, capsys):
    with on_kernels():
        results = run("train", tmp_path, "trainer.max_steps=2", "batch_size=32", "trainer.accelerator=cpu")
    lines = capsys.readouterr().out.splitlines()
    headings, peaks = (next(line for line in lines if text in line).split("|")[2:5] for text in ("torch.nn", "peak of"))
    assert [text.strip() for text in headings] == ["torch.nn", "convert(model)", "convert(model, recompute=True)"]
    theirs, converted, ours = (results[side]["step_peak_bytes"] for side in ("torch", "without_recomputing", "fused"))
    assert ours < 0.55 * theirs < converted < 0.8 * theirs
    assert [float(text.split()[0]) for text in peaks] == [round(peak / 2**20, 1) for peak in (theirs, converted, ours)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.parametrize("variant", ["experiment=gpt", "channels_last=true"])
def test_precisions(tmp_path, precision, variant):
    results = train(tmp_path, variant, f"trainer.precision={precision}", "trainer.max_steps=2")
    assert results["precision"] == precision.replace("16-mixed", "bf16-mixed").replace("bfbf", "bf")
    dtypes = {weight.dtype for weight in weights(tmp_path, "fused").values()}
    assert (torch.bfloat16 in dtypes) == (precision == "bf16-true")


def test_compile(cpu, tmp_path):
    torch._dynamo.utils.counters.clear()
    with on_kernels():
        train(tmp_path, "model=mlp", "norm=fused", "compile=true", "trainer.max_steps=2", "batch_size=359")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]


def test_a_wrong_gradient_fails_the_verdict(tmp_path, monkeypatch, fresh_plans):
    from fusednorm.kernels import cpu

    def with_dx_negated(norm, view, given, wanted, right=cpu.channels_backward):
        return [*right(norm, view, given, wanted), Launch(torch.Tensor.neg_, [wanted.dx])]

    monkeypatch.setattr(cpu, "channels_backward", with_dx_negated)
    results = train(
        tmp_path, "seeds=[0,1,2]", "trainer.max_steps=50", "trainer.eval_every=50", "batch_size=32", status=1
    )
    assert {check["name"] for check in results["verdict"]["checks"] if check["outcome"] == "failed"} == {
        "gradients",
        "convergence",
    }


def test_a_non_finite_loss_stops_early_and_fails(tmp_path):
    results = train(tmp_path, "experiment=gpt", "optimizer.lr=1e30", status=1)
    assert results["fused"]["val_loss"] is None and len(log(tmp_path)) < 6


@pytest.mark.parametrize(
    ("fused", "baseline", "control", "allow_better", "outcome"),
    [
        ([1.04], [1.0], 1.0, False, "passed"),
        ([1.06], [1.0], 1.001, False, "failed"),
        ([1.06], [1.0], 1.03, False, "inconclusive"),
        ([1.0], [1.0], 1.2, False, "inconclusive"),
        ([2.0], [1.0], 1.2, False, "failed"),
        ([2.0], [1.0], math.nan, False, "failed"),
        ([2.0], [1.0], 50.0, False, "failed"),
        ([1.0], [1.0], math.nan, False, "inconclusive"),
        ([1.1, 1.2, 1.3], [0.9, 1.1, 1.3], 0.95, False, "passed"),
        ([1.03, 1.03, 1.03], [0.99, 1.0, 1.01], 0.99, False, "failed"),
        ([0.5], [1.0], 1.0, False, "failed"),
        ([0.5], [1.0], 1.0, True, "passed"),
    ],
)
def test_the_gap_is_judged_against_the_control_and_torchs_spread(fused, baseline, control, allow_better, outcome):
    from fusednorm.train.fit import History
    from fusednorm.train.settings import Verdict
    from fusednorm.train.verdict import judge

    fused, baseline, (control,) = ([History([1.0], [(1, x, 0)]) for x in xs] for xs in (fused, baseline, [control]))
    verdict = judge({"fused": fused, "torch": baseline}, control, None, Verdict(0.05, 2, 0.01, allow_better))
    assert (verdict["outcome"], verdict["passed"]) == (outcome, outcome == "passed")


WRONG_NORMS = {
    "eps": (lambda norm: norm._replace(eps=0.1), "gradients"),
    "momentum": (lambda norm: norm._replace(momentum=0.01), "gradients"),
    "activation": (lambda norm: norm._replace(activation="leaky_relu", negative_slope=0.5), "gradients"),
    "statistics that stand still in float32": (lambda norm: norm._replace(momentum=0.0), "convergence"),
}


@pytest.mark.parametrize("fault", WRONG_NORMS)
def test_a_wrong_norm_fails_with_one_seed(tmp_path, monkeypatch, fresh_plans, fault):
    from fusednorm.kernels import cpu

    (spoil, failing), right = WRONG_NORMS[fault], cpu.channels_forward

    def wrong(norm, view, given, results):
        return right(
            norm if "float32" in fault and given.x.dtype == torch.float64 else spoil(norm), view, given, results
        )

    monkeypatch.setattr(cpu, "channels_forward", wrong)
    steps = ["trainer.max_steps=40", "trainer.eval_every=40", "batch_size=32"]
    results = train(tmp_path, *steps, "one_liners=[convert]", status=1)
    assert failing in {check["name"] for check in results["verdict"]["checks"] if check["outcome"] == "failed"}


def test_a_built_in_model_has_hand_placed_fusions_on_request(cpu, tmp_path, capsys):
    with on_kernels():
        train(tmp_path, "one_liners=null", "norm=fused")
    output = capsys.readouterr()
    assert "hand-placed" in output.out and len(output.err.splitlines()) < 20 and "fused, seed 0: 0 of 6" in output.err


def test_timing_takes_turns_and_leaves_out_warm_up(tmp_path, monkeypatch):
    from fusednorm.train.measure import Stepper

    turns = []

    def step(self, batch):
        turns.append(self.norm)
        return 1000.0 if len(turns) <= 3 else 3.0

    monkeypatch.setattr(Stepper, "timed_step", step)
    results = train(tmp_path)
    assert [sorted(turns[start : start + 3]) for start in (0, 3, 6)] == [["fused", "torch", "without_recomputing"]] * 3
    assert results["fused"]["step_ms_quartiles"] == [3, 3] and results["torch"]["throughput"] == pytest.approx(8000 / 3)


def test_two_processes_match_one_on_the_whole_batch(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    alone = train(one, "batch_size=16", "norm=fused")
    arguments = [*SHORT, "trainer=ddp", "trainer.devices=2", "verdict.tolerance=0.5", f"hydra.run.dir={two}"]
    output = run_python(
        "-m", "fusednorm.train.main", *arguments, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"
    )
    together = json.loads((two / "results.json").read_text())
    assert output.stdout.count("validation accuracy") == 1 and together["fused"]["sync_batchnorm"]
    assert together["fused"]["val_loss"] == pytest.approx(alone["fused"]["val_loss"], abs=1e-4)


def test_a_sweep_goes_on_after_a_refused_job_and_ends_in_a_table(tmp_path, capsys):
    assert call("train", "--multirun", *SHORT, "model=mlp", "batch_size=4096,8", f"hydra.sweep.dir={tmp_path}") == 1
    for text in capsys.readouterr().out, (tmp_path / "results.md").read_text(encoding="utf-8"):
        headings, _, refused, done = ([cell.strip() for cell in line.split("|")] for line in text.splitlines()[-4:])
        assert headings[1:4] == ["job", "batch_size", "loss, fused"] and (done[2], done[-2]) == ("8", "passed")
        assert refused[2] == "4096" and "too small" in refused[-2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.max_step=3", "Could not override 'trainer.max_step'"),
        ("experiment=gtp", "Could not find 'experiment/gtp'"),
        ("trainer.precision=bf16", "trainer.precision must be one of 32-true"),
        ("trainer.max_steps=many", "trainer.max_steps: Value 'many'"),
        ("trainer.max_steps=0", "trainer.max_steps must be at least 1"),
        ("model.width=wide", "model.width: Value 'wide'"),
        ("compile=maybe", "compile: Value 'maybe'"),
        ("+colour=red", "colour"),
        ("seeds=[1,1]", "seeds must list different"),
        ("seeds=3", "seeds"),
        ("seeds=[99999999999999999999999]", "seeds must list integers"),
        ("seeds=[[1]]", "seeds"),
        ("optimizer.lr=inf", "optimizer.lr must be finite"),
        ("data.noise=nan", "data.noise must be finite"),
        ("model.depths=[-1]", "model.depths"),
        ("model.width=100000000000000", "model.width"),
        ("data=pydoc", "add experiment=gpt"),
        ("experiment=gpt data=text", "data.path needs a value"),
        ("batch_size=5000", "too small"),
        ("resume=nowhere", "not the folder of a run"),
        ("init_from=nowhere", "not a checkpoint"),
        ("trainer.num_nodes=2", "needs a launcher"),
    ],
)
def test_a_mistake_gets_a_short_message(tmp_path, capsys, overrides, message):
    status = call("train", f"hydra.run.dir={tmp_path}", *overrides.split())
    output = f"{status}{capsys.readouterr().err}"
    assert status != 0 and message in output and "Traceback" not in output and len(output) < 900


CONFIGS = [path for path in sorted((ROOT / "configs").glob("*/*.yaml")) if path.parent.name != "suite"]
CONFIGS = [path for path in CONFIGS if "_target_" not in path.read_text()]  # test_train_any_model.py has those


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_config_composes_and_builds(path):
    import hydra

    from fusednorm.train import data, models, settings

    overrides = [f"{path.parent.name}={path.stem}"] + ["data.path=given"] * ("???" in path.read_text())
    with hydra.initialize_config_module("fusednorm.configs", version_base="1.3"):
        composed = settings.typed(settings.Settings, hydra.compose("train", overrides))
    architecture = settings.named(models.ARCHITECTURES, composed.model, "model")
    assert hasattr(settings.named(data.SOURCES, composed.data, "data"), "load")
    item, classes = ((1024,), 50257) if architecture.reads_text else ((3, 224, 224), 1000)
    with torch.device("meta"):
        fused, plain = (architecture.build(models.Norms(flag), torch.Size(item), classes) for flag in (True, False))
    assert list(fused.state_dict()) == list(plain.state_dict())
    published = {"resnet50": 25_557_032, "gpt2": 124_439_808}
    if path.stem in published:
        assert sum(parameter.numel() for parameter in fused.parameters()) == published[path.stem]


def test_without_the_extra_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra", None)
    assert 'pip install ".[train]"' in call("train")


def test_installing_can_replace_neither_torch_nor_its_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["train"]]
    assert [name for name in required if "torch" in name or "triton" in name] == ["torch>=2.11"]


def test_installed_from_a_wheel_it_runs_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "outputs", "multirun", "build"))
    run_python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source)
    shipped = {
        path.relative_to(site / "fusednorm")
        for path in site.glob("fusednorm/**/*.*")
        if path.suffix in (".py", ".yaml")
    }
    for folder, prefix in ("fusednorm", ""), ("train", "train"), ("configs", "configs"):
        files = (path for path in (ROOT / folder).rglob("*.*") if path.suffix in (".py", ".yaml"))
        assert {prefix / path.relative_to(ROOT / folder) for path in files} <= shipped
    assert not (site / "train").exists()
    output = run_python(
        site / "bin" / "fusednorm-train", "experiment=gpt", "--cfg", "job", cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert "name: gpt" in output.stdout


def test_the_commands_can_be_imported_from_the_clones_root():
    assert run_python("-c", "import fusednorm.train.settings as s; print(s.RATE)", cwd=ROOT).stdout == "0.005\n"


@pytest.mark.parametrize(
    ("environment", "devices", "advice"),
    [
        ({"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}, 2, "--ntasks-per-node"),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job"}, 2, "--ntasks-per-node"),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, 1, "--nproc-per-node"),
    ],
)
def test_a_launcher_with_another_number_of_processes_is_refused(tmp_path, monkeypatch, environment, devices, advice):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert advice in call("train", *SHORT, f"trainer.devices={devices}", f"hydra.run.dir={tmp_path}")


@pytest.mark.parametrize(("gib", "batch"), [(80, 512), (24, 256), (8, 80), (1, 16)])
def test_with_no_arguments_a_gpu_gets_a_run_that_suits_its_memory(tmp_path, monkeypatch, gib, batch):
    monkeypatch.setattr("fusednorm.train.main.launch", launch := mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=gib * 2**30))
    for arguments in [], ["seeds=[1]"]:
        assert call("train", f"hydra.run.dir={tmp_path}", *arguments) == 0
    large, small = (given.args[0] for given in launch.call_args_list)
    assert (large.batch_size, large.data["size"], large.trainer.precision) == (batch, 224, "bf16-mixed")
    assert small.model["name"] == "mobilenet"


def test_enlarged_digits_and_a_card_that_waits_for_the_host(cpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fusednorm.train.measure.busy_seconds", lambda *_: 1e-6)
    results = train(tmp_path, "experiment=offset", "data.size=16", "norm=fused")
    assert weights(tmp_path, "fused")["model.1.weight"].shape == (256,) and results["fused"]["busy_ms"] == 1e-3
    assert "The host was the limit" in (said := capsys.readouterr().out) and "reduce-overhead" in said

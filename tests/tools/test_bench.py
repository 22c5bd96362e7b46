"""The benchmark's logic. Nothing here depends on how fast anything is."""

import json
from dataclasses import replace

import pytest
import torch

from commands import call, needs_extra, run
from helpers import on_kernels

pytestmark = needs_extra
SMOKE = ["suite=smoke", "contenders=[fused,torch]"]


def test_every_op_is_checked_and_timed(backend, tmp_path, capsys):
    from fusednorm.bench.workloads import OPS

    device = "auto" if backend == "triton" else "cpu"
    results = run("bench", tmp_path, *SMOKE, f"device={device}", "shapes=[tiny,tiny_nhwc]", "modes=[train]", "rounds=1")
    assert {row["op"] for row in results["rows"]} == set(OPS) and results["backend"] == backend
    for row in results["rows"]:
        assert row["contenders"]["fused"]["error"] < 2e-6
        assert all(row["contenders"][name]["eager"]["median_us"] > 0 for name in ("fused", "torch", "copy"))
    assert (tmp_path / "speedup.png").exists()
    clocks = 2 if results["on_gpu"] else 1
    for table in capsys.readouterr().out, (tmp_path / "results.md").read_text(encoding="utf-8"):
        assert (
            table.count("no clear difference (too few rounds)") == clocks * len(results["rows"])
            and "tiny 8×64" in table
        )


def test_any_shape_goes_to_each_op_that_can_take_it(cpu, tmp_path):
    shapes = "shapes=[3x6x5,2x6x3x2x4_nhwc_g3,7]"
    rows = run("bench", tmp_path, *SMOKE, shapes, "ops=[var_mean,layer_norm,group_norm,ada*]", "modes=[train]")["rows"]
    taken = [(row["op"], row["size"]) for row in rows]
    sizes = [[3, 6, 5], [2, 6, 3, 2, 4], [7]]
    everywhere = [(op, size) for op in ("var_mean", "layer_norm") for size in sizes]
    assert taken == [*everywhere, ("group_norm", sizes[1]), ("ada_layer_norm", sizes[0])]
    assert all(row["contenders"]["fused"]["error"] < 2e-6 for row in rows)


def test_a_written_shape_has_its_layout_and_groups():
    from fusednorm.bench.shapes import written
    from fusednorm.bench.workloads import OPS, Workload

    shape = next(shape for shape in written("2x6x3x3_g3_nhwc") if shape.kind == "groups")
    work = Workload(OPS["group_norm"], shape, torch.float32, torch.device("cpu"), 0)
    x, weight, bias = work.inputs
    assert x.stride() == (54, 1, 18, 6)
    assert work.op.torch(x, weight, bias).equal(torch.nn.functional.group_norm(x, 3, weight, bias))


def test_the_plot_has_a_mark_for_every_shape_however_small_or_broken(tmp_path, monkeypatch):
    from fusednorm.bench.speed_plots import _draw_speedups
    from fusednorm.bench.workloads import OPS

    monkeypatch.setitem(OPS, "rms_norm", replace(OPS["rms_norm"], fused=lambda *_: 1 / 0))
    arguments = "ops=[layer_norm,rms_norm]", "shapes=[tiny,2000x1000]", "modes=[forward]", "cache_mb=0"
    (axes,) = _draw_speedups(run("bench", tmp_path, *SMOKE, *arguments, status=1)["rows"], "eager").axes
    assert sorted(line.get_marker() for line in axes.lines) == ["None", "o", "o", "x", "x"]


def test_text_stays_text_in_markdown(tmp_path):
    from fusednorm.tables import Page

    page = Page(tmp_path, "<b>*a*\n_b_ c_d")
    page.table("one", "two")
    page.row("x|y", "[z](u)")
    assert (tmp_path / "results.md").read_text().splitlines() == [
        r"# \<b\>\*a\* \_b\_ c_d",
        "",
        "| one | two |",
        "| --- | --- |",
        r"| x\|y | \[z\](u) |",
    ]


@pytest.mark.parametrize(
    ("fused", "failure"), [(lambda x, w, b: x * w + b, "wrong result"), (lambda *_: 1 / 0, "ZeroDivision")]
)
def test_a_failing_contender_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, fused, failure):
    from fusednorm.bench.workloads import OPS

    monkeypatch.setitem(OPS, "layer_norm", replace(OPS["layer_norm"], fused=fused))
    rows = run("bench", tmp_path, *SMOKE, "ops=[layer_norm,rms_norm]", "modes=[forward]", status=1)["rows"]
    broken, sound = (row["contenders"] for row in rows)
    assert failure in broken["fused"]["failure"] and "eager" not in broken["fused"]
    assert "eager" in broken["torch"] and "eager" in sound["fused"]


def test_results_are_written_as_they_come(tmp_path, monkeypatch):
    from fusednorm.bench.workloads import OPS

    def stop(*_):
        raise SystemExit("stopped")

    monkeypatch.setitem(OPS, "rms_norm", replace(OPS["rms_norm"], fused=stop))
    assert call("bench", *SMOKE, "ops=[layer_norm,rms_norm]", f"hydra.run.dir={tmp_path}") == "stopped"
    assert [row["op"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]] == ["layer_norm"] * 2


@pytest.mark.parametrize("keeps_layout", [True, False])
def test_a_contender_is_fed_the_layout_that_it_returns(keeps_layout):
    from fusednorm.bench.shapes import SHAPES
    from fusednorm.bench.workloads import OPS, Workload

    shape = next(shape for shape in SHAPES if (shape.name, shape.kind) == ("tiny_nhwc", "groups"))
    work, contiguous = Workload(OPS["group_norm"], shape, torch.float32, torch.device("cpu"), 0), []

    def contender(x, *parameters):
        y = work.op.torch(x if keeps_layout else x.contiguous(), *parameters)
        y.register_hook(lambda dy: contiguous.extend([x.is_contiguous(), dy.is_contiguous()]))
        return y

    assert work.error(work.step(contender, "train")()) < 1e-5
    assert contiguous == [not keeps_layout] * 2


@pytest.fixture
def small_model(monkeypatch):
    from fusednorm.bench.public_models import MODELS, PublicModel

    def build(nn):
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU(), nn.Dropout(0.1)) for _ in range(2)]
        for block in blocks:
            block.__class__ = type("Block", (nn.Sequential,), {})
            block.insert(3, nn.Linear(64, 64))
        return nn.Sequential(*blocks, nn.LayerNorm(64), nn.Linear(64, 1000))

    monkeypatch.setitem(MODELS, "small", PublicModel("torch.nn", build, 256, 256, (64,), ("Block",)))
    return ["task=models", "models=[small]", "precision=32-true", "rounds=6", "device=cpu"]


def test_whole_steps_train_alike_and_are_measured(cpu, tmp_path, small_model):
    with on_kernels("rows_backward"):
        results = run("bench", tmp_path, *small_model, "setups=[torch,convert,fused,recompute,checkpointing]")
    plain, _, recomputing, fused, checkpointing = setups = list(results["rows"][0]["setups"].values())
    assert all(entry["losses"] == pytest.approx(plain["losses"], rel=1e-5) for entry in setups)
    saved = pytest.approx(2 * 256 * 64 * 4, rel=0.1)  # one tensor in each block
    assert plain["held_bytes"] - fused["held_bytes"] == saved == fused["held_bytes"] - recomputing["held_bytes"]
    assert checkpointing["held_bytes"] < recomputing["held_bytes"]
    pairs = [(row["setup"], row["peer"], row["model"]) for row in results["summary"]]
    assert ("recompute", "convert", "small") in pairs
    assert "geometric mean" in (tmp_path / "results.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("limit", [0, 5, 256, 3001])
def test_the_search_finds_the_largest_batch(limit):
    from fusednorm.bench.models import largest_fitting

    assert 0.98 * limit <= largest_fitting(lambda size: size <= limit, 256) <= limit


def test_a_setup_that_trains_to_other_losses_fails(tmp_path, small_model, monkeypatch):
    monkeypatch.setattr("fusednorm.convert", lambda model, **_: model[-1].weight.data.mul_(30))
    (row,) = run("bench", tmp_path, *small_model, "setups=[torch,convert]", status=1)["rows"]
    assert "losses differ" in row["setups"]["convert"]["failure"]


def test_each_public_model_takes_its_batch_and_has_the_blocks_that_are_checkpointed():
    from fusednorm.bench.public_models import MODELS

    for public in MODELS.values():
        pytest.importorskip(public.library)
        model, (arguments, target) = public.model(), public.batch(1, torch.device("cpu"))
        assert set(public.blocks) <= {type(module).__name__ for module in model.modules()}
        with torch.no_grad():
            assert public.loss(model(*arguments), target) > 0


def test_host_cost_is_timed_beside_torchs(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("fusednorm.bench.host.ROUNDS_FOR_EACH", 1)
    with on_kernels("rows_backward", "channels_backward"):
        rows = run("bench", tmp_path, "task=host", "rounds=1")["rows"]
    assert {("LayerNorm", "forward"), ("BatchNorm2d", "train")} <= {(row["module"], row["mode"]) for row in rows}
    assert all(row["times"][name]["median_us"] > 0 for row in rows for name in ("fused", "torch"))


def test_the_summary_counts_losses_and_leaves_out_small_inputs():
    from fusednorm.bench.speed_report import summarize

    def row(elements, torch_us):
        times = {"fused": {"eager": {"samples_us": [10] * 6}}, "torch": {"eager": {"samples_us": [torch_us] * 6}}}
        return {"op": "op", "dtype": "bf16", "mode": "train", "elements": elements, "contenders": times}

    (entry,) = summarize([row(3e6, 80), row(3e6, 5), row(100, 1000)])
    assert (entry["speedup"], entry["worst"], entry["shapes"]) == (pytest.approx(2), 0.5, 2)
    assert entry["interval"] == pytest.approx([2, 2])


def test_the_accuracy_task(tmp_path, monkeypatch):
    monkeypatch.setattr("fusednorm.bench.accuracy.OFFSETS", [0.0, 1e6])
    errors = run("bench", tmp_path, "task=accuracy")["errors"]["LayerNorm"]
    assert errors["fusednorm"][1] < 2e-6 and errors["torch"][1] > 1e-3


def test_a_kernels_rate_counts_its_passes():
    from fusednorm.bench.speed_report import gigabytes_a_second

    row = {"passes": 5, "elements": 10**6, "dtype": "bf16", "contenders": {"fused": {"graph": {"median_us": 4}}}}
    assert (gigabytes_a_second(row, "graph"), gigabytes_a_second(row, "eager")) == (2500, None)


@pytest.mark.parametrize(("name", "millions"), [("vit_base", 87), ("qwen3", 506), ("llama", 1104), ("gpt2", 124)])
def test_a_gpu_gets_the_models_at_full_size(name, millions):
    from fusednorm.bench.public_models import public_model

    pytest.importorskip((public := public_model(name, on_gpu=True)).library)
    with torch.device("meta"):
        assert round(sum(parameter.numel() for parameter in public.model().parameters()) / 1e6) == millions


@pytest.mark.parametrize("suite", ["headline", "full", "smoke"])
def test_every_suite_composes(suite):
    import hydra

    from fusednorm.bench.settings import Settings
    from fusednorm.train.settings import typed

    with hydra.initialize_config_module("fusednorm.configs", version_base="1.3"):
        settings = typed(Settings, hydra.compose("bench", [f"suite={suite}"]))
    assert {op for op, _, _ in settings.cases()} == set(settings.ops)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ops=[layernorm]", "matches none of"),
        ("task=fast", "task must be"),
        ("shapes=[8*512]", "like 8x512x576"),
        ("shapes=[8x0]", "has a 0"),
        ("shapes=[8x6_g4]", "must divide"),
    ],
)
def test_a_mistake_gets_a_short_message(tmp_path, override, message):
    assert message in call("bench", override, f"hydra.run.dir={tmp_path}")

"""The benchmark's logic. Nothing here depends on how fast anything is."""

import json
from dataclasses import replace

import pytest
import torch

from commands import call, needs_extra, run
from helpers import on_kernels

pytestmark = needs_extra
SMOKE = ["suite=smoke", "contenders=[fused,torch,liger]"]


def test_every_op_is_checked_and_timed(backend, tmp_path, capsys):
    from fusednorm.bench.workloads import OPS

    device = "auto" if backend == "triton" else "cpu"
    results = run("bench", tmp_path, *SMOKE, f"device={device}", "shapes=[tiny,tiny_nhwc]", "modes=[train]", "rounds=1")
    assert {row["op"] for row in results["rows"]} == set(OPS) and results["backend"] == backend
    for row in results["rows"]:
        assert row["contenders"]["fused"]["error"] < 2e-6
        assert all(row["contenders"][name]["eager"]["median_us"] > 0 for name in ("fused", "torch", "copy"))
    assert "x)" in capsys.readouterr().out and (tmp_path / "speedup.png").exists()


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
    from fusednorm.bench.workloads import OPS, SHAPES, Workload

    shape = next(shape for shape in SHAPES if (shape.name, shape.kind) == ("tiny_nhwc", "groups"))
    work, contiguous = Workload(OPS["group_norm"], shape, torch.float32, torch.device("cpu"), 0), []

    def contender(x, *parameters):
        y = work.op.torch(x if keeps_layout else x.contiguous(), *parameters)
        y.register_hook(lambda dy: contiguous.extend([x.is_contiguous(), dy.is_contiguous()]))
        return y

    assert work.error(work.step(contender, "train")()) < 1e-5
    assert contiguous == [not keeps_layout] * 2


def test_host_cost_is_timed_beside_torchs(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("fusednorm.bench.host.ROUNDS_FOR_EACH", 1)
    with on_kernels("rows_backward", "channels_backward"):
        rows = run("bench", tmp_path, "task=host", "rounds=1")["rows"]
    assert {("LayerNorm", "forward"), ("BatchNorm2d", "train")} <= {(row["module"], row["mode"]) for row in rows}
    assert all(row["times"][name]["median_us"] > 0 for row in rows for name in ("fused", "torch"))


def test_the_summary_counts_losses_and_leaves_out_small_inputs():
    from fusednorm.bench.speed_report import summarize

    def row(elements, torch_us):
        times = {"fused": {"eager": {"median_us": 10}}, "torch": {"eager": {"median_us": torch_us}}}
        return {"op": "op", "dtype": "bf16", "mode": "train", "elements": elements, "contenders": times}

    (entry,) = summarize([row(3e6, 80), row(3e6, 5), row(100, 1000)])
    assert (entry["speedup"], entry["worst"], entry["shapes"]) == (pytest.approx(2), 0.5, 2)


@pytest.mark.gpu
def test_sweep(triton, tmp_path):
    results = run(
        "bench",
        tmp_path,
        *SMOKE,
        "task=sweep",
        "ops=[layer_norm,var_mean]",
        "shapes=[tiny]",
        "modes=[forward]",
        "rounds=1",
    )
    assert {"forward_tile=4096", "backward_stages=2", "channel_block=32"} <= set(results["summary"])
    assert not any(row["failures"] for row in results["rows"])


def test_accuracy_and_memory_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr("fusednorm.bench.accuracy.OFFSETS", [0.0, 1e6])
    errors = run("bench", tmp_path, "task=accuracy")["errors"]["LayerNorm"]
    assert errors["fusednorm"][1] < 2e-6 and errors["torch"][1] > 1e-3
    resnet, _, transformer, _, unet, _ = run("bench", tmp_path, "task=memory")["rows"]
    assert all(row["fused_bytes"] == pytest.approx(row["torch_bytes"], rel=0.01) for row in (resnet, transformer))
    assert unet["fused_bytes"] == pytest.approx(unet["torch_bytes"] * 2 / 3, rel=0.01)


@pytest.mark.parametrize("suite", ["headline", "full", "smoke"])
def test_every_suite_composes(suite):
    import hydra

    from fusednorm.bench.settings import Settings
    from fusednorm.train.settings import typed

    with hydra.initialize_config_module("fusednorm.configs", version_base="1.3"):
        settings = typed(Settings, hydra.compose("bench", [f"suite={suite}"]))
    assert {op for op, _, _ in settings.cases()} == set(settings.ops)


@pytest.mark.parametrize(
    ("override", "message"), [("ops=[layernorm]", "matches none of"), ("task=fast", "task must be")]
)
def test_a_mistake_gets_a_short_message(tmp_path, override, message):
    assert message in call("bench", override, f"hydra.run.dir={tmp_path}")

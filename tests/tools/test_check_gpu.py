import json
import sys

import pytest
import torch

from commands import needs_extra

pytestmark = needs_extra


@pytest.fixture
def check_gpu():
    from fusednorm.bench import check_gpu

    return check_gpu


def test_a_step_that_fails_or_overruns_is_reported_and_the_rest_go_on(check_gpu, tmp_path, monkeypatch):
    scripts = {
        "parity": "print('so far ```'); import time; time.sleep(60)",
        "speed": "raise SystemExit(3)",
        "gpt2": "print('1%\\r100%')",
    }
    monkeypatch.setattr(check_gpu, "STEP_SECONDS", 2)
    monkeypatch.setattr(check_gpu, "_command", lambda name, *_: [sys.executable, "-S", "-u", "-c", scripts[name]])
    for names, status in (["parity", "speed"], 1), (["gpt2"], 0):
        with pytest.raises(SystemExit) as stop:
            check_gpu.main(["--rehearse", "--folder", str(tmp_path), *names])
        assert stop.value.code == status
    report = (tmp_path / "report.md").read_text()
    outcomes = {
        cells[1]: cells[3] for line in report.splitlines() if len(cells := line.replace("| ", "|").split("|")) == 7
    }
    assert [outcomes[f"{name} "].strip() for name in (*scripts, "tune")] == [
        "STOPPED after 2 s",
        "FAILED with status 3",
        "passed",
        "not run",
    ]
    assert report.startswith("# A rehearsal with no GPU")
    assert "````\nso far ```\n````" in report and "```\n100%\n```" in report
    assert json.loads((tmp_path / "gpt2.json").read_text())["outcome"] == "passed"


def test_with_no_step_named_it_stops_when_the_time_is_up(check_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(check_gpu, "ALL_SECONDS", 3)
    monkeypatch.setattr(check_gpu, "FEWEST_SECONDS", 0.1)
    scripts = {"parity": "", "graphs": "import time; time.sleep(60)"}
    monkeypatch.setattr(check_gpu, "_command", lambda name, *_: [sys.executable, "-S", "-c", scripts[name]])
    with pytest.raises(SystemExit) as stop:
        check_gpu.main(["--rehearse", "--folder", str(tmp_path)])
    assert stop.value.code == 0 and "STEPS='graphs headline " in capsys.readouterr().out


@pytest.mark.parametrize("rehearse", [False, True])
def test_every_steps_settings_are_valid(check_gpu, tmp_path, rehearse, monkeypatch):
    import hydra

    monkeypatch.setattr(torch.cuda, "is_available", lambda: not rehearse)

    from fusednorm.bench.settings import Settings as Bench
    from fusednorm.train.settings import Settings as Train
    from fusednorm.train.settings import typed

    with hydra.initialize_config_module("fusednorm.configs", version_base="1.3"):
        for name, step in check_gpu.STEPS.items():
            if step.program != "pytest":
                overrides = [word for word in check_gpu._command(name, tmp_path, rehearse, []) if "=" in word]
                settings = typed(Bench if step.program == "bench" else Train, hydra.compose(step.program, overrides))
                assert settings.cases() if step.program == "bench" else settings.trainer.max_steps <= 30


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_with_no_gpu_it_says_so(check_gpu):
    with pytest.raises(SystemExit, match="needs a GPU"):
        check_gpu.main([])

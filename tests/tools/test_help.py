from pathlib import Path

import pytest

import fusednorm
from commands import call, needs_extra

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("command", ["train", "bench"])
def test_the_version_is_fusednorms(capsys, command):
    assert call(command, "--version") == 0 and capsys.readouterr().out == f"fusednorm {fusednorm.__version__}\n"


def keys_in(values, prefix):
    for key, value in values.items():
        if key not in ("defaults", "hydra"):
            yield from keys_in(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


@needs_extra
@pytest.mark.parametrize(("command", "groups"), [("train", ["model", "data", "norm", "trainer"]), ("bench", [])])
def test_help_describes_every_key(capsys, command, groups):
    import yaml

    assert call(command, "--help") == 0
    lines = capsys.readouterr().out.splitlines()
    files = {CONFIGS / f"{command}.yaml": ""} | {p: f"{g}." for g in groups for p in (CONFIGS / g).glob("*.yaml")}
    for path, prefix in files.items():
        for key in keys_in(yaml.safe_load(path.read_text()), prefix):
            assert any(line.startswith(f"{key}=") and len(line.split()) > 1 for line in lines), key


@needs_extra
def test_help_lists_the_values(capsys):
    from fusednorm.bench import main, settings

    call("bench", "--help"), call("train", "--help")
    text = capsys.readouterr().out
    assert all(name in text for name in (*main.TASKS, *settings.OPS, *settings.MODELS, *settings.SETUPS))
    assert "gpt2=4×1024×768" in text and "experiment: digits, gpt, gpt2, gpu, offset, resnet50" in text

import json
import math
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch

from commands import SHORT, call, log, needs_extra, run, train, weights

pytestmark = needs_extra
ON_TEXT = ["experiment=gpt", "data=text", "data.path=book.txt", "norm=fused", "trainer.max_steps=2"]
CHECKPOINT = Path("run/fused/seed0/last.ckpt")


@pytest.mark.parametrize(("stopped_norm", "stopped_step"), [("fused", 3), ("torch", 4)])
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, stopped_norm, stopped_step):
    from fusednorm.train.fit import Task

    whole, broken, resumed = (tmp_path / name for name in ("whole", "broken", "resumed"))
    train(whole)
    training_step, steps = Task.training_step, []

    def watched(self, *arguments):
        steps.append(self.global_step)
        if not resumed.exists() and self.label.startswith(stopped_norm) and self.global_step == stopped_step:
            raise SystemExit("interrupted")
        return training_step(self, *arguments)

    monkeypatch.setattr(Task, "training_step", watched)
    assert call("train", *SHORT, f"hydra.run.dir={broken}") == "interrupted"
    assert "optimizer.lr was" in call("train", *SHORT, f"resume={broken}", "optimizer.lr=1", f"hydra.run.dir={resumed}")
    steps.clear()
    run("train", resumed, f"resume={broken}")
    assert steps == [*([2, 3, 4, 5, *range(6)] if stopped_norm == "fused" else [4, 5]), *range(6)]
    for norm in "fused", "torch", "control":
        assert log(resumed, norm) == log(whole, norm)
        torch.testing.assert_close(weights(resumed, norm), weights(whole, norm), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "target", "name"), [("fused", "torch", "last.ckpt"), ("torch", "fused", "weights.pt")]
)
def test_a_checkpoint_loads_into_the_other_norm(tmp_path, source, target, name):
    first, second = tmp_path / "first", tmp_path / "second"
    before = train(first, "experiment=gpt", f"norm={source}")
    after = train(
        second, "experiment=gpt", f"norm={target}", f"init_from={first}/{source}/seed0/{name}", "optimizer.lr=0"
    )
    assert after[target]["val_loss"] == pytest.approx(before[source]["val_loss"], abs=1e-5) and source not in after


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "book.txt").write_text("A text to learn from, line by line.\n" * 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(folder / "run", *ON_TEXT)
    return folder


@pytest.fixture
def workspace(finished, tmp_path, monkeypatch):
    """A copy of a finished run, as if it had been made in the working directory."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    settings = tmp_path / "run" / "settings.json"
    settings.write_text(settings.read_text().replace(str(finished), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(*overrides):
    return call("train", "resume=run", "hydra.run.dir=resumed", *overrides)


def interrupt_at(monkeypatch, step, interrupt):
    from fusednorm.train.fit import Task

    training_step = Task.training_step
    monkeypatch.setattr(
        Task,
        "training_step",
        lambda self, *rest: interrupt() if self.global_step == step else training_step(self, *rest),
    )


def test_sigterm_exits_non_zero_with_a_command_that_resumes(tmp_path, capsys):
    folder, handler = tmp_path / "a run, (1)", signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 3, lambda: signal.raise_signal(signal.SIGTERM))
        assert call("train", *SHORT, "norm=fused", f"hydra.run.dir='{folder}'") == 143
    assert signal.getsignal(signal.SIGTERM) is handler
    _, *arguments = shlex.split(capsys.readouterr().err.partition("To continue: ")[2])
    run("train", tmp_path / "resumed", *arguments)
    assert len(log(tmp_path / "resumed")) == 6


def test_a_reused_folder_lends_no_checkpoint_to_the_new_run(workspace):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 0, lambda: signal.raise_signal(signal.SIGTERM))
        assert call("train", *SHORT, *ON_TEXT, "optimizer.lr=0.0001", "hydra.run.dir=run") == 143
    shutil.copytree("run/earlier1/fused", "run/fused", dirs_exist_ok=True)  # release 0.3 left it there
    assert CHECKPOINT.exists() and not Path("run/results.json").exists()
    assert resume() == 0
    train(workspace / "unbroken", *ON_TEXT, "optimizer.lr=0.0001")
    assert log(workspace / "resumed") == log(workspace / "unbroken") != log(workspace / "run")


def test_resuming_from_elsewhere_and_after_the_data_moved(workspace, monkeypatch):
    monkeypatch.chdir("run")
    assert call("train", "resume=.", "hydra.run.dir=../second") == 0
    (workspace / "book.txt").rename("moved.txt")
    assert "book.txt is missing" in call("train", "resume=../second", "hydra.run.dir=../third")
    assert call("train", "resume=../second", "data.path=moved.txt", "hydra.run.dir=../third") == 0
    assert log(workspace / "third") == log(workspace / "run")


def test_changed_data_is_noticed(workspace):
    Path("book.txt").write_text(Path("book.txt").read_text().replace("learn", "lEarn", 1))
    assert "book.txt has changed" in resume()


@pytest.mark.parametrize("repeated", ["batch_size=8", "experiment=gpt", "data.path=book.txt", "model.layers=2"])
def test_a_setting_may_be_repeated(workspace, repeated):
    assert resume(repeated) == 0


@pytest.mark.parametrize(
    "changed", ["batch_size=128", "model.layers=3", "norm=both", "experiment=offset", "model.colour=1"]
)
def test_a_changed_setting_is_named(workspace, changed):
    assert resume(changed).endswith(f"drop {changed}")


def with_another_seed(path):
    stored = torch.load(path)
    stored["fusednorm"]["fit"] = ["fused", 5]
    torch.save(stored, path)


@pytest.mark.parametrize(
    ("path", "spoil"),
    [
        (CHECKPOINT, lambda path: os.truncate(path, path.stat().st_size // 2)),
        (CHECKPOINT, lambda path: path.write_text("")),
        (CHECKPOINT, lambda path: torch.save(torch.ones(2), path)),
        (CHECKPOINT, lambda path: torch.save({"state_dict": {}}, path)),
        (CHECKPOINT, with_another_seed),
        (Path("run/settings.json"), lambda path: os.truncate(path, 40)),
        (Path("run/settings.json"), lambda path: path.write_text("[1]")),
        (Path("run/settings.json"), lambda path: path.write_text("{}")),
    ],
)
def test_a_damaged_or_wrong_file_is_named(workspace, path, spoil):
    spoil(path)
    assert str(path) in resume()
    if path == CHECKPOINT and spoil is not with_another_seed:
        assert str(path) in call("train", *SHORT, f"init_from={path}", "hydra.run.dir=new")


def test_a_run_interrupted_under_release_0_1_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "run_0_1"
    results = run("train", tmp_path, f"resume={stored}")
    assert len(log(tmp_path)) == results["settings"]["trainer"]["max_steps"] == 4
    assert [float(row["train_loss"]) for row in log(tmp_path)[:2]] == torch.load(stored / "fused/seed0/last.ckpt")[
        "fusednorm"
    ]["history"]["train_loss"]
    assert json.loads((tmp_path / "settings.json").read_text())["model"]["width"] == 2


@pytest.mark.parametrize(
    ("folder", "one_liners"),
    [
        ("run_with_one_liners", ["convert", "backend", "recompute"]),
        *((f"run_0_{n}", ["convert", "recompute"]) for n in (2, 3)),
    ],
)
def test_a_finished_run_of_an_earlier_release_opens_whole(tmp_path, folder, one_liners):
    stored = Path(__file__).parents[1] / "stored" / folder
    before, results = json.loads((stored / "results.json").read_text()), run("train", tmp_path, f"resume={stored}")
    assert results["settings"]["one_liners"] == one_liners
    assert all(results[norm]["val_loss"] == before[norm]["val_loss"] for norm in ("fused", "torch"))


def store(**changes):
    path = Path("run/settings.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


TIMM = {"_target_": "fusednorm.train.libraries.from_timm", "name": "x", "pretrained": False, "size": 8, "classes": 2}


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"_target_": "os.mkdir", "path": "called"}, "model._target_=os.mkdir"),
        (TIMM | {"act": {"_target_": "os.mkdir", "path": "called"}}, "model.act._target_=os.mkdir"),
        (TIMM | {"layers": [{"_target_": "os.mkdir", "path": "called"}]}, "model.layers=[{_target_:os.mkdir"),
        (TIMM | {"act": "${oc.create:{_target_:os.mkdir,path:called}}"}, "model.act="),
        (TIMM | {"trust_remote_code": True}, "model.trust_remote_code=true"),
        (TIMM | {"name": "${oc.create:{_target_:os.mkdir,path:called}}"}, "cannot hold"),
    ],
)
def test_code_that_only_the_folder_names_is_not_run(workspace, model, named):
    store(model=model)
    assert named in resume() and not Path("called").exists()


def test_every_setting_survives(workspace):
    from fusednorm.train.resume import stored_run

    Path("${book}.txt").write_bytes(Path("book.txt").read_bytes())
    Path("own.py").write_text("import torch\ndef build(**_): return torch.nn.Embedding(256, 256)")
    model = ["model=custom", "model._target_=own.build", "+model.limit=inf", "+model.names={0:cat}"]
    train_arguments = [*ON_TEXT, r"data.path='\${book}.txt'", "verdict.tolerance=inf", "norm=torch", *model]
    run("train", workspace / "run", *train_arguments)
    settings, _ = stored_run({"resume": "run", "model": {"_target_": "own.build"}, "optimizer": {"lr": None}}, [])
    assert settings.verdict.tolerance == settings.model["limit"] == math.inf and settings.model["names"] == {0: "cat"}
    assert resume("model._target_=own.build") == 0


def test_an_infinite_limit_that_release_0_1_stored_as_null(workspace):
    store(verdict={"tolerance": None, "spreads": 2.0, "floor": 0.01, "allow_better": False})
    assert resume() == 0
    assert json.loads(Path("resumed/settings.json").read_text())["verdict"]["tolerance"] == math.inf


def test_a_second_run_in_a_folder_puts_the_first_aside(tmp_path):
    first = train(folder := tmp_path / "run", "norm=fused")
    stored = (folder / "fused/seed0/last.ckpt").read_bytes()
    for _ in range(2):
        train(folder, "norm=fused", "trainer.max_steps=2")
    assert (folder / "earlier1/fused/seed0/last.ckpt").read_bytes() == stored and (folder / "earlier2").is_dir()
    assert (
        run("train", tmp_path / "again", f"resume={folder}/earlier1")["fused"]["val_loss"] == first["fused"]["val_loss"]
    )
    own = f"init_from={folder}/fused/seed0/last.ckpt"
    assert "another hydra.run.dir" in call("train", *SHORT, own, f"hydra.run.dir={folder}")

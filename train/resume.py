"""Carries an interrupted run's settings and checkpoints into a new run folder."""

import json
import math
import shlex
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from . import checkpoints
from .experiment import Experiment
from .records import write_exactly
from .settings import Settings, UsageError, briefly, literal, typed

SETTINGS_FILE, RESULTS = "settings.json", ("results.json", "results.md", "report.png")
# Files may move. Their digests tell whether they are still the same.
PATHS = ("data.path", "init_from")
SHIPPED = [f"fusednorm.train.libraries.from_{library}" for library in ("timm", "torchvision", "huggingface")]
Checkpoints = dict[tuple[str, int], Path]  # by norm and seed


@dataclass
class Run:
    """Stored with the settings, under "run". A folder from before that has the defaults."""

    id: str | None = None  # also in each checkpoint, since a reused folder may hold an earlier run's
    directory: str = "."  # that relative paths start from
    overrides: list[str] = field(default_factory=list)
    digests: dict[str, str | None] = field(default_factory=dict)


def new_run(overrides: list[str]) -> Run:
    return Run(uuid.uuid4().hex, str(Path.cwd()), overrides)


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _has_a_target(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or _has_a_target(list(value.values()))
    return isinstance(value, list) and any(map(_has_a_target, value))


def _naming_code(model: dict[str, Any]) -> dict[str, Any]:
    """The settings that could make a run call code other than ours. In an option of a library, any text could."""
    found: dict[str, Any] = {}
    for key, value in _flat(model, "model."):
        is_option = key not in ("model._target_", "model.name") and not str(value).startswith("data.")
        is_text = isinstance(value, str) or (isinstance(value, list) and any(isinstance(item, str) for item in value))
        if key == "model._target_":
            names_code = value not in SHIPPED
        else:
            names_code = model.get("_target_") in SHIPPED and is_option and is_text
            names_code |= key.endswith(("._target_", "trust_remote_code")) or _has_a_target(value)
        found |= {key: value} if names_code else {}
    return found


def _as_override(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    return value if isinstance(value, str) and value.replace(".", "_").isidentifier() else json.dumps(value)


def to_repeat(model: dict[str, Any]) -> list[str]:
    return [f"{key}={_as_override(value)}" for key, value in _naming_code(model).items()]


def _refuse_unvouched_code(model: dict[str, Any], given: dict[str, Any]) -> None:
    now = dict(_flat(given))
    if any(key not in now or now[key] != value for key, value in _naming_code(model).items()):
        raise UsageError(
            f"resume runs no code that only the run's folder names. To allow it, add: {shlex.join(to_repeat(model))}"
        )


def _with_pairs(value: Any) -> Any:
    """JSON would turn the keys of a mapping into text."""
    if isinstance(value, list):
        return list(map(_with_pairs, value))
    if not isinstance(value, dict):
        return value
    pairs = [(key, _with_pairs(item)) for key, item in value.items()]
    return dict(pairs) if all(isinstance(key, str) for key in value) else {"_pairs_": pairs}


def _refuse_changes(stored: Settings, run: Run, given: dict[str, Any], overrides: list[str]) -> None:
    """An override may repeat what the run was given, or what it came to."""
    before, now = dict(_flat(asdict(stored))), dict(_flat(given))
    now["optimizer.lr"] = before["optimizer.lr"] if now["optimizer.lr"] is None else now["optimizer.lr"]
    for override in overrides:
        scope = "" if _key(override) == "experiment" else f"{_key(override)}."
        for key, value in now.items() if override not in run.overrides else ():
            if f"{key}.".startswith(scope) and key not in ("resume", *PATHS) and before.get(key) != value:
                raise UsageError(
                    f"resume keeps a run's settings, but {key} was {before.get(key)}, not {value}; drop {override}"
                )


def _located(stored: str | None, given: str | None, run: Run) -> str | None:
    """A new path if one is given; else the stored one, from where the run began or, failing that, from here."""
    if given not in (None, stored) or stored is None:
        return given and str(Path(given).expanduser().absolute())
    from_start, from_here = Path(run.directory, Path(stored).expanduser()), Path(stored).expanduser()
    return str((from_here if from_here.exists() and not from_start.exists() else from_start).absolute())


def stored_run(given: dict[str, Any], overrides: list[str]) -> tuple[Settings, Run]:
    """The settings of the run in the folder that `resume` names."""
    path = Path(str(given["resume"])).expanduser() / SETTINGS_FILE
    if not path.is_file():
        raise UsageError(f"resume: {given['resume']} is not the folder of a run, as it has no {SETTINGS_FILE}")
    try:
        values = literal(dict(json.loads(path.read_bytes(), object_hook=lambda d: dict(d.get("_pairs_", d)))))
        # Release 0.1 stored an infinite limit as null.
        values["verdict"] = {key: math.inf if v is None else v for key, v in dict(values.get("verdict", {})).items()}
        run = typed(Run, values.pop("run", {}))
        settings = typed(Settings, values)
    except (OSError, TypeError, ValueError, UsageError) as error:
        raise UsageError(f"resume: {path} is damaged, or is not a run's: {briefly(error)}") from None
    _refuse_changes(settings, run, given, overrides)
    _refuse_unvouched_code(settings.model, given)
    moved = {key: str(value) for key, value in _flat(given) if key in map(_key, overrides) and value is not None}
    data = dict(settings.data)
    if "path" in data:
        data["path"] = _located(data["path"], moved.get("data.path"), run)
    init_from = _located(settings.init_from, moved.get("init_from"), run)
    return replace(settings, data=data, init_from=init_from, resume=str(given["resume"])), run


def _checkpoint_name(norm: str, seed: int) -> Path:
    return Path(norm, f"seed{seed}", "last.ckpt")


def own_checkpoints(experiment: Experiment, run: Run) -> Checkpoints:
    """Those that the resumed run wrote. Raises if the run cannot go on as it began."""
    settings, found = experiment.settings, Checkpoints()
    if not settings.resume:
        return found
    for setting, digest in experiment.digests().items():
        if run.digests.get(setting, digest) != digest:
            source = settings.init_from if setting == "init_from" else settings.data.get("path") or "the bundled text"
            raise UsageError(f"resume: {source} has changed since the run began; restore it, or start a new run")
    for norm, seed in settings.fits():
        if not (path := Path(settings.resume).expanduser() / _checkpoint_name(norm, seed)).exists():
            continue
        stored = checkpoints.read(path, "resume")
        if not isinstance(ours := stored.get("fusednorm"), dict):
            raise UsageError(f"resume: {path} was not written by fusednorm-train")
        if ours.get("run") != run.id:
            print(f"{path} is another run's, so {norm} with seed {seed} starts from its first step")
            continue
        if ours.get("fit", [norm, seed]) != [norm, seed]:
            raise UsageError(f"resume: {path} belongs to another norm or seed: {ours['fit']}")
        checkpoints.load_weights(experiment.model(norm, seed), stored, path, "resume")
        found[norm, seed] = path
    return found


def _put_aside(settings: Settings, folder: Path) -> None:
    """Moves the run that the folder holds into one of its own, from which it can be resumed."""
    sides = {checkpoint.parents[1] for checkpoint in folder.glob("*/seed*/last.ckpt")}
    if not sides or (settings.resume and Path(settings.resume).expanduser().samefile(folder)):
        return
    source = settings.init_from
    if source and any(Path(source).expanduser().resolve().is_relative_to(side.resolve()) for side in sides):
        raise UsageError(f"this run would take the place of init_from={source}; choose another hydra.run.dir")
    aside = next(path for number in count(1) if not (path := folder / f"earlier{number}").exists())
    aside.mkdir()
    for path in *sides, *(folder / name for name in (SETTINGS_FILE, *RESULTS)):
        if path.exists():
            path.rename(aside / path.name)
    print(f"{folder} held another run, which is now in {aside}")


def start_folder(experiment: Experiment, run: Run, resumed: Checkpoints, folder: Path) -> None:
    _put_aside(experiment.settings, folder)
    for (norm, seed), checkpoint in resumed.items():
        copy = folder / _checkpoint_name(norm, seed)
        if not (copy.exists() and copy.samefile(checkpoint)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint, draft := copy.with_suffix(".tmp"))
            draft.replace(copy)
    for name in RESULTS:  # or they would stand beside settings that did not make them
        (folder / name).unlink(missing_ok=True)
    record = asdict(replace(run, digests=experiment.digests()))
    write_exactly(folder / SETTINGS_FILE, _with_pairs(asdict(experiment.settings) | {"run": record}))

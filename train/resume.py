"""Carries an interrupted run's settings and checkpoints into a new run folder."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .records import write_json
from .settings import Settings, UsageError, typed

SETTINGS_FILE = "settings.json"


def _differences(stored: Any, given: Any, key: str = "") -> list[str]:
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return [] if stored == given else [f"{key.lstrip('.')} was {stored}, not {given}"]
    return [line for name in stored for line in _differences(stored[name], given.get(name), f"{key}.{name}")]


def stored_settings(given: Settings, has_other_overrides: bool) -> Settings:
    """The settings of the run in `given.resume`. Other overrides must repeat them."""
    path = Path(given.resume or "").expanduser() / SETTINGS_FILE
    if not path.is_file():
        raise UsageError(f"resume: {given.resume} is not the folder of a run, as it has no {SETTINGS_FILE}")
    stored = replace(typed(Settings, json.loads(path.read_text())), resume=given.resume)
    if has_other_overrides and (changed := _differences(asdict(stored), asdict(given))):
        raise UsageError(f"resume keeps a run's settings, but {changed[0]}; give resume=FOLDER alone")
    return stored


def start_folder(settings: Settings, folder: Path) -> None:
    if settings.resume and not (source := Path(settings.resume).expanduser()).samefile(folder):
        for checkpoint in source.glob("*/seed*/last.ckpt"):
            copy = folder / checkpoint.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint, copy)
    write_json(folder / SETTINGS_FILE, asdict(settings))

"""The keys in `--help`, described by the comments of the config files."""

import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

_KEY = re.compile(r"( *)(\w+): *(.*?) *(?:# (.*))?")


def _described(file: Traversable, prefix: str) -> Iterator[tuple[str, str]]:
    """`key=default`, and its comment."""
    section = ""
    for line in file.read_text(encoding="utf-8").partition("\nhydra:")[0].splitlines():
        if found := _KEY.fullmatch(line):
            indent, key, default, comment = found.groups()
            if not indent:
                section = "" if default else f"{key}."
            if default and comment:
                yield f"{prefix}{section}{key}={default}", comment


def keys(command: str, groups: tuple[str, ...]) -> str:
    folder = files("fusednorm.configs")
    sections = {"Keys (key=value)": list(_described(folder / f"{command}.yaml", ""))}
    for group in groups:
        for file in sorted((folder / group).iterdir(), key=lambda file: file.name):
            if file.name.endswith(".yaml") and (described := list(_described(file, f"{group}."))):
                sections[f"With {group}={file.name.removesuffix('.yaml')}"] = described
    return "\n\n".join(
        "\n".join([f"== {title} ==", *(f"{setting:34} {comment}" for setting, comment in described)])
        for title, described in sections.items()
    )

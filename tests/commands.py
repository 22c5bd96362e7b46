"""Runs the console commands in this process, which spares each test the imports."""

import json
import sys
from unittest import mock

import pytest

from fusednorm import commands

needs_extra = pytest.mark.skipif(bool(commands.missing_modules()), reason="needs the train extra")


def call(command, *arguments):
    """The exit status: 0, 1, or a message."""
    with mock.patch.object(sys, "argv", [f"fusednorm-{command}", *map(str, arguments)]):
        try:
            getattr(commands, command)()
        except SystemExit as stop:
            return stop.code or 0
    return 0


def run(command, folder, *arguments, status=0):
    assert call(command, f"hydra.run.dir={folder}", *arguments) == status
    return json.loads((folder / "results.json").read_text())

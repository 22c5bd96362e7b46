"""Runs the console commands in this process, which spares each test the imports."""

import csv
import json
import sys
from unittest import mock

import pytest
import torch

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


SHORT = ["trainer.max_steps=6", "trainer.eval_every=2", "timing.steps=2", "timing.warmup_steps=1", "model.width=8"]
SHORT += ["batch_size=8", "trainer.accelerator=cpu", "experiment=digits"]


def train(folder, *arguments, status=0):
    return run("train", folder, *SHORT, *arguments, status=status)


def log(folder, norm="fused", seed=0):
    with (folder / norm / f"seed{seed}" / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def weights(folder, norm):
    return torch.load(folder / norm / "seed0" / "last.ckpt")["state_dict"]

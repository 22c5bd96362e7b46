"""fusednorm-bench: runs one task and leaves its results in Hydra's run folder."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from fusednorm.tables import Page
from fusednorm.train import records
from fusednorm.train.command import backend_for, run_command
from fusednorm.train.help import keys
from fusednorm.train.settings import typed

from . import accuracy, coverage, host, models, speed, tuning
from .public_models import MODELS
from .settings import SETUPS, Settings
from .shapes import SHAPES, dimensions
from .workloads import OPS

TASKS = {
    "speed": speed.run,
    "models": models.run,
    "host": host.run,
    "tune": tuning.tune,
    "accuracy": accuracy.run,
    "coverage": coverage.run,
}


def _job(config: DictConfig, folder: Path) -> bool:
    settings = typed(Settings, config)
    on_gpu = settings.torch_device().type == "cuda"
    results: dict[str, Any] = records.environment(on_gpu) | {
        "backend": backend_for(on_gpu),
        "on_gpu": on_gpu,
        "settings": asdict(settings),
    }
    title = f"{results['hardware']['device']}, back end: {records.backend_label(results['backend'], on_gpu)}"
    if results["backend"] == "cpu":
        title += f", {'with' if results['hardware']['asks_for_huge_pages'] else 'without'} the request for huge pages"
    passed = TASKS[settings.task](settings, results, Page(folder, title))
    records.write_json(folder / "results.json", results)
    print(f"\nResults are in {folder}")
    return passed


def _help() -> str:
    device = torch.device("cpu")
    shapes = [f"{shape.name}={dimensions(shape.on(device))}" for shape in SHAPES if not shape.name.startswith("tiny")]
    choices = {
        "ops": OPS,
        "shapes, with their sizes on a CPU": ["tiny", "tiny_nchw", "tiny_nhwc", *shapes],
        "models": MODELS,
        "setups": SETUPS,
    }
    lists = (f"== {key} ==\n{textwrap.fill(', '.join(names), 110)}" for key, names in choices.items())
    return "\n\n".join([keys("bench", ()), *lists])


def main() -> None:
    run_command("bench", _job, _help)


if __name__ == "__main__":
    main()

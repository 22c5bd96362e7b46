"""fusednorm-bench: runs one task and leaves its results in Hydra's run folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from fusednorm.train import records
from fusednorm.train.command import backend_for, run_command
from fusednorm.train.settings import typed
from fusednorm.train.tables import Page

from . import accuracy, coverage, host, memory, models, speed, sweep
from .public_models import MODELS
from .settings import Settings

TASKS = {
    "speed": speed.run,
    "models": models.run,
    "host": host.run,
    "sweep": sweep.run,
    "accuracy": accuracy.run,
    "memory": memory.run,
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


def main() -> None:
    run_command("bench", _job)


if __name__ == "__main__":
    main()

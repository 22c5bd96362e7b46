"""fusednorm-train: trains once with each norm and seed, measures, judges and reports."""

import gc
import json
import logging
import os
import warnings
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.utilities.warnings import PossibleUserWarning
from omegaconf import DictConfig

from . import measure, records, report, resume
from .command import run_command
from .experiment import Experiment
from .fit import History, fit
from .settings import Settings, UsageError, typed
from .verdict import judge


def _quiet_lightning() -> None:
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*(LeafSpec|dirpath has changed|exists and is not empty)")


def run(experiment: Experiment, folder: Path) -> bool:
    """Run the whole comparison in this process, as one rank of however many. Returns the verdict."""
    _quiet_lightning()
    settings = experiment.settings
    histories: dict[str, list[History]] = {norm: [] for norm in settings.norm.names}
    for seed in settings.seeds:
        for norm in settings.norm.names:
            history, trainer = fit(experiment, norm, seed, folder)
            histories[norm].append(history)
            device, rank = trainer.strategy.root_device, trainer.global_rank
            del trainer
            gc.collect()  # what one fit holds must not count towards the next one's peak memory
    measured = measure.time_steps(experiment, device, rank)
    error = measure.gradient_error(experiment, device) if len(histories) == 2 else None
    verdict = judge(histories, error, settings.verdict)
    if rank == 0:
        results = report.summarize(experiment, histories, measured, verdict)
        records.write_json(folder / "results.json", results)
        report.draw(results, histories, folder / "report.png")
        report.print_table(results, folder)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return verdict["passed"]


def _run_rank(local_rank: int, settings: Settings, folder: Path, port: int, threads: int) -> None:
    os.environ["LOCAL_RANK"] = str(local_rank)  # tells Lightning that the processes exist already
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(port))
    torch.set_num_threads(threads)
    run(Experiment(settings), folder)


def launch(settings: Settings, folder: Path) -> bool:
    experiment, trainer = Experiment(settings), settings.trainer
    has_launcher = "LOCAL_RANK" in os.environ or "SLURM_NTASKS" in os.environ
    if trainer.num_nodes > 1 and not has_launcher:
        raise UsageError("trainer.num_nodes above 1 needs a launcher on each node, such as torchrun or srun")
    if int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0) == 0:
        resume.start_folder(settings, folder)
    if experiment.ranks == 1 or has_launcher:
        return run(experiment, folder)
    # Lightning's own launcher runs the command line again, which would repeat a whole sweep in each rank.
    threads = max(1, torch.get_num_threads() // trainer.devices)
    torch.multiprocessing.spawn(_run_rank, (settings, folder, find_free_network_port(), threads), trainer.devices)
    return json.loads((folder / "results.json").read_text())["verdict"]["passed"]


def _job(config: DictConfig, folder: Path) -> bool:
    settings = typed(Settings, config)
    if settings.resume:
        settings = resume.stored_settings(settings, len(HydraConfig.get().overrides.task) > 1)
    return launch(settings, folder)


def main() -> None:
    run_command("train", _job)


if __name__ == "__main__":
    main()

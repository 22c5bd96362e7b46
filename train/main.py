"""fusednorm-train: trains once with each norm and seed, measures, judges and reports."""

import gc
import json
import logging
import os
import signal
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

import torch
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig, OmegaConf

from . import measure, plot, records, report, resume, stopping
from .command import run_command
from .experiment import Experiment
from .fit import History, fit
from .gradients import gradient_gap
from .help import keys
from .resume import Checkpoints
from .settings import CONTROL, Settings, UsageError, typed
from .verdict import FAILED, judge

BATCH_STEP = 16


def _quiet_lightning() -> None:
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*(LeafSpec|dirpath has changed|exists and is not empty)")


def run(experiment: Experiment, folder: Path, run_id: str | None, resumed: Checkpoints) -> bool:
    """Run the whole comparison in this process, as one rank of however many. Returns whether no check failed."""
    _quiet_lightning()
    settings = experiment.settings
    histories: dict[str, list[History]] = defaultdict(list)
    for norm, seed in settings.fits():
        history, trainer = fit(experiment, norm, seed, folder, run_id, resumed.get((norm, seed)))
        histories[norm].append(history)
        device, rank = trainer.strategy.root_device, trainer.global_rank
        del trainer
        gc.collect()  # what one fit holds must not count towards the next one's peak memory
    control = histories.pop(CONTROL, [None])[0]
    measured = measure.time_steps(experiment, device, rank)
    gradients = gradient_gap(experiment, device) if len(histories) == 2 else None
    verdict = judge(histories, control, gradients, settings.verdict)
    if rank == 0:
        results = report.summarize(experiment, histories, control, measured, verdict)
        records.write_json(folder / "results.json", results)
        plot.draw(results, histories, control, folder / "report.png")
        report.show_and_save(results, folder)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return verdict["outcome"] != FAILED


def _run_rank(
    local_rank: int, settings: Settings, folder: Path, run_id: str | None, resumed: Checkpoints, port: int, threads: int
) -> None:
    os.environ["LOCAL_RANK"] = str(local_rank)  # tells Lightning that the processes exist already
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(port))
    torch.set_num_threads(threads)
    with stopping.saying_how_to_resume(folder, [], speaks=False):
        run(Experiment(settings), folder, run_id, resumed)


def _spawn(settings: Settings, folder: Path, run_id: str | None, resumed: Checkpoints) -> bool:
    # Lightning's own launcher runs the command line again, which would repeat a whole sweep in each rank.
    devices = settings.trainer.devices
    arguments = (
        settings,
        folder,
        run_id,
        resumed,
        find_free_network_port(),
        max(1, torch.get_num_threads() // devices),
    )
    ranks = torch.multiprocessing.spawn(_run_rank, arguments, devices, join=False)
    try:
        while not ranks.join():
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code in (stopping.TERMINATED, -signal.SIGTERM):
            raise SIGTERMException from None
        raise
    finally:
        for process in ranks.processes:
            process.kill()
    return json.loads((folder / "results.json").read_text())["verdict"]["outcome"] != FAILED


def _has_a_launcher(settings: Settings) -> bool:
    """Raises if it started another number of processes than the settings need."""
    ranks = settings.trainer.devices * settings.trainer.num_nodes
    if "LOCAL_RANK" in os.environ:
        started, advice = int(os.environ.get("WORLD_SIZE", ranks)), "torchrun's --nproc-per-node and --nnodes"
    elif SLURMEnvironment.detect() and ranks > 1:
        started, advice = int(os.environ["SLURM_NTASKS"]), "SLURM's --ntasks-per-node and --nodes, and use srun"
    elif settings.trainer.num_nodes > 1:
        raise UsageError("trainer.num_nodes above 1 needs a launcher on each node, such as torchrun or srun")
    else:
        return False
    if started != ranks:
        raise UsageError(
            f"trainer.devices and trainer.num_nodes come to {ranks} processes, but the launcher started {started}; "
            f"make them match {advice}"
        )
    return True


def launch(settings: Settings, record: resume.Run, folder: Path) -> bool:
    has_launcher = _has_a_launcher(settings)
    experiment = Experiment(settings)
    resumed = resume.own_checkpoints(experiment, record)
    is_first = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0) == 0
    with stopping.saying_how_to_resume(folder, resume.to_repeat(settings.model), speaks=is_first):
        if is_first:
            resume.start_folder(experiment, record, resumed, folder)
        if experiment.ranks == 1 or has_launcher:
            return run(experiment, folder, record.id, resumed)
        return _spawn(settings, folder, record.id, resumed)


def _job(config: DictConfig, folder: Path) -> bool:
    overrides = [override.lstrip("+") for override in HydraConfig.get().overrides.task]
    with stopping.naming_a_lack_of_memory():
        if config.resume:
            return launch(*resume.stored_run(cast(dict[str, Any], OmegaConf.to_container(config)), overrides), folder)
        return launch(typed(Settings, config), resume.new_run(overrides), folder)


def _batch_for_the_card(mib_each: int, most: int) -> int:
    """A step then takes under half of the card."""
    if not torch.cuda.is_available():
        return BATCH_STEP
    fitting = int(0.45 * torch.cuda.get_device_properties(records.own_device(True)).total_memory / 2**20 / mib_each)
    return min(most, max(BATCH_STEP, fitting - fitting % BATCH_STEP))


def main() -> None:
    OmegaConf.register_new_resolver("batch_for_the_card", _batch_for_the_card, replace=True)
    if all(argument.startswith("hydra.") for argument in sys.argv[1:]) and torch.cuda.is_available():
        sys.argv.append("experiment=gpu")  # the default model would leave a GPU idle
    if any(argument.startswith("resume=") for argument in sys.argv) and "resume=null" not in sys.argv:
        # The run's model and data may have keys that the default ones lack, which Hydra would refuse.
        sys.argv[1:] = [f"++{text}" if text.startswith(("model.", "data.")) else text for text in sys.argv[1:]]
    run_command("train", _job, lambda: keys("train", ("trainer", "norm", "data", "model")), report.in_brief)


if __name__ == "__main__":
    main()

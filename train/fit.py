"""Trains one norm with one seed, through Lightning.

A Lightning epoch is `eval_every` steps. Each ends with validation, a CSV log and a checkpoint, so a
run always resumes at the start of an epoch.
"""

import csv
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import LayerSync
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

from fusednorm.lightning import FusedLayerSync
from fusednorm.progress import Progress

from .checkpoints import CHECKPOINT_FORMAT
from .data import Batch
from .experiment import Experiment, loss_of
from .settings import NOT_RECOMPUTING

PARTS = 32


@dataclass
class History:
    train_loss: list[float]  # one for each step
    validation: list[tuple[int, float, float]]  # step, loss, accuracy
    warmup_s: float | None = None
    peak_memory_bytes: int | None = None
    loss_by_part: list[float] = field(default_factory=list)  # shares of the last validation loss, which add up to it


def layer_sync(experiment: Experiment, norm: str) -> LayerSync | None:
    if experiment.ranks == 1:
        return None
    if norm in ("fused", NOT_RECOMPUTING):
        return FusedLayerSync()
    # torch's SyncBatchNorm needs a GPU.
    return lightning.pytorch.plugins.TorchSyncBatchNorm() if experiment.on_gpu else None


class Task(lightning.LightningModule):
    def __init__(self, experiment: Experiment, norm: str, seed: int, folder: Path, run_id: str | None) -> None:
        super().__init__()
        self.origin = {"run": run_id, "fit": [norm, seed]}
        self.experiment, self.seed, self.folder, self.label = experiment, seed, folder, f"{norm}, seed {seed}"
        self.norm, self.options = norm, experiment.settings.trainer
        self.model = experiment.model(norm, seed).to(experiment.dtype)
        self.history = History([], [])
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        steps = self.options.max_steps

        def rate(step: int) -> float:
            return min(1, (step + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2

        optimizer = self.experiment.optimizer(self.model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> DataLoader[Batch]:
        steps = range(self.global_step, min(self.global_step + self.options.eval_every, self.options.max_steps))
        batches = self.experiment.batches(self.seed, self.global_rank)
        return DataLoader(batches, None, sampler=steps, num_workers=self.options.workers)

    def val_dataloader(self) -> DataLoader[Batch]:
        items = self.experiment.data.validation
        share = Subset(items, range(self.global_rank, len(items), self.experiment.ranks))
        return DataLoader(share, self.experiment.settings.batch_size, num_workers=self.options.workers)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return self.experiment.placed(batch, device)

    def on_train_start(self) -> None:
        self.experiment.compile(self.model, self.norm)
        if self.experiment.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        self.progress = Progress(self.label, self.options.max_steps, self.global_step, self.trainer.is_global_zero)
        self.started = time.perf_counter()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # Dropout is then the same for both norms, and in a resumed run.
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)))
        loss = loss_of(self.experiment.logits(self.model, self.norm, batch[0]), batch[1])
        self.losses.append(loss.detach())
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, index: int) -> None:
        self.progress.advance(f"validation loss {done[-1][1]:.4f}" if (done := self.history.validation) else "")
        if self.global_step == min(self.experiment.settings.timing.warmup_steps, self.options.max_steps):
            self.losses[-1].item()  # waits for the device
            self.history.warmup_s = time.perf_counter() - self.started

    def on_validation_epoch_start(self) -> None:
        self.totals = torch.zeros(2 + PARTS, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: Batch, index: int) -> None:
        logits, target = self.experiment.logits(self.model, self.norm, batch[0]), batch[1]
        losses = loss_of(logits, target, "none").view(len(target), -1).double().sum(1)
        self.totals[0] += (logits.argmax(-1) == target).sum()
        self.totals[1] += target.numel()
        before = index * self.experiment.settings.batch_size % PARTS
        self.totals[2:] += F.pad(losses, (before, -(before + len(losses)) % PARTS)).view(-1, PARTS).sum(0)

    def on_train_epoch_end(self) -> None:
        if not self.losses:  # on resuming, Lightning ends the checkpoint's epoch once more
            return
        reduce, history = self.trainer.strategy.reduce, self.history
        correct, count, *losses = reduce(self.totals, reduce_op="sum").tolist()
        history.loss_by_part = [loss / count for loss in losses]
        history.validation.append((self.global_step, sum(history.loss_by_part), correct / count))
        history.train_loss += reduce(torch.stack(self.losses), reduce_op="mean").tolist()
        self.losses.clear()
        if self.experiment.on_gpu:
            history.peak_memory_bytes = torch.cuda.max_memory_allocated(self.device)
        self.trainer.should_stop = not all(map(math.isfinite, history.train_loss))
        if self.trainer.is_global_zero:
            self.write_log()

    def write_log(self) -> None:
        # Rewritten whole from the history, so that a resumed run's log has no gap and no repeat.
        validation = {step: rest for step, *rest in self.history.validation}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "metrics.csv").open("w", newline="") as file:
            rows = (
                [step, loss, *validation.get(step, ("", ""))] for step, loss in enumerate(self.history.train_loss, 1)
            )
            csv.writer(file).writerows([["step", "train_loss", "val_loss", "val_accuracy"], *rows])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fusednorm"] = {"format": CHECKPOINT_FORMAT, "history": vars(self.history), **self.origin}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = History(**checkpoint["fusednorm"]["history"])


def fit(
    experiment: Experiment, norm: str, seed: int, run_folder: Path, run_id: str | None, checkpoint: Path | None
) -> tuple[History, lightning.Trainer]:
    settings, folder = experiment.settings, run_folder / norm / f"seed{seed}"
    options, sync = settings.trainer, layer_sync(experiment, norm)
    if settings.compile or experiment.uses("backend", norm):
        torch.compiler.reset()  # or a few seeds would pass the limit on recompiles, and run eagerly
    task = Task(experiment, norm, seed, folder, run_id)
    trainer = lightning.Trainer(
        accelerator="gpu" if experiment.on_gpu else "cpu",
        devices=options.devices,
        num_nodes=options.num_nodes,
        strategy="ddp" if experiment.ranks > 1 else "auto",
        precision=experiment.precision,  # type: ignore[arg-type]
        plugins=[sync] if sync else [],
        max_steps=options.max_steps,
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        callbacks=[ModelCheckpoint(folder, "last", save_on_train_epoch_end=True, enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, ckpt_path=checkpoint)
    if trainer.is_global_zero:
        task.write_log()
        weights = {name: tensor.cpu().contiguous() for name, tensor in task.model.state_dict().items()}
        torch.save(weights, folder / "weights.pt")
    return task.history, trainer

"""A small LightningModule, and a quiet Trainer."""

import lightning
import torch
from torch import nn

from helpers import randn


class Late(lightning.LightningModule):
    def built(self):
        if "net" not in self._modules:
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.LayerNorm(6))
        return self

    def configure_model(self):
        self.built()

    def training_step(self, batch, index):
        return self.net(batch).sin().mean()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def batches(rows=slice(None)):
    return torch.utils.data.DataLoader([randn(8, 5, seed=seed).cpu()[rows] for seed in range(2)], None)


def trainer(*callbacks, max_epochs=1, devices=1, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(
        accelerator="cpu", devices=devices, callbacks=list(callbacks), max_epochs=max_epochs, **quiet, **options
    )

"""fusednorm in a Lightning `Trainer`. Importing this module needs the `lightning` package."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from torch import nn

from fusednorm import compat
from fusednorm.conversion.swapping import Exclusion, convert, excluded_by, revert
from fusednorm.modules import SyncBatchNorm

__all__ = ["ConvertNorms"]


class FusedLayerSync(LayerSync):
    """Lightning's own plugin would replace fusednorm's BatchNorms with torch's SyncBatchNorm."""

    def __init__(self, prepare: Callable[[nn.Module], set[nn.Module]] | None = None) -> None:
        """`prepare` runs first, and returns the modules that must stay torch's."""
        self.prepare, self.classes = prepare, dict[nn.Module, type[nn.Module]]()

    def apply(self, model: nn.Module) -> nn.Module:
        excluded = self.prepare(model) if self.prepare else set()
        norms = [
            (name, norm, type(norm)) for name, norm in model.named_modules() if isinstance(norm, compat.BatchNormBase)
        ]
        local = {norm for _, norm, _ in norms if not compat.is_synchronised(norm)}
        model = SyncBatchNorm.convert_sync_batchnorm(model)
        for name, norm, kind in norms:
            if norm in local:
                self.classes[model.get_submodule(name)] = kind
            if norm in excluded:
                revert(model.get_submodule(name))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        while self.classes:
            norm, kind = self.classes.popitem()
            norm.__class__ = kind
            for name in "process_group", "_synchronised_over":
                vars(norm).pop(name, None)
        return model


class ConvertNorms(Callback):
    """Calls `fusednorm.convert` on the LightningModule in fit, validate, test and predict, resumed or not.

    It runs after `setup` and `configure_model`, so it sees the layers that those build. With `sync_batchnorm=True`
    the BatchNorms are synchronised on fusednorm's kernels. `exclude` and `recompute` are those of `convert`.

    Example:
        >>> import lightning
        >>> from fusednorm.lightning import ConvertNorms
        >>> trainer = lightning.Trainer(callbacks=[ConvertNorms()], logger=False)
    """

    def __init__(self, *, exclude: Exclusion | Iterable[Exclusion] = (), recompute: bool = False) -> None:
        self.recompute = recompute
        self.exclude = [exclude] if isinstance(exclude, Exclusion) else list(exclude)
        self._is_due = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_due = True
        # Lightning puts its finders first, and they try the model with every other callback switched off.
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, BatchSizeFinder | LearningRateFinder) for callback in callbacks):
            trainer.callbacks = sorted(callbacks, key=lambda callback: callback is not self)  # type: ignore[attr-defined]
        strategy: Any = trainer.strategy
        # Lightning has no public way to change a plugin once the Trainer exists.
        if type(getattr(strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
            strategy._layer_sync = FusedLayerSync(self._convert)

    def _convert(self, model: nn.Module) -> set[nn.Module]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fusednorm.convert .* fused already")  # by an earlier stage
            convert(model, exclude=self.exclude, recompute=self.recompute)
        self._is_due = False
        return excluded_by(model, self.exclude)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due:
            self._convert(pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

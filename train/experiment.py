"""Settings, data and model, checked against each other before any training starts."""

import hashlib
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

import fusednorm

from . import checkpoints, libraries
from .command import backend_for
from .data import SOURCES, Batch, Batches
from .models import ARCHITECTURES, Norms
from .settings import CONTROL, Settings, UsageError, named

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
NUDGE = 1e-7


def _nudge(model: nn.Module, share: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in (parameter.detach() for parameter in model.parameters() if parameter.is_floating_point()):
        weight.addcmul_(weight, torch.randn(weight.shape, generator=generator), value=share)


def loss_of(logits: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, -2), target.flatten(), reduction=reduction)


class Experiment:
    def __init__(self, settings: Settings) -> None:
        self.settings, trainer = settings, settings.trainer
        self.on_gpu = trainer.accelerator != "cpu" and torch.cuda.is_available()
        if (self.on_gpu or trainer.accelerator in ("gpu", "cuda")) and trainer.devices > torch.cuda.device_count():
            raise UsageError(
                f"trainer.devices={trainer.devices} needs as many GPUs, but found {torch.cuda.device_count()}"
            )
        self.backend = backend_for(self.on_gpu)
        # Lightning makes the same substitution: it has no float16 autocast on a CPU.
        self.precision = "bf16-mixed" if trainer.precision == "16-mixed" and not self.on_gpu else trainer.precision
        self.autocast_dtype = _AUTOCAST.get(self.precision)
        self.dtype = torch.bfloat16 if self.precision == "bf16-true" else torch.float32
        self.ranks = trainer.devices * trainer.num_nodes

        self.one_liners = settings.chosen_one_liners()
        self.architecture = None if "_target_" in settings.model else named(ARCHITECTURES, settings.model, "model")
        self.data = named(SOURCES, settings.data, "data").load()
        if self.architecture and self.architecture.reads_text != self.data.is_text:
            hint = "add experiment=gpt" if self.data.is_text else "use model=resnet"
            raise UsageError(f"a {settings.model['name']} model cannot read {settings.data['name']} data; {hint}")
        if len(self.data.train) < settings.batch_size * self.ranks:
            raise UsageError(
                f"the data set is too small: {len(self.data.train)} training items, and a step takes "
                f"{settings.batch_size * self.ranks}; lower batch_size"
            )
        if settings.batch_size < 2 and not self.data.is_text:
            raise UsageError("batch_size must be at least 2 for BatchNorm")
        model = self.model("torch", 0)
        if self.architecture is None:
            libraries.check_fit(model, self._first(2), self.data.classes)

    def _first(self, count: int) -> Batch:
        items = default_collate([self.data.train[index] for index in range(min(count, len(self.data.train)))])
        return self.placed(items, torch.device("cpu"), torch.float32)

    def digests(self) -> dict[str, str | None]:
        """Of the files that the run reads, by the setting that names them."""
        found = {"data": self.data.digest, "init_from": None}
        if self.settings.init_from is not None:
            found["init_from"] = hashlib.sha256(Path(self.settings.init_from).expanduser().read_bytes()).hexdigest()
        return found

    def model(self, norm: str, seed: int, autocast: bool = True) -> nn.Module:
        torch.manual_seed(seed)
        if self.architecture is None:
            model = libraries.instantiated(self.settings.model, self.data)
        else:
            norms = Norms(norm == "fused" and not self.one_liners, self.autocast_dtype if autocast else None)
            model = self.architecture.build(norms, self._first(1)[0].shape[1:], self.data.classes)
        if self.uses("convert", norm):
            fusednorm.convert(model, recompute=self.uses("recompute", norm))
        if self.settings.init_from is not None:
            path = Path(self.settings.init_from).expanduser()
            checkpoints.load_weights(model, checkpoints.read(path, "init_from"), path, "init_from")
        if norm == CONTROL:
            _nudge(model, max(NUDGE, torch.finfo(self.dtype).eps / 16))
        return model.to(memory_format=torch.channels_last) if self.settings.channels_last else model  # type: ignore[call-overload]

    def uses(self, one_liner: str, norm: str) -> bool:
        return one_liner in self.settings.one_liners_of(norm)

    def compile(self, model: nn.Module, norm: str) -> None:
        if self.settings.compile or self.uses("backend", norm):
            # On torch 2.11, model.compile() does nothing to a Sequential.
            model.forward = torch.compile(model.forward, backend="inductor" if self.settings.compile else "fusednorm")

    def logits(self, model: nn.Module, norm: str, x: Tensor) -> Tensor:
        needs_a_block = self.uses("recompute", norm) and not self.uses("convert", norm)
        with fusednorm.recompute_norms() if needs_a_block else nullcontext():
            return libraries.logits_of(model(x))

    def batches(self, seed: int, rank: int = 0) -> Batches:
        return Batches(self.data.train, self.settings.batch_size, seed, rank, self.ranks)

    def placed(self, batch: Batch, device: torch.device, dtype: torch.dtype | None = None) -> Batch:
        x, target = (tensor.to(device, non_blocking=True) for tensor in batch)
        if x.is_floating_point():
            x = x if self.data.side is None else F.interpolate(x, self.data.side, mode="bilinear")
            layout = torch.channels_last if self.settings.channels_last else torch.contiguous_format
            x = x.to(dtype or self.dtype, memory_format=layout)
        return x, target

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        options = self.settings.optimizer
        return torch.optim.AdamW(
            model.parameters(), options.lr or 0.0, (0.9, 0.95), weight_decay=options.weight_decay, fused=True
        )

"""Step time, memory, and a check of the gradients."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusednorm.measuring import Memory, in_turns, memory_of, now
from fusednorm.progress import with_progress

from .data import Batch
from .experiment import Experiment, loss_of
from .fit import layer_sync


class Cost(NamedTuple):
    step_ms: list[float]
    memory: Memory


class Stepper:
    """A training step of one norm, with nothing around it to dilute the comparison."""

    def __init__(self, experiment: Experiment, norm: str, device: torch.device, batch: Batch) -> None:
        self.experiment, self.norm, self.device = experiment, norm, device
        model = experiment.model(norm, experiment.settings.seeds[0]).to(device, experiment.dtype)
        if sync := layer_sync(experiment, norm):
            model = sync.apply(model)
        self.model: nn.Module = model
        experiment.compile(model, norm)
        self.loss(batch).backward()  # what is allocated only once must not count
        model.zero_grad()
        self.memory = memory_of(lambda: self.loss(batch), Tensor.backward, device)
        if experiment.ranks > 1:
            self.model = DistributedDataParallel(model, [device.index] if experiment.on_gpu else None)
        self.optimizer = experiment.optimizer(model)
        self.scaler = torch.amp.GradScaler(device.type, enabled=experiment.precision == "16-mixed")

    def loss(self, batch: Batch) -> Tensor:
        dtype = self.experiment.autocast_dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return loss_of(self.experiment.logits(self.model, self.norm, batch[0]), batch[1])

    def timed_step(self, batch: Batch) -> float:
        """Milliseconds for forward, backward and the optimizer."""
        start = now(self.device)
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return 1000 * (now(self.device) - start)


def time_steps(experiment: Experiment, device: torch.device, rank: int) -> dict[str, Cost]:
    """The sides take turns on the same batches."""
    settings = experiment.settings
    batches = experiment.batches(settings.seeds[0], rank)
    torch.compiler.reset()
    phase = "timing steps" if rank == 0 else ""
    steppers = {
        norm: Stepper(experiment, norm, device, experiment.placed(batches[0], device))
        for norm in with_progress(settings.timed_sides(), "measuring memory", rank == 0)
    }
    warmup, steps = (min(n, settings.trainer.max_steps) for n in (settings.timing.warmup_steps, settings.timing.steps))

    def sampler(stepper: Stepper) -> Callable[[], float]:
        numbers = count()
        return lambda: stepper.timed_step(experiment.placed(batches[next(numbers)], device))

    times = in_turns({norm: sampler(stepper) for norm, stepper in steppers.items()}, warmup + steps, phase=phase)
    return {norm: Cost(times[norm][warmup:], steppers[norm].memory) for norm in steppers}


def gradient_error(experiment: Experiment, device: torch.device, rank: int) -> float:
    """The relative distance between the two norms' gradients, or buffers, in float64 so that rounding plays no part.

    An adaptive optimizer can hide a wrong gradient from the loss curves.
    """
    seed = experiment.settings.seeds[0]
    items = 1 if experiment.data.is_text else 8
    x, target = experiment.placed([part[:items] for part in experiment.batches(seed)[0]], device, torch.float64)
    gradients, buffers = [], []
    for norm in with_progress(["fused", "torch"], "checking gradients in float64", rank == 0):
        model = experiment.model(norm, seed, autocast=False).to(device, torch.float64)
        if experiment.uses("backend", norm):
            experiment.compile(model, norm)
        loss_of(experiment.logits(model, norm, x), target).backward()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()]
        gradients.append(torch.cat([part.flatten() for part in parts]))
        statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
        buffers.append(torch.cat([x.new_ones(1, dtype=torch.float64), *(buffer.flatten() for buffer in statistics)]))
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in (gradients, buffers)]).max().item()

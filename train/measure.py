"""Step time and memory."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusednorm.measuring import Memory, busy_seconds, in_turns, memory_of, now
from fusednorm.progress import with_progress

from .data import Batch
from .experiment import Experiment, loss_of
from .fit import layer_sync


class Cost(NamedTuple):
    step_ms: list[float]
    memory: Memory
    busy_ms: float | None  # of a GPU, in one step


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
    costs, batch = {}, experiment.placed(batches[0], device)
    for norm, stepper in steppers.items():
        busy = busy_seconds(partial(stepper.timed_step, batch), device)
        costs[norm] = Cost(times[norm][warmup:], stepper.memory, busy and 1000 * busy)
    return costs

"""Compares the two sides' gradients and buffers on one batch. An adaptive optimizer can hide a wrong gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusednorm.measuring import describe

from .experiment import Experiment, loss_of
from .settings import CONTROL

TOLERANCE = 1e-6


class GradientGap(NamedTuple):
    """Relative distances from torch's side."""

    error: float = 0.0
    noise: float = 0.0  # the control's, if the model computes anything in float32
    precision: str = "float64"
    obstacle: str | None = None


class _Step(NamedTuple):
    gradients: Tensor
    buffers: Tensor
    narrows: bool  # whether anything that has a gradient was computed in float32

    def distance_from(self, other: "_Step") -> float:
        pairs = (self.gradients, other.gradients), (self.buffers, other.buffers)
        return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()


def _step(experiment: Experiment, side: str, device: torch.device, dtype: torch.dtype) -> _Step:
    seed, items = experiment.settings.seeds[0], 1 if experiment.data.is_text else 8
    x, target = experiment.placed([part[:items] for part in experiment.batches(seed)[0]], device, dtype)
    model, saved = experiment.model(side, seed, autocast=False).to(device, dtype), set[torch.dtype]()
    if experiment.uses("backend", side):
        experiment.compile(model, side)

    def note(tensor: Tensor) -> Tensor:
        saved.update([tensor.dtype] * tensor.requires_grad)
        return tensor.detach()

    # A hook would switch recomputing off, which is to be checked too.
    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t) if side == "torch" else torch.enable_grad():
        loss = loss_of(experiment.logits(model, side, x), target)
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()]
    buffers = [buffer for name, buffer in model.named_buffers() if "running_" in name]
    flat = [torch.cat([part.flatten() for part in parts]) for parts in (gradients, [loss.new_ones(1), *buffers])]
    return _Step(flat[0], flat[1], torch.float32 in saved)


def gradient_gap(experiment: Experiment, device: torch.device) -> GradientGap:
    """In float64, so that rounding plays no part; or in float32, if the model has an operator without that."""
    for dtype in torch.float64, torch.float32:
        try:
            theirs = _step(experiment, "torch", device, dtype)
        except RuntimeError as error:
            obstacle = describe(error)
            continue
        gap = _step(experiment, "fused", device, dtype).distance_from(theirs)
        needs_a_control = theirs.narrows and gap > TOLERANCE
        noise = _step(experiment, CONTROL, device, dtype).distance_from(theirs) if needs_a_control else 0.0
        return GradientGap(gap, noise, str(dtype).removeprefix("torch."))
    return GradientGap(obstacle=obstacle)

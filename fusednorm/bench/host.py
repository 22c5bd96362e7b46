"""task=host: what a call of a module costs when its input is too small to matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fusednorm
from fusednorm.tables import Page

from .settings import Settings
from .shapes import dimensions
from .timing import SPEEDUP, eager_sampler, interleave, speedup_of

ROUNDS_FOR_EACH = 8  # samples are short, and a shared processor drifts
MODULES: dict[str, tuple[Callable[[Any], nn.Module], tuple[int, ...]]] = {
    "LayerNorm": (lambda library: library.LayerNorm(64), (8, 64)),
    "RMSNorm": (lambda library: library.RMSNorm(64), (8, 64)),
    "BatchNorm2d": (lambda library: library.BatchNorm2d(32), (4, 32, 4, 4)),
    "BatchNorm2d, eval": (lambda library: library.BatchNorm2d(32).eval(), (4, 32, 4, 4)),
    "GroupNorm": (lambda library: library.GroupNorm(32, 64), (2, 64, 4, 4)),
}


def _step(module: nn.Module, x: Tensor, mode: str) -> Callable[[], object]:
    leaves, dy = [x, *module.parameters()], torch.randn_like(x)
    return (lambda: module(x)) if mode == "forward" else lambda: torch.autograd.grad(module(x), leaves, dy)


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    device, rows = settings.torch_device(), results.setdefault("rows", [])
    page.table("module".ljust(17), "input   ", "mode   ", "fusednorm, µs", "torch.nn, µs", SPEEDUP)
    for name, (build, shape) in MODULES.items():
        x = torch.randn(shape, device=device, requires_grad=True)
        for mode in "forward", "train":
            with torch.set_grad_enabled(mode == "train"):
                steps = {
                    key: _step(build(library).to(device), x, mode)
                    for key, library in (("fused", fusednorm), ("torch", nn))
                }
                samplers = {key: eager_sampler(step, device) for key, step in steps.items()}
                times, failures = interleave(samplers, ROUNDS_FOR_EACH * settings.rounds)
            if failures:
                page.paragraph(f"{name} failed: {failures}")
                return False
            rows.append({"module": name, "size": shape, "mode": mode, "times": times})
            medians = (f"{times[key]['median_us']:.0f}" for key in ("fused", "torch"))
            page.row(name, dimensions(shape), mode, *medians, speedup_of(times["torch"], times["fused"]))
    return True

"""task=host: what a call of a module costs when its input is too small to matter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusednorm

from .settings import Settings
from .timing import eager_sampler, interleave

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


def run(settings: Settings, results: dict[str, Any], folder: Path) -> bool:
    device, rows = settings.torch_device(), results.setdefault("rows", [])
    print("| module | input | mode | fusednorm, µs | torch.nn, µs | ratio |\n|---|---|---|---|---|---|")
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
                print(f"{name} failed: {failures}")
                return False
            rows.append({"module": name, "size": shape, "mode": mode, "times": times})
            ours, theirs = (times[key]["median_us"] for key in ("fused", "torch"))
            print(
                f"| {name} | {'×'.join(map(str, shape))} | {mode} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |"
            )
    return True

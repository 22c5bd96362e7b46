"""task=memory: bytes that a ResNet block and a transformer block save for backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fusednorm
from fusednorm.tables import Page
from fusednorm.train.models import Norms, ResidualBlock, TransformerBlock

from .settings import Settings


def saved_bytes(forward: Callable[[], object]) -> int:
    """Returns what autograd keeps alive after `forward`, counting shared memory once."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
        forward()
    return sum(storage.nbytes() for storage in storages.values())


def _unet_layer(norms: Norms) -> nn.Module:
    norm = (fusednorm if norms.fused else nn).GroupNorm(32, 320)
    return nn.Sequential(fusednorm.NormActivation(norm, "silu"), nn.Conv2d(320, 320, 1))


BLOCKS: dict[str, tuple[Callable[[Norms], nn.Module], list[tuple[int, ...]]]] = {
    "ResNet-50 bottleneck, 8×256×56×56": (lambda norms: ResidualBlock(norms, 256, 64, 1, True), [(8, 256, 56, 56)]),
    "GPT-2 block, 1×1024×768": (lambda norms: TransformerBlock(norms, 768, 12), [(1, 1024, 768)] * 2),
    "GroupNorm, SiLU and convolution, 2×320×64×64": (_unet_layer, [(2, 320, 64, 64)]),
}


def _saved(block: nn.Module, shapes: list[tuple[int, ...]], device: torch.device, mixed: bool) -> int:
    # Under autocast a block's input is half, and a transformer's residual stream stays float32.
    dtypes = [torch.bfloat16 if mixed else torch.float32, torch.float32]
    inputs = [torch.randn(s, device=device, dtype=d, requires_grad=True) for s, d in zip(shapes, dtypes, strict=False)]

    def stack(depth: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            values = inputs
            for _ in range(depth):
                outputs = block(*values)
                values = list(outputs) if isinstance(outputs, tuple) else [outputs]

    # What one more block adds. Alone, a block would not be charged for an output that the next one saves.
    return saved_bytes(lambda: stack(2)) - saved_bytes(lambda: stack(1))


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    device, rows = settings.torch_device(), results.setdefault("rows", [])
    page.table("block".ljust(44), "precision ", "fusednorm, MiB", "torch.nn, MiB")
    for name, (build, shapes) in BLOCKS.items():
        for precision, dtype in ("32-true", None), ("bf16-mixed", torch.bfloat16):
            ours, theirs = (
                _saved(build(Norms(f, dtype)).to(device), shapes, device, bool(dtype)) for f in (True, False)
            )
            rows.append({"block": name, "precision": precision, "fused_bytes": ours, "torch_bytes": theirs})
            page.row(name, precision, f"{ours / 2**20:.1f}", f"{theirs / 2**20:.1f}")
    return True

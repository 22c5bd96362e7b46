"""The shapes that are timed: those of real models by name, and any other as it is written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusednorm.train.settings import UsageError

_WRITTEN = re.compile(r"([0-9]+(?:[x×][0-9]+)*)((?:_nhwc|_g[0-9]+)*)")


def dimensions(size: Sequence[int]) -> str:
    return "×".join(map(str, size))


@dataclass(frozen=True)
class Shape:
    name: str
    kind: str  # which operations it suits
    cpu_batch: int
    gpu_batch: int
    item: tuple[int, ...]
    channels_last: bool = False
    groups: int = 32

    @property
    def dims(self) -> tuple[int, ...]:
        """Those that moments are taken over."""
        return {"images": (0, *range(2, len(self.item) + 1)), "colours": (1,)}.get(self.kind, (-1,))

    def on(self, device: torch.device) -> tuple[int, ...]:
        return (self.gpu_batch if device.type == "cuda" else self.cpu_batch, *self.item)


def _both_layouts(name: str, kind: str, cpu_batch: int, gpu_batch: int, channels: int, side: int) -> list[Shape]:
    item = (channels, side, side)
    return [
        Shape(f"{name}_{layout}", kind, cpu_batch, gpu_batch, item, layout == "nhwc") for layout in ("nchw", "nhwc")
    ]


SHAPES = [
    Shape("tiny", "rows", 8, 8, (64,)),
    Shape("gpt2", "rows", 4, 96, (1024, 768)),
    Shape("llama", "rows", 1, 16, (1024, 4096)),
    Shape("vit", "rows", 32, 384, (197, 1024)),
    *(Shape(f"width{w}", "rows", 2**22 // w, 2**26 // w, (w,)) for w in (64, 256, 1024, 2048, 8192, 16384, 65536)),
    *_both_layouts("tiny", "images", 4, 4, 32, 4),
    *_both_layouts("resnet50_0", "images", 8, 256, 64, 112),
    *_both_layouts("resnet50_1", "images", 8, 256, 256, 56),
    *_both_layouts("resnet50_2", "images", 16, 256, 512, 28),
    *_both_layouts("resnet50_3", "images", 32, 256, 1024, 14),
    *_both_layouts("resnet50_4", "images", 32, 256, 2048, 7),
    *_both_layouts("tiny", "groups", 2, 2, 64, 4),
    *_both_layouts("unet_1", "groups", 2, 32, 320, 64),
    *_both_layouts("unet_3", "groups", 8, 64, 1280, 16),
    *_both_layouts("small_planes", "groups", 256, 2048, 512, 4),
    Shape("mlp", "groups", 2048, 16384, (256,), groups=128),
    Shape("mlp_long", "groups", 32768, 262144, (256,)),
    Shape("colours", "colours", 32, 256, (3, 224, 224)),
    Shape("tiny", "volumes", 2, 2, (4, 4, 4, 4)),
    Shape("dynunet_0", "volumes", 2, 4, (32, 48, 48, 48)),
    Shape("dynunet_2", "volumes", 2, 16, (128, 24, 24, 24)),
    Shape("tiny", "features", 2, 2, (16, 4, 4)),
    Shape("sam_neck", "features", 4, 64, (256, 64, 64)),
    Shape("convnext_1", "features", 16, 256, (96, 56, 56)),
    Shape("tiny", "tokens", 2, 2, (4, 64)),
    Shape("dit", "tokens", 16, 256, (256, 1152)),
    Shape("flux", "tokens", 1, 8, (1024, 3072)),
    Shape("tiny", "heads", 2, 2, (4, 2, 16)),
    Shape("qwen3_heads", "heads", 2, 32, (1024, 16, 128)),
]


def written(text: str) -> list[Shape] | None:
    """A shape such as 8x512x576 or 256x512x4x4_nhwc_g16, once for each kind of operation that can take it."""
    if (found := _WRITTEN.fullmatch(text)) is None:
        return None
    size, named_groups = [int(n) for n in re.split("[x×]", found[1])], re.search("_g([0-9]+)", found[2])
    rank, groups = len(size), int(named_groups[1]) if named_groups else Shape.groups
    if 0 in (*size, groups):
        raise UsageError(f"shapes: {text} has a 0 in it")
    has_groups = rank > 1 and size[1] % groups == 0
    if named_groups and not has_groups:
        raise UsageError(f"shapes: the groups of {text} must divide its second dimension")
    suits = {
        "images": rank > 1 and math.prod(size) > size[1],
        "rows": True,
        "groups": has_groups and math.prod(size) > groups,
        "volumes": math.prod(size[2:]) > 1,
        "features": rank == 4,
        "tokens": rank == 3,
        "heads": rank == 4 and size[2] > 1,
    }
    kinds = sorted(suits, key=lambda kind: kind != ("images" if rank == 4 else "rows"))  # moments take the first
    item, channels_last = tuple(size[1:]), "_nhwc" in text and rank > 2
    return [Shape(text, kind, size[0], size[0], item, channels_last, groups) for kind in kinds if suits[kind]]

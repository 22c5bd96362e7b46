"""The models. With either norm they have the same state_dict, and the same weights for a seed."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fusednorm

from .settings import UsageError, at_least


class _TorchNormRelu(nn.Module):
    """The baseline as torchvision writes it, with the addition and the ReLU in place."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.norm(x)
        return (y if residual is None else y.add_(residual)).relu_()


class GroupNormSiLU(nn.GroupNorm):
    """A norm that applies its own activation, as timm's do."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(super().forward(input))


@dataclass(frozen=True)
class Norms:
    """Makes the norm layers of one contender."""

    fused: bool
    autocast_dtype: torch.dtype | None = None

    def batch(self, channels: int, flat: bool = False) -> nn.Module:
        library = fusednorm if self.fused else nn
        return (library.BatchNorm1d if flat else library.BatchNorm2d)(channels)

    def batch_relu(self, channels: int, flat: bool = False) -> nn.Module:
        return (fusednorm.NormActivation if self.fused else _TorchNormRelu)(self.batch(channels, flat))

    def group_silu(self, channels: int) -> nn.Module:
        groups = math.gcd(channels, 4)
        if self.fused:
            return fusednorm.NormActivation(fusednorm.GroupNorm(groups, channels), "silu")
        return nn.Sequential(OrderedDict(norm=GroupNormSiLU(groups, channels)))  # for the same keys in the state_dict

    def add_layer(self, width: int) -> nn.Module:
        # Around torch's LayerNorm, AddNorm is a plain addition and a call.
        norm = fusednorm.LayerNorm(width, out_dtype=self.autocast_dtype) if self.fused else nn.LayerNorm(width)
        return fusednorm.AddNorm(norm)


class Architecture(Protocol):
    reads_text: ClassVar[bool]

    def build(self, norms: Norms, item: torch.Size, classes: int) -> nn.Module: ...


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class ResidualBlock(nn.Module):
    def __init__(self, norms: Norms, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layers = [_conv(inputs, width, 1), norms.batch_relu(width)] if bottleneck else []
        layers += [_conv(width if bottleneck else inputs, width, 3, stride), norms.batch_relu(width)]
        self.body = nn.Sequential(*layers, _conv(width, self.outputs, 1 if bottleneck else 3))
        self.join = norms.batch_relu(self.outputs)
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.shortcut.extend([_conv(inputs, self.outputs, 1, stride), norms.batch(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.body(x), self.shortcut(x))


@dataclass
class ResNet:
    reads_text: ClassVar[bool] = False
    width: int
    depths: list[int]
    bottleneck: bool
    large_stem: bool

    def build(self, norms: Norms, item: torch.Size, classes: int) -> nn.Module:
        at_least(1, "model.", self, "width")
        if not all(isinstance(depth, int) and depth >= 0 for depth in self.depths):
            raise UsageError(f"model.depths must list numbers of blocks, but got {self.depths}")
        channels = self.width
        layers = [_conv(item[0], channels, *((7, 2) if self.large_stem else (3, 1))), norms.batch_relu(channels)]
        if self.large_stem:
            layers.append(nn.MaxPool2d(3, 2, 1))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                layers.append(block := ResidualBlock(norms, channels, self.width << stage, stride, self.bottleneck))
                channels = block.outputs
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class InvertedResidual(nn.Module):
    """MobileNetV2's block (Sandler and others, 2018), with GroupNorm and SiLU inside."""

    def __init__(self, norms: Norms, width: int, expansion: int) -> None:
        super().__init__()
        wide = width * expansion
        self.expand = nn.Sequential(_conv(width, wide, 1), norms.group_silu(wide))
        self.mix = nn.Sequential(nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False), norms.group_silu(wide))
        self.project = nn.Sequential(_conv(wide, width, 1), norms.batch(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(self.mix(self.expand(x)))


@dataclass
class MobileNet:
    """Its images are brought to one side, so that a step costs the same on any data."""

    reads_text: ClassVar[bool] = False
    width: int
    blocks: int
    expansion: int
    side: int

    def build(self, norms: Norms, item: torch.Size, classes: int) -> nn.Module:
        at_least(1, "model.", self, "width", "blocks", "expansion", "side")
        stem = [_conv(item[0], self.width, 3), norms.batch_relu(self.width), nn.AdaptiveAvgPool2d(self.side)]
        blocks = [InvertedResidual(norms, self.width, self.expansion) for _ in range(self.blocks)]
        head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * self.width, classes)]
        return nn.Sequential(*stem, *blocks, *head)


@dataclass
class Mlp:
    """Its first layer normalises the raw features."""

    reads_text: ClassVar[bool] = False
    width: int

    def build(self, norms: Norms, item: torch.Size, classes: int) -> nn.Module:
        at_least(1, "model.", self, "width")
        return nn.Sequential(
            nn.Flatten(),
            norms.batch(item.numel(), flat=True),
            nn.Linear(item.numel(), self.width, bias=False),
            norms.batch_relu(self.width, flat=True),
            nn.Linear(self.width, classes),
        )


class TransformerBlock(nn.Module):
    """Pre-norm. It hands on its last branch unadded, so that the next norm can fuse the addition."""

    def __init__(self, norms: Norms, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = norms.add_layer(width), norms.add_layer(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        with torch.no_grad():  # small branches keep the embeddings from being drowned early on
            for parameter in *self.projection.parameters(), *self.mlp[-1].parameters():
                parameter.mul_(0.1)

    def forward(self, branch: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(branch, stream)
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        x, stream = self.mlp_norm(self.projection(attended), stream)
        return self.mlp(x), stream


class _Transformer(nn.Module):
    def __init__(self, shape: "Gpt", norms: Norms, context: int, vocabulary: int) -> None:
        super().__init__()
        scale = 0.8 / shape.width**0.5
        self.tokens = nn.Parameter(torch.randn(vocabulary, shape.width) * scale)
        self.positions = nn.Parameter(torch.randn(context, shape.width) * scale)
        self.blocks = nn.ModuleList(TransformerBlock(norms, shape.width, shape.heads) for _ in range(shape.layers))
        self.final_norm = norms.add_layer(shape.width)

    def forward(self, tokens: Tensor) -> Tensor:
        branch = F.embedding(tokens, self.tokens)
        stream = self.positions.expand_as(branch)
        for block in self.blocks:
            branch, stream = block(branch, stream)
        return F.linear(self.final_norm(branch, stream)[0], self.tokens)


@dataclass
class Gpt:
    reads_text: ClassVar[bool] = True
    width: int
    layers: int
    heads: int

    def build(self, norms: Norms, item: torch.Size, classes: int) -> nn.Module:
        at_least(1, "model.", self, "width", "layers", "heads")
        if self.width % self.heads:
            raise UsageError(f"model.heads ({self.heads}) must divide model.width ({self.width})")
        return _Transformer(self, norms, item[0], classes)


ARCHITECTURES: dict[str, type[Architecture]] = {"mobilenet": MobileNet, "resnet": ResNet, "mlp": Mlp, "gpt": Gpt}

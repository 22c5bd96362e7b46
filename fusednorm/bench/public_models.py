"""Nine models as their libraries define them, each with a seeded batch and a loss."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PublicModel(NamedTuple):
    library: str
    build: Callable[[Any], nn.Module]  # from the library's module
    cpu_batch: int
    gpu_batch: int
    item: tuple[int, ...]
    blocks: tuple[str, ...]  # the classes that activation checkpointing wraps
    kind: str = "classifier"

    def model(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return self.build(importlib.import_module(self.library))

    def batch(self, size: int, device: torch.device, seed: int = 0) -> tuple[tuple[Tensor, ...], Tensor]:
        """The model's arguments, and the target."""
        generator, shape = torch.Generator().manual_seed(seed), (size, *self.item)

        def below(bound: int, *sizes: int) -> Tensor:
            return torch.randint(bound, sizes, generator=generator).to(device)

        if self.kind == "language":
            tokens = below(QWEN3["vocab_size"], *shape)
            return (tokens,), tokens.roll(-1, 1)
        x = torch.randn(shape, generator=generator).to(device)
        if self.kind == "denoiser":
            return (x, below(1000, size)), torch.randn(shape, generator=generator).to(device)
        return (x,), (x[:, 0] > 0).long() if self.kind == "segmenter" else below(1000, size)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        if self.kind == "denoiser":
            return F.mse_loss(output.sample, target)
        if self.kind == "language":
            return F.cross_entropy(output.logits.flatten(0, 1), target.flatten())
        return F.cross_entropy(output, target)


# The proportions of Qwen3-0.6B at a quarter of its width, with few layers and a vocabulary to match.
QWEN3 = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
QWEN3 |= {"head_dim": 128, "num_hidden_layers": 6, "vocab_size": 1024}
UNET = {
    "block_out_channels": (64, 128, 128),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
}
_IMAGE = (3, 224, 224)


def _as_if_trained(resnet: Any) -> nn.Module:
    """With no statistics to rein them in, new residual blocks would blow the activations up."""
    for name, gain in resnet.named_buffers():
        if name.endswith("bn3.weight"):
            gain.fill_(0.1)
    return resnet


MODELS = {
    "resnet50": PublicModel("torchvision.models", lambda vision: vision.resnet50(), 8, 128, _IMAGE, ("Bottleneck",)),
    "mobilenet_v2": PublicModel(
        "torchvision.models", lambda vision: vision.mobilenet_v2(), 8, 128, _IMAGE, ("InvertedResidual",)
    ),
    "efficientnet_b0": PublicModel(
        "timm",
        lambda timm: timm.create_model("efficientnet_b0"),
        8,
        128,
        _IMAGE,
        ("InvertedResidual", "DepthwiseSeparableConv"),
    ),
    "densenet121": PublicModel(
        "torchvision.models", lambda vision: vision.densenet121(), 8, 128, _IMAGE, ("_DenseLayer",)
    ),
    # The backbone of torchvision's detectors and of DETR.
    "frozen_resnet50": PublicModel(
        "torchvision",
        lambda vision: _as_if_trained(vision.models.resnet50(norm_layer=vision.ops.FrozenBatchNorm2d)),
        8,
        128,
        _IMAGE,
        ("Bottleneck",),
    ),
    "vit_small": PublicModel(
        "timm", lambda timm: timm.create_model("vit_small_patch16_224"), 8, 128, _IMAGE, ("Block",)
    ),
    "qwen3": PublicModel(
        "transformers",
        lambda hub: hub.Qwen3ForCausalLM(hub.Qwen3Config(**QWEN3)),
        8,
        256,
        (256,),
        ("Qwen3DecoderLayer",),
        "language",
    ),
    "unet": PublicModel(
        "diffusers",
        lambda diffusers: diffusers.UNet2DModel(32, **UNET),
        8,
        256,
        (3, 32, 32),
        ("ResnetBlock2D", "Attention"),
        "denoiser",
    ),
    "dynunet": PublicModel(
        "monai.networks.nets",
        lambda nets: nets.DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[16, 32, 64, 128]),
        2,
        32,
        (1, 48, 48, 48),
        ("UnetBasicBlock",),
        "segmenter",
    ),
}

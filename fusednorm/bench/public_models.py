"""Models as their libraries define them, each with a seeded batch and a loss. A CPU gets the large ones cut down."""

import importlib
from collections.abc import Callable
from functools import partial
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
    vocabulary: int = 0
    has_half_weights: bool = False  # and then runs without autocast
    liger: str | None = None  # the name of its family, if Liger can patch it

    def model(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return self.build(importlib.import_module(self.library)).train()

    def batch(self, size: int, device: torch.device, seed: int = 0) -> tuple[tuple[Tensor, ...], Tensor]:
        """The model's arguments, and the target."""
        generator, shape = torch.Generator().manual_seed(seed), (size, *self.item)

        def below(bound: int, *sizes: int) -> Tensor:
            return torch.randint(bound, sizes, generator=generator).to(device)

        if self.kind == "language":
            tokens = below(self.vocabulary, *shape)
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
# Qwen3-0.6B and Llama-3.2-1B, with a vocabulary that is cut so that the loss does not hide the layers.
_BOTH = {"vocab_size": 32000, "num_key_value_heads": 8, "use_cache": False}
FULL_QWEN3 = _BOTH | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
FULL_QWEN3 |= {"num_attention_heads": 16, "head_dim": 128}
FULL_LLAMA = _BOTH | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
FULL_LLAMA |= {"num_attention_heads": 32}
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


def _language(
    model: str, config: str, block: str, options: dict[str, Any], batch: int, tokens: int, **others: Any
) -> PublicModel:
    def build(hub: Any) -> nn.Module:
        return getattr(hub, model)(getattr(hub, config)(**options))

    vocabulary = options.get("vocab_size", 30000)
    return PublicModel("transformers", build, 8, batch, (tokens,), (block,), "language", vocabulary, **others)


def _from_timm(name: str, block: str, **options: Any) -> PublicModel:
    return PublicModel("timm", lambda timm: timm.create_model(name, **options), 8, 128, _IMAGE, (block,))


_qwen3 = partial(_language, "Qwen3ForCausalLM", "Qwen3Config", "Qwen3DecoderLayer", liger="qwen3")
_llama = partial(_language, "LlamaForCausalLM", "LlamaConfig", "LlamaDecoderLayer", liger="llama")
_gpt2 = partial(_language, "GPT2LMHeadModel", "GPT2Config", "GPT2Block")
_bert = partial(_language, "BertForMaskedLM", "BertConfig", "BertLayer")

MODELS = {
    "resnet50": PublicModel("torchvision.models", lambda vision: vision.resnet50(), 8, 256, _IMAGE, ("Bottleneck",)),
    "mobilenet_v2": PublicModel(
        "torchvision.models", lambda vision: vision.mobilenet_v2(), 8, 256, _IMAGE, ("InvertedResidual",)
    ),
    "efficientnet_b0": PublicModel(
        "timm",
        lambda timm: timm.create_model("efficientnet_b0"),
        8,
        256,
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
    "convnext_tiny": _from_timm("convnext_tiny", "ConvNeXtBlock"),
    "swin_tiny": _from_timm("swin_tiny_patch4_window7_224", "SwinTransformerBlock"),
    "vit_small": _from_timm("vit_small_patch16_224", "Block"),
    "vit_base": _from_timm("vit_base_patch16_224", "Block", depth=2),
    "bert": _bert({"num_hidden_layers": 2, "vocab_size": 1024}, 32, 128),
    "gpt2": _gpt2({"n_layer": 2, "vocab_size": 1024, "use_cache": False}, 8, 128),
    "llama": _llama(QWEN3, 4, 256),
    "qwen3": _qwen3(QWEN3, 4, 256),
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
_AT_FULL_SIZE = {
    "vit_base": _from_timm("vit_base_patch16_224", "Block"),
    "bert": _bert({}, 32, 512),
    "gpt2": _gpt2({"use_cache": False}, 8, 1024),
    "llama": _llama(FULL_LLAMA, 4, 2048, has_half_weights=True),
    "qwen3": _qwen3(FULL_QWEN3, 4, 2048, has_half_weights=True),
    "unet": MODELS["unet"]._replace(
        build=lambda diffusers: diffusers.UNet2DModel(64, block_out_channels=(128, 256, 384, 512)),
        gpu_batch=64,
        item=(3, 64, 64),
    ),
}


def public_model(name: str, on_gpu: bool) -> PublicModel:
    return _AT_FULL_SIZE.get(name, MODELS[name]) if on_gpu else MODELS[name]

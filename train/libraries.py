"""Any model through Hydra's `_target_`, and the targets of the ready configs."""

import importlib
import os
import sys
from functools import partial
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.nn import functional as F

from .data import Data
from .settings import UsageError, briefly


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    return logits[0] if isinstance(logits, tuple | list) else logits


def instantiated(config: dict[str, Any], data: Data) -> nn.Module:
    """A value of data.classes, data.channels or data.is_text stands for what the data turned out to have."""
    facts = {"data.classes": data.classes, "data.channels": len(data.train[0][0]), "data.is_text": data.is_text}
    filled = {key: facts.get(value, value) if isinstance(value, str) else value for key, value in config.items()}
    if os.getcwd() not in sys.path:  # a console command does not look there, and that is where a user's model is
        sys.path.append(os.getcwd())
    try:
        model = instantiate(filled, _convert_="all")
    except Exception as error:
        raise UsageError(f"model: {config['_target_']} failed: {briefly(error.__cause__ or error)}") from None
    if not isinstance(model, nn.Module):
        raise UsageError(f"model: {config['_target_']} gave a {type(model).__name__}, not an nn.Module")
    return model.train()


def check_fit(model: nn.Module, batch: tuple[Tensor, Tensor], classes: int) -> None:
    x, target = batch
    try:
        with torch.no_grad():
            shape = logits_of(model.float()(x)).shape
    except Exception as error:
        raise UsageError(f"model: it cannot read a batch of shape {list(x.shape)}: {briefly(error)}") from None
    if shape[:-1] != target.shape or shape[-1] < classes:
        raise UsageError(f"model: its output has shape {list(shape)}, and the data needs {[*target.shape, classes]}")


def _as_colour_images(size: int | None, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0].expand(-1, 3, -1, -1) if inputs[0].shape[1] == 1 else inputs[0]
    return x if size is None else F.interpolate(x, size, mode="bilinear")


def _for_images(model: nn.Module, size: int | None) -> nn.Module:
    """A hook and not a wrapper, so that the state dict keeps the library's keys."""
    model.register_forward_pre_hook(partial(_as_colour_images, size))
    return model


def from_timm(name: str, pretrained: bool, size: int | None, classes: int, **options: Any) -> nn.Module:
    timm = importlib.import_module("timm")
    return _for_images(timm.create_model(name, pretrained, num_classes=classes, **options), size)


def from_torchvision(name: str, pretrained: bool, size: int | None, classes: int, **options: Any) -> nn.Module:
    models = importlib.import_module("torchvision.models")
    model = models.get_model(name, num_classes=classes, **options | {"weights": None})
    if pretrained:
        stored = models.get_model(name, **{"weights": "DEFAULT"} | options)
        weights, own = stored.state_dict(), model.state_dict()
        # All but a last layer for other classes.
        model.load_state_dict(
            {k: weights[k] if k in weights and weights[k].shape == own[k].shape else own[k] for k in own}
        )
    return _for_images(model, size)


def from_huggingface(
    name: str, pretrained: bool, size: int | None, classes: int, is_text: bool, **options: Any
) -> nn.Module:
    hub = importlib.import_module("transformers")
    kind = hub.AutoModelForCausalLM if is_text else hub.AutoModelForImageClassification
    config, unknown = hub.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options)
    if unknown := unknown.keys() & options.keys():
        raise ValueError(f"the config of {name} has no {', '.join(sorted(unknown))}")
    if is_text:
        config.use_cache = False
    else:
        config.num_labels = classes
    if pretrained:
        model = kind.from_pretrained(name, config=config, ignore_mismatched_sizes=not is_text)
    else:
        model = kind.from_config(config)
    return model if is_text else _for_images(model, size)

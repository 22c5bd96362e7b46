"""Any model through Hydra's `_target_`, and the targets of the ready configs."""

import importlib
import os
import sys
import warnings
from typing import Any, NamedTuple

import torch
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.nn import functional as F

from .data import Batch, Data
from .settings import UsageError, briefly, literal


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    return logits[0] if isinstance(logits, tuple | list) else logits


def instantiated(config: dict[str, Any], data: Data) -> nn.Module:
    """A value of data.classes, data.channels, data.is_text or data.white stands for what the data has."""
    facts: dict[str, Any] = {
        "data.classes": data.classes,
        "data.channels": len(data.train[0][0]),
        "data.is_text": data.is_text,
        "data.white": data.white,
    }
    filled = {key: facts.get(value, value) if isinstance(value, str) else value for key, value in config.items()}
    if literal(filled) != filled:  # Hydra would evaluate it, however it was escaped
        raise UsageError("model: a value cannot hold the text ${")
    if os.getcwd() not in sys.path:  # a console command does not look there, and that is where a user's model is
        sys.path.append(os.getcwd())
    try:
        model = instantiate(filled, _convert_="all")
    except Exception as error:
        raise UsageError(f"model: {config['_target_']} failed: {briefly(error.__cause__ or error)}") from None
    if not isinstance(model, nn.Module):
        raise UsageError(f"model: {config['_target_']} gave a {type(model).__name__}, not an nn.Module")
    return model.train()


def check_fit(model: nn.Module, batch: Batch, classes: int) -> None:
    x, target = batch
    try:
        with torch.no_grad():
            shape = logits_of(model.float()(x)).shape
    except Exception as error:
        raise UsageError(f"model: it cannot read a batch of shape {list(x.shape)}: {briefly(error)}") from None
    if shape[:-1] != target.shape or shape[-1] < classes:
        raise UsageError(f"model: its output has shape {list(shape)}, and the data needs {[*target.shape, classes]}")


class _Input(NamedTuple):
    """What a model expects of its images. It is a hook and not a wrapper, so the state dict keeps its keys."""

    size: int | None
    white: float | None = None  # with None, pixels pass as they are
    mean: Any = 0.0
    std: Any = 1.0

    def prepare(self, model: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        x = inputs[0].expand(-1, 3, -1, -1) if inputs[0].shape[1] == 1 else inputs[0]
        x = x if self.size is None else F.interpolate(x, self.size, mode="bilinear")
        if self.white is None:
            return x
        # An ordinary copy to a GPU would make the host wait at every step.
        mean, std = (
            torch.tensor(values, dtype=x.dtype).view(-1, 1, 1).to(x.device, non_blocking=True)
            for values in (self.mean, self.std)
        )
        return (x / self.white - mean) / std


def _for_images(model: nn.Module, expected: _Input) -> nn.Module:
    model.register_forward_pre_hook(expected.prepare)
    return model


def from_timm(
    name: str, pretrained: bool, size: int | None, classes: int, white: float | None = None, **options: Any
) -> nn.Module:
    model = importlib.import_module("timm").create_model(name, pretrained, num_classes=classes, **options)
    trained_on = (white, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]) if pretrained else ()
    return _for_images(model, _Input(size, *trained_on))


def from_torchvision(
    name: str, pretrained: bool, size: int | None, classes: int, white: float | None = None, **options: Any
) -> nn.Module:
    models = importlib.import_module("torchvision.models")
    model = models.get_model(name, num_classes=classes, **options | {"weights": None})
    if not pretrained:
        return _for_images(model, _Input(size))
    chosen = models.get_model_weights(name).verify(options.get("weights") or "DEFAULT")
    stored = models.get_model(name, **options | {"weights": chosen})
    weights, own = stored.state_dict(), model.state_dict()
    # All but a last layer for other classes.
    model.load_state_dict({k: weights[k] if k in weights and weights[k].shape == own[k].shape else own[k] for k in own})
    if hasattr(stored, "transform_input"):  # Inception and GoogLeNet rescale their input only when pretrained
        model.transform_input = stored.transform_input
    return _for_images(model, _Input(size, white, chosen.transforms().mean, chosen.transforms().std))


def _processed(hub: Any, name: str, size: int | None, white: float | None) -> _Input:
    try:
        config, _ = hub.ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        warnings.warn(f"{name} has no image processor, so its images are not normalised", stacklevel=1)
        return _Input(size)
    normalises = config.get("do_normalize", True)
    return _Input(size, white, *(config.get(key, 0.5) for key in ("image_mean", "image_std") if normalises))


def from_huggingface(
    name: str,
    pretrained: bool,
    size: int | None,
    classes: int,
    is_text: bool,
    white: float | None = None,
    **options: Any,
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
    if is_text:
        return model
    return _for_images(model, _processed(hub, name, size, white) if pretrained else _Input(size))

"""Reads checkpoints, and says what is wrong with one that will not do."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from .settings import UsageError, briefly

CHECKPOINT_FORMAT = 1


def read(path: Path, setting: str) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface anywhere in the unpickler
        raise UsageError(f"{setting}: {path} is not a checkpoint, or is damaged: {briefly(error)}") from None
    if isinstance(stored, dict) and stored and all(isinstance(value, torch.Tensor) for value in stored.values()):
        return {"state_dict": {f"model.{key}": value for key, value in stored.items()}}
    if not (isinstance(stored, dict) and isinstance(stored.get("state_dict"), dict)):
        raise UsageError(f"{setting}: {path} is neither a state dict nor a checkpoint of Lightning's")
    return stored


def load_weights(model: nn.Module, stored: dict[str, Any], path: Path, setting: str) -> None:
    try:
        model.load_state_dict({key.removeprefix("model."): value for key, value in stored["state_dict"].items()})
    except RuntimeError as error:
        raise UsageError(f"{setting}: {path} is not a checkpoint of this model: {briefly(error)}") from None

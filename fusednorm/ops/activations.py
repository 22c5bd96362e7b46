"""The table of activations: how torch spells each one, and its derivative. Each back end has kernels for all."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm.kernels.contracts import SATURATED, Activation


class Entry(NamedTuple):
    function: Callable[..., Tensor]
    options: dict[str, Any]  # those that differ from the function's defaults
    gradient: Callable[[Tensor, Tensor, float], Tensor]  # from dy, the activation's argument and the negative slope


def _through_gated(dy: Tensor, z: Tensor, linear: float, cubic: float) -> Tensor:
    """SiLU and the tanh form of GELU are both z * sigmoid(linear * z + cubic * z³)."""
    z = z.clamp(-SATURATED, SATURATED)
    sigmoid = (z * (linear + cubic * z * z)).sigmoid()
    return dy * sigmoid * (1 + z * (linear + 3 * cubic * z * z) * (1 - sigmoid))


def _through_gelu(dy: Tensor, z: Tensor, _: float) -> Tensor:
    return dy * (torch.special.ndtr(z) + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi))


_TANH = math.sqrt(8 / math.pi)
TABLE = {
    "relu": Entry(F.relu, {}, lambda dy, z, _: dy.masked_fill(z <= 0, 0)),
    "relu6": Entry(F.relu6, {}, lambda dy, z, _: dy.masked_fill((z <= 0) | (z >= 6), 0)),
    "leaky_relu": Entry(F.leaky_relu, {}, lambda dy, z, slope: dy.where(z > 0, dy * slope)),
    "hardswish": Entry(F.hardswish, {}, lambda dy, z, _: (dy * (z / 3 + 0.5)).where(z < 3, dy).masked_fill(z <= -3, 0)),
    "sigmoid": Entry(torch.sigmoid, {}, lambda dy, z, _: dy * z.sigmoid() * (1 - z.sigmoid())),
    "silu": Entry(F.silu, {}, lambda dy, z, _: _through_gated(dy, z, 1.0, 0.0)),
    "gelu": Entry(F.gelu, {}, _through_gelu),
    "gelu_tanh": Entry(
        F.gelu, {"approximate": "tanh"}, lambda dy, z, _: _through_gated(dy, z, _TANH, 0.044715 * _TANH)
    ),
}


def activate(z: Tensor, activation: Activation) -> Tensor:
    name, negative_slope = activation
    if name is None:
        return z
    return F.leaky_relu(z, negative_slope) if name == "leaky_relu" else TABLE[name].function(z, **TABLE[name].options)


def through_activation(dy: Tensor, z: Tensor, activation: Activation) -> Tensor:
    return dy if activation.name is None else TABLE[activation.name].gradient(dy, z, activation.negative_slope)

"""The activations as torch's own operators, and their derivatives."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm.kernels.contracts import Activation

_WITHOUT_OPTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
}


def activate(z: Tensor, activation: Activation) -> Tensor:
    name, negative_slope = activation
    if name is None:
        return z
    if name == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else _WITHOUT_OPTIONS[name](z)


def through_activation(dy: Tensor, z: Tensor, activation: Activation) -> Tensor:
    name, negative_slope = activation
    if name is None:
        return dy
    if name in ("relu", "relu6"):
        return dy.masked_fill((z <= 0) | (z >= 6) if name == "relu6" else z <= 0, 0)
    if name == "leaky_relu":
        return dy.where(z > 0, dy * negative_slope)
    if name == "hardswish":
        return (dy * (z / 3 + 0.5)).where(z < 3, dy).masked_fill(z <= -3, 0)
    if name == "sigmoid":
        return dy * z.sigmoid() * (1 - z.sigmoid())
    if name == "gelu":
        return dy * (torch.special.ndtr(z) + z * (-0.5 * z * z).exp() / math.sqrt(2 * math.pi))
    # SiLU and the tanh form of GELU are both z * sigmoid(linear * z + cubic * z³).
    linear, cubic = (1.0, 0.0) if name == "silu" else (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
    sigmoid = (z * (linear + cubic * z * z)).sigmoid()
    return dy * sigmoid * (1 + z * (linear + 3 * cubic * z * z) * (1 - sigmoid))

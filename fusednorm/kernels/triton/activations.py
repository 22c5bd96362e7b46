"""Activations and their derivatives."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-z))


@triton.jit
def _normal_distribution(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)  # keeps a NaN, as torch does
    elif ACTIVATION == "silu":
        z *= _sigmoid(z)
    elif ACTIVATION == "gelu":
        z *= _normal_distribution(z)
    return z


@triton.jit
def through_activation(dy: tl.tensor, z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif ACTIVATION == "silu":
        sigmoid = _sigmoid(z)
        dy *= sigmoid * (1.0 + z * (1.0 - sigmoid))
    elif ACTIVATION == "gelu":
        dy *= _normal_distribution(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    return dy

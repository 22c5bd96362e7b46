"""Activations and their derivatives."""

import triton
import triton.language as tl

from fusednorm.kernels import contracts

SATURATED = tl.constexpr(contracts.SATURATED)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-z))


@triton.jit
def _normal_distribution(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _tanh_gelu_argument(z: tl.tensor, CUBIC: tl.constexpr) -> tl.tensor:
    """Of a sigmoid, since (1 + tanh(u)) / 2 is sigmoid(2u). With CUBIC 3, z times its slope."""
    return z * 1.5957691216057308 * (1.0 + z * z * (0.044715 * CUBIC))


@triton.jit
def activate(z: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)  # keeps a NaN, as torch does
    elif ACTIVATION == "relu6":
        z = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))
    elif ACTIVATION == "leaky_relu":
        z = tl.where(z < 0, z * tl.full((), negative_slope, z.dtype), z)
    elif ACTIVATION == "hardswish":
        z *= tl.where(z < -3, 0.0, tl.where(z > 3, 1.0, (z + 3.0) * (1 / 6)))
    elif ACTIVATION == "sigmoid":
        z = _sigmoid(z)
    elif ACTIVATION == "silu":
        z *= _sigmoid(z)
    elif ACTIVATION == "gelu":
        z *= _normal_distribution(z)
    elif ACTIVATION == "gelu_tanh":
        z *= _sigmoid(_tanh_gelu_argument(z, 1))
    return z


@triton.jit
def through_activation(dy: tl.tensor, z: tl.tensor, negative_slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif ACTIVATION == "relu6":
        dy = tl.where((z <= 0) | (z >= 6), 0.0, dy)
    elif ACTIVATION == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * tl.full((), negative_slope, z.dtype))
    elif ACTIVATION == "hardswish":
        dy = tl.where(z <= -3, 0.0, tl.where(z < 3, dy * (z * (1 / 3) + 0.5), dy))
    elif ACTIVATION == "sigmoid":
        sigmoid = _sigmoid(z)
        dy *= sigmoid * (1.0 - sigmoid)
    elif ACTIVATION == "silu":
        sigmoid = _sigmoid(z)
        dy *= sigmoid * (1.0 + z * (1.0 - sigmoid))
    elif ACTIVATION == "gelu":
        dy *= _normal_distribution(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":
        z = tl.where(z < -SATURATED, -SATURATED, tl.where(z > SATURATED, SATURATED, z))  # or its cube would overflow
        sigmoid = _sigmoid(_tanh_gelu_argument(z, 1))
        dy *= sigmoid * (1.0 + _tanh_gelu_argument(z, 3) * (1.0 - sigmoid))
    return dy

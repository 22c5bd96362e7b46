"""Activations and their derivatives on vectors: polynomials in float32, libm in float64."""

import math

from fusednorm.kernels.contracts import ACTIVATIONS, SATURATED
from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.vector import (
    LANES,
    Vector,
    copysign,
    fma,
    full,
    is_double,
    lane,
    power_of_two,
    where,
    with_lane,
)

NONE, RELU, SILU, GELU, GELU_TANH, RELU6, LEAKY_RELU, HARDSWISH, SIGMOID = range(len(ACTIVATIONS))
NO_ACTIVATION = (NONE, 0.0)
# Adding this leaves the nearest integer, plus float32's exponent bias, in the low bits.
ROUNDER = 1.5 * 2**23 + 127
# In float32, exp stops well short of subnormals, which are slow. At the other end its power of two is inf.
LEAST_EXPONENT, OVERFLOWING_EXPONENT = -80.0, 88.75
# Minimax coefficients of (2**r - 1) / r for |r| <= 1/2: 2**r to within 9.2e-8 of itself.
C1, C2, C3, C4, C5 = 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647291
LOG2_E, SQRT_HALF, NORMAL_PEAK = 1 / math.log(2), math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
TANH_GELU_LINEAR = 4 * NORMAL_PEAK
TANH_GELU_CUBIC = 0.044715 * TANH_GELU_LINEAR


@inlined
def _exp_factors(t: Vector) -> tuple[Vector, Vector]:
    """Returns two factors of exp(t), for t from `LEAST_EXPONENT` to `OVERFLOWING_EXPONENT`."""
    biased = fma(t, LOG2_E, ROUNDER)
    r = fma(t, LOG2_E, ROUNDER - biased)
    # Estrin's scheme: these loops wait on the length of the chain, not on the number of operations.
    square = r * r
    return fma(fma(fma(r, C5, C4), square, fma(r, C3, C2)), square, fma(r, C1, 1)), power_of_two(biased)


@inlined
def _exp_by_libm(t: Vector) -> Vector:
    for i in range(LANES):
        t = with_lane(t, i, math.exp(lane(t, i)))
    return t


@inlined
def _decay(t: Vector) -> Vector:
    """Returns exp(t), for t <= 0."""
    if is_double(t):
        return _exp_by_libm(t)
    series, power = _exp_factors(t)
    return where(t < LEAST_EXPONENT, 0, series * power)


@inlined
def _times_sigmoid(value: Vector, z: Vector) -> Vector:
    """Far below 0 the divisor is inf, which gives the right limit."""
    if is_double(z):
        return value / (1 + _exp_by_libm(z * -1))
    z = where(z < -OVERFLOWING_EXPONENT, -OVERFLOWING_EXPONENT, z)
    z = where(z > -LEAST_EXPONENT, -LEAST_EXPONENT, z)
    series, power = _exp_factors(z * -1)
    return value / fma(series, power, 1)


@inlined
def _normal(z: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution and density."""
    bell = _decay(z * z * -0.5)
    if is_double(z):
        for i in range(LANES):
            z = with_lane(z, i, 0.5 * math.erfc(-SQRT_HALF * lane(z, i)))
        return z, bell * NORMAL_PEAK
    # Abramowitz and Stegun 7.1.26: erfc to within 1.5e-7.
    t = 1 / fma(copysign(z, 1), 0.3275911 * SQRT_HALF, 1)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * bell * 0.5
    return where(z < 0, tail, 1 - tail), bell * NORMAL_PEAK


@inlined
def _tanh_gelu_argument(z: Vector) -> Vector:
    """Of a sigmoid, since (1 + tanh(u)) / 2 is sigmoid(2u)."""
    return z * fma(z * z, TANH_GELU_CUBIC, TANH_GELU_LINEAR)


@inlined
def _silu(z: Vector) -> Vector:
    return _times_sigmoid(z, z)


@inlined
def _silu_slope(z: Vector) -> Vector:
    sigmoid = _times_sigmoid(full(z, 1), z)
    return sigmoid * fma(z, 1 - sigmoid, 1)


@inlined
def _other(z: Vector, code: int) -> Vector:
    if code == HARDSWISH:
        return z * where(z < -3, 0, where(z > 3, 1, (z + 3) * (1 / 6)))
    if code == GELU:
        return z * _normal(z)[0]
    return _times_sigmoid(full(z, 1), z) if code == SIGMOID else _times_sigmoid(z, _tanh_gelu_argument(z))


@inlined
def _through_other(dy: Vector, z: Vector, code: int) -> Vector:
    if code == HARDSWISH:
        return where(z <= -3, 0, where(z < 3, dy * fma(z, 1 / 3, 0.5), dy))
    if code == GELU:
        distribution, density = _normal(z)
        return dy * fma(z, density, distribution)
    z = where(z < -SATURATED, -SATURATED, where(z > SATURATED, SATURATED, z))  # or its cube would overflow
    sigmoid = _times_sigmoid(full(z, 1), _tanh_gelu_argument(z) if code == GELU_TANH else z)
    if code == SIGMOID:
        return dy * sigmoid * (1 - sigmoid)
    inner_slope = z * fma(z * z, 3 * TANH_GELU_CUBIC, TANH_GELU_LINEAR)
    return dy * sigmoid * fma(inner_slope, 1 - sigmoid, 1)


@inlined
def activate(z: Vector, activation: tuple[int, float]) -> Vector:
    code, negative_slope = activation
    if code == NONE:
        return z
    if code == RELU:
        return where(z < 0, 0, z)
    if code == RELU6:
        return where(z < 0, 0, where(z > 6, 6, z))
    if code == LEAKY_RELU:
        return where(z < 0, z * negative_slope, z)
    return _silu(z) if code == SILU else _other(z, code)


@inlined
def through_activation(dy: Vector, z: Vector, activation: tuple[int, float]) -> Vector:
    code, negative_slope = activation
    if code == NONE:
        return dy
    if code == RELU:
        return where(z <= 0, 0, dy)
    if code == RELU6:
        return where(where(z < 6 - z, z, 6 - z) <= 0, 0, dy)  # one mask, as joining two takes longer
    if code == LEAKY_RELU:
        return where(z > 0, dy, dy * negative_slope)
    return dy * _silu_slope(z) if code == SILU else _through_other(dy, z, code)

"""Activations and their derivatives on vectors: polynomials in float32, libm in float64."""

import math

from fusednorm.kernels.contracts import ACTIVATIONS
from fusednorm.kernels.cpu.vector import (
    LANES,
    Vector,
    copysign,
    fma,
    full,
    inlined,
    is_double,
    lane,
    power_of_two,
    subroutine,
    where,
    with_lane,
)

NONE, RELU, SILU, GELU = (ACTIVATIONS.index(name) for name in (None, "relu", "silu", "gelu"))
# Adding this leaves the nearest integer, plus float32's exponent bias, in the low bits.
ROUNDER = 1.5 * 2**23 + 127
# Minimax coefficients of (2**r - 1) / r for |r| <= 1/2: 2**r to within 9.2e-8 of itself.
C1, C2, C3, C4, C5 = 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647291
LOG2_E, SQRT_HALF, NORMAL_PEAK = 1 / math.log(2), math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@inlined
def _decay(t: Vector) -> Vector:
    """exp(t) for t <= 0."""
    if is_double(t):
        for i in range(LANES):
            t = with_lane(t, i, math.exp(lane(t, i)))
        return t
    biased = fma(t, LOG2_E, ROUNDER)
    r = fma(t, LOG2_E, ROUNDER - biased)
    # Estrin's scheme: these loops wait on the length of the chain, not on the number of operations.
    square = r * r
    series = fma(fma(fma(r, C5, C4), square, fma(r, C3, C2)), square, fma(r, C1, 1))
    return where(t < -80, 0, series * power_of_two(biased))  # stop well short of subnormals, which are slow


@inlined
def _times_sigmoid(value: Vector, z: Vector) -> Vector:
    decay = _decay(copysign(z, -1))
    return where(z < 0, value * decay, value) / (1 + decay)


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


@subroutine
def _smooth(z: Vector, activation: int) -> Vector:
    return _times_sigmoid(z, z) if activation == SILU else z * _normal(z)[0]


@subroutine
def _smooth_slope(z: Vector, activation: int) -> Vector:
    if activation == SILU:
        sigmoid = _times_sigmoid(full(z, 1), z)
        return sigmoid * fma(z, 1 - sigmoid, 1)
    distribution, density = _normal(z)
    return fma(z, density, distribution)


@inlined
def activate(z: Vector, activation: int) -> Vector:
    if activation == NONE:
        return z
    return where(z < 0, 0, z) if activation == RELU else _smooth(z, activation)


@inlined
def through_activation(dy: Vector, z: Vector, activation: int) -> Vector:
    if activation == NONE:
        return dy
    return where(z <= 0, 0, dy) if activation == RELU else dy * _smooth_slope(z, activation)

"""Activations and their derivatives on vectors: polynomials in float32, libm in float64."""

import math

from fusednorm.kernels import ACTIVATIONS
from fusednorm.kernels.cpu.vector import (
    LANES,
    Vector,
    copysign,
    fma,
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
LN2_HI = 0.693359375  # short enough that its multiples are exact
LN2_LO = math.log(2) - LN2_HI
LOG2_E, SQRT_HALF, NORMAL_PEAK = 1 / math.log(2), math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@inlined
def _decay(t: Vector) -> Vector:
    """exp(t) for t <= 0."""
    if is_double(t):
        for i in range(LANES):
            t = with_lane(t, i, math.exp(lane(t, i)))
        return t
    vanishes = t < -80  # stop well short of subnormals, which are slow
    t = where(vanishes, -80, t)
    biased = fma(t, LOG2_E, ROUNDER)
    k = biased - ROUNDER
    r = fma(k, -LN2_LO, fma(k, -LN2_HI, t))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return where(vanishes, 0, fma(fma(fma(series, r, 0.5), r, 1), r, 1) * power_of_two(biased))


@inlined
def _sigmoid(z: Vector) -> Vector:
    decay = _decay(copysign(z, -1))
    return where(z < 0, decay, 1) / (1 + decay)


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
    return z * (_sigmoid(z) if activation == SILU else _normal(z)[0])


@subroutine
def _smooth_slope(z: Vector, activation: int) -> Vector:
    if activation == SILU:
        sigmoid = _sigmoid(z)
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

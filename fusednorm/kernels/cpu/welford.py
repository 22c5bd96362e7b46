"""Centred sums around a two-float mean.

The centre `hi` comes from a sample, which spares a sweep. If the sums then show that the sample
misled, they are taken again around the mean that they gave. If they left the range, they are taken again scaled.
"""

import math

from fusednorm.kernels.contracts import GROW, LEAST_VARIANCE, MOST_SQUARES, SHRINK
from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.memory import Pointer, load_or, prefetch
from fusednorm.kernels.cpu.strips import Sums, summed_over_strip
from fusednorm.kernels.cpu.vector import Vector, any_lane, copysign, fma, full, where

# Around a larger mean, any deviation but 0 has a square in range; and growing the mean itself might overflow.
LARGEST_GROWN_MEAN = 2.0**-20


@inlined
def finite_or_zero(value: Vector) -> Vector:
    return where(value - value == 0, value, 0)


@inlined
def at_most(value: Vector, most: float) -> Vector:
    """It keeps a NaN."""
    return where(value > most, most, value)


@inlined
def slope_unless_capped(products: Vector, rstd: Vector, largest_rstd: float) -> Vector:
    return where(rstd == largest_rstd, 0, products)


@inlined
def centre(pivot: Vector, shift: Vector) -> Vector:
    """A finite float near `pivot + shift` to serve as `hi`.

    Bits far below the data's spread are dropped: `x - hi` would round them the same way for
    most x, and bias a mean that is close to zero.
    """
    mean = pivot + shift
    grid = copysign(shift * 256, mean)
    return finite_or_zero((mean - grid) + grid)


@summed_over_strip
def centred_sums(sums: Sums, at: int, live: int, x: Pointer, hi: Vector, scale: Vector, ahead: int) -> Sums:
    prefetch(x, at + ahead)
    d = fma(load_or(x, at, live, hi), scale, hi * scale * -1)  # exact, and no dearer than the subtraction
    return sums[0] + d, fma(d, d, sums[1])


@inlined
def is_off_centre(total: Vector, squares: Vector, share: Vector) -> bool:
    """Whether `hi` missed the mean by more than a standard deviation, which would cost m2 over a bit."""
    return any_lane(total * share * total * 2 > squares)


@inlined
def second_moment(squares: Vector, total: Vector, lo: Vector) -> Vector:
    """Squares about hi, moved to hi + lo. An overflow stays inf; an infinite mean gives NaN."""
    m2 = squares - where(squares == math.inf, lo - lo, total * lo)
    return where(m2 < 0, 0, m2)


@inlined
def scale_for(squares: Vector, share: Vector, hi: Vector, eps: float) -> Vector:
    """The scale at which to take these unscaled sums again; 1 if they will do."""
    grown = where(copysign(hi, 1) < LARGEST_GROWN_MEAN, full(hi, GROW), 1)
    return where(squares < MOST_SQUARES, where(fma(squares, share, eps) < LEAST_VARIANCE, grown, 1), SHRINK)


@inlined
def inverse(scale: Vector) -> Vector:
    """Without a division."""
    return where(scale < 1, GROW, where(scale > 1, SHRINK, scale))

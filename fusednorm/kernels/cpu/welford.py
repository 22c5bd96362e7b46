"""Centred sums around a two-float mean."""

import math

from fusednorm.kernels.cpu.memory import Pointer, load_or, prefetch
from fusednorm.kernels.cpu.plans import RUN
from fusednorm.kernels.cpu.tiles import Strip
from fusednorm.kernels.cpu.vector import Vector, copysign, fma, full, inlined, where


@inlined
def finite_or_zero(value: Vector) -> Vector:
    return where(value - value == 0, value, 0)


@inlined
def centre(pivot: Vector, shift: Vector) -> Vector:
    """A finite float near `pivot + shift` to serve as `hi`.

    Bits far below the data's spread are dropped: `x - hi` would round them the same way for
    most x, and bias a mean that is close to zero.
    """
    mean = pivot + shift
    grid = copysign(shift * 256, mean)
    return finite_or_zero((mean - grid) + grid)


@inlined
def shifted_sum(x: Pointer, strip: Strip, pivot: Vector) -> Vector:
    total = full(x, 0)
    for i in range(strip.steps):
        at = strip.offset + i * strip.stride
        prefetch(x, at + strip.ahead)
        total += load_or(x, at, strip.live - i * strip.shrink, pivot) - pivot
    return total


@inlined
def centred_sums(x: Pointer, strip: Strip, hi: Vector) -> tuple[Vector, Vector]:
    total = squares = full(x, 0)
    for run in range(0, strip.steps, RUN):
        run_total = run_squares = full(x, 0)
        for i in range(run, min(run + RUN, strip.steps)):
            d = load_or(x, strip.offset + i * strip.stride, strip.live - i * strip.shrink, hi) - hi
            run_total += d
            run_squares = fma(d, d, run_squares)
        total += run_total
        squares += run_squares
    return total, squares


@inlined
def second_moment(squares: Vector, total: Vector, lo: Vector) -> Vector:
    """Squares about hi, moved to hi + lo. An overflow stays inf; an infinite mean gives NaN."""
    m2 = squares - where(squares == math.inf, lo - lo, total * lo)
    return where(m2 < 0, 0, m2)

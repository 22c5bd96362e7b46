"""The innermost loops. A kernel writes one step; a decorator here runs it over a strip of memory.

Whole vectors and ragged ones get separate loops, so that the first has no masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusednorm.kernels.cpu.plans import RUN
from fusednorm.kernels.cpu.vector import LANE_BITS, LANES, Vector, inlined

Sums = tuple[Vector, Vector]


class Strip(NamedTuple):
    """`whole` vectors in runs of `run`, then `ragged` vectors of `live` lanes. Vectors are `stride` apart."""

    offset: int
    whole: int
    run: int
    run_stride: int
    stride: int
    ragged_offset: int
    ragged: int
    live: int


@inlined
def along(offset: int, length: int) -> Strip:
    live = length & (LANES - 1)
    return Strip(offset, length >> LANE_BITS, RUN, RUN * LANES, LANES, offset + length - live, min(live, 1), live)


@inlined
def down(offset: int, width: int, rows: int, stride: int) -> Strip:
    """A few short rows, taken one column of vectors at a time."""
    live = width & (LANES - 1)
    return Strip(
        offset, (width >> LANE_BITS) * rows, rows, LANES, stride, offset + width - live, rows if live else 0, live
    )


def summed_over_strip(step: Callable[..., Sums]) -> Any:
    """From `step(sums, at, live, *context)`, which adds to two sums, make `f(strip, zero, *context)`."""
    step = inlined(step)

    def walk(strip: Strip, zero: Vector, *context: Any) -> Sums:
        first = second = zero
        start, left = strip.offset, strip.whole
        while left > 0:
            sums, at, end = (zero, zero), start, start + min(left, strip.run) * strip.stride
            while at != end:
                sums = step(sums, at, LANES, *context)
                at += strip.stride
            first, second = first + sums[0], second + sums[1]
            start, left = start + strip.run_stride, left - strip.run
        sums, at, end = (zero, zero), strip.ragged_offset, strip.ragged_offset + strip.ragged * strip.stride
        while at != end:
            sums = step(sums, at, strip.live & (LANES - 1), *context)
            at += strip.stride
        return first + sums[0], second + sums[1]

    return inlined(walk)


def over_strip(step: Callable[..., None]) -> Any:
    """From `step(at, live, *context)`, make `f(strip, *context)`."""
    step = inlined(step)

    def walk(strip: Strip, *context: Any) -> None:
        start, left = strip.offset, strip.whole
        run = left if strip.run_stride == strip.run * strip.stride else strip.run
        while left > 0:
            at, end = start, start + run * strip.stride
            while at != end:
                step(at, LANES, *context)
                at += strip.stride
            start, left = start + strip.run_stride, left - run
        at, end = strip.ragged_offset, strip.ragged_offset + strip.ragged * strip.stride
        while at != end:
            step(at, strip.live & (LANES - 1), *context)
            at += strip.stride

    return inlined(walk)

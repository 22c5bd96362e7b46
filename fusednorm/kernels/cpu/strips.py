"""The innermost loops. A kernel writes one step; a decorator here runs it over a strip of memory.

Whole vectors and ragged ones get separate loops, so that the first has no masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.plans import RUN
from fusednorm.kernels.cpu.vector import LANE_BITS, LANES, Vector

Sums = tuple[Vector, Vector]


class Strip(NamedTuple):
    """`runs` of whole vectors, each `run` long but the `last`; then `ragged` vectors of `live` lanes.

    Vectors are `stride` apart.
    """

    offset: int
    runs: int
    run: int
    last: int
    run_stride: int
    stride: int
    ragged_offset: int
    ragged: int
    live: int


@inlined
def along(offset: int, length: int) -> Strip:
    whole, live = length >> LANE_BITS, length & (LANES - 1)
    runs, last = (whole + RUN - 1) // RUN, (whole - 1) % RUN + 1
    return Strip(offset, runs, RUN, last, RUN * LANES, LANES, offset + length - live, min(live, 1), live)


@inlined
def down(offset: int, width: int, rows: int, stride: int) -> Strip:
    """A few short rows, taken one column of vectors at a time."""
    runs, live = width >> LANE_BITS, width & (LANES - 1)
    return Strip(offset, runs, rows, rows, LANES, stride, offset + width - live, rows if live else 0, live)


def summed_over_strip(step: Callable[..., Sums]) -> Any:
    """From `step(sums, at, live, *context)`, which adds to two sums, make `f(strip, zero, *context)`."""
    step = inlined(step)

    def walk(strip: Strip, zero: Vector, *context: Any) -> Sums:
        totals, start, runs = (zero, zero), strip.offset, strip.runs
        while runs > 0:
            sums, at, left = (zero, zero), start, strip.run if runs > 1 else strip.last
            while True:
                sums = step(sums, at, LANES, *context)
                at, left = at + strip.stride, left - 1
                if left <= 0:
                    break
            totals = totals[0] + sums[0], totals[1] + sums[1]
            start, runs = start + strip.run_stride, runs - 1
        at, left = strip.ragged_offset, strip.ragged
        while left > 0:
            totals = step(totals, at, strip.live & (LANES - 1), *context)
            at, left = at + strip.stride, left - 1
        return totals

    return inlined(walk)


def over_strip(step: Callable[..., None]) -> Any:
    """From `step(at, live, *context)`, make `f(strip, *context)`."""
    step = inlined(step)

    def walk(strip: Strip, *context: Any) -> None:
        start, runs = strip.offset, strip.runs
        while runs > 0:
            at, left = start, strip.run if runs > 1 else strip.last
            while True:
                step(at, LANES, *context)
                at, left = at + strip.stride, left - 1
                if left <= 0:
                    break
            start, runs = start + strip.run_stride, runs - 1
        at, left = strip.ragged_offset, strip.ragged
        while left > 0:
            step(at, strip.live & (LANES - 1), *context)
            at, left = at + strip.stride, left - 1

    return inlined(walk)

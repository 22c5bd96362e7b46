"""How work is cut into tasks. Every rule depends on the shape alone, never on the thread count."""

from functools import lru_cache
from typing import NamedTuple

from fusednorm.kernels.cpu.vector import LANES
from fusednorm.layout import SHAPES_CACHED, ChannelView

# A unit is what one vector of coefficients serves: one channel, or 16 where channels interleave.
MOST_UNITS = 32
# A first guess at a mean takes at most this many values.
SAMPLE = 256
# Sums are nested, RUN vectors within a SPAN of values, so that no chain of additions is long.
RUN, SPAN = 16, 4096
# A tile may be read twice, so it should stay in the second-level cache.
TILE_ELEMENTS = 131072
ENOUGH_TASKS = 16
# A block of rows keeps its own float32 sums for weight and bias: 64 rows hold them to a sixteenth
# of a half input, and 512 bound their rounding error.
FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS = 64, 512


class Tiling(NamedTuple):
    """A task is a tile of `rows` of outer, `block` channels and `span` of inner, in one sample."""

    tasks: int
    parts: int
    geometry: tuple[int, ...]  # outer, channels, inner, rows, block, span, rows in a strip


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _even_share(extent: int, most: int) -> int:
    pieces = cdiv(extent, most)
    return cdiv(extent, pieces + pieces % 2 if pieces > 1 else 1)


def _strip_rows(view: ChannelView) -> int:
    """Short rows are read a few at once, while a unit's coefficients stay in registers.

    Rows far apart fall in the same cache sets: eight 7x7 planes at once take twice as long as two.
    """
    if view.inner == 1:
        return 8 if view.channels < 1024 else 4
    if view.outer == 1 or view.inner > SAMPLE:
        return 1
    return 4 if view.inner <= 2 * LANES else 2


@lru_cache(SHAPES_CACHED)
def tiling(view: ChannelView) -> Tiling:
    samples, outer, channels, inner, _ = view
    if not view.numel:
        return Tiling(0, 0, (outer, channels, inner, 1, 1, 1, 1))
    if inner == 1:
        unit, span, rows = LANES, 1, cdiv(_even_share(outer, 256), 8) * 8
        units = MOST_UNITS
    else:
        unit, span = 1, cdiv(_even_share(inner, SPAN), LANES) * LANES
        rows = _even_share(outer, min(64, 2 * SPAN // span))
        units = max(1, min(MOST_UNITS, TILE_ELEMENTS // (rows * span)))
    parts = cdiv(outer, rows) * cdiv(inner, span)
    # Narrower blocks give the threads more tasks, down to runs of a few cache lines.
    while units * unit * span > 128 and units > 1 and samples * parts * cdiv(channels, units * unit) < ENOUGH_TASKS:
        units //= 2
    block = _even_share(cdiv(channels, unit), units) * unit
    strip_rows = _strip_rows(view)
    return Tiling(
        samples * parts * cdiv(channels, block), parts, (outer, channels, inner, rows, block, span, strip_rows)
    )


def rows_per_block(rows: int) -> int:
    return _even_share(rows, max(FEWEST_BLOCK_ROWS, min(MOST_BLOCK_ROWS, rows // (4 * ENOUGH_TASKS))))


def sums_by_columns(rows: int, width: int) -> bool:
    """Whether blocks of rows are too few to share out, so that weight and bias get their own sweep."""
    return rows < 4 * FEWEST_BLOCK_ROWS and width >= SPAN

"""How work is cut into tasks. Every rule depends on the shape alone, never on the thread count."""

from functools import lru_cache
from typing import NamedTuple

from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import ChannelView

# A unit is what one vector of coefficients serves: one channel, or LANES of them where channels interleave.
MOST_UNITS = 32
# A first guess at a mean takes at most this many values.
SAMPLE = 256
# Sums are nested, RUN vectors within a SPAN of values, so that no chain of additions is long.
RUN, SPAN = 16, 4096
# A slab is read twice, from up to five tensors, so it should be a small part of the second-level cache.
SLAB_ELEMENTS = 32768
# Memory is prefetched this far ahead, and is slow to read in runs shorter than this.
AHEAD = 1024
ENOUGH_TASKS = 16
# A block of rows keeps its own float32 sums for weight and bias: 64 rows hold them to a sixteenth
# of a half input, and 512 bound their rounding error.
FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS = 64, 512


class Geometry(NamedTuple):
    """A view, and its tiles: `rows` of outer, `block` channels and `span` of inner, in one sample."""

    samples: int
    outer: int
    channels: int
    inner: int
    pool: int
    rows: int
    block: int
    span: int
    row_step: int  # rows in a strip
    parts: int  # tiles that share a channel
    bundle: int  # channels whose parts one task merges


class Tiling(NamedTuple):
    tiles: int
    bundles: int
    slabs: int
    geometry: Geometry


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
        return 4
    if view.outer == 1 or view.inner > SAMPLE:
        return 1
    return 4 if view.inner <= 32 else 2


def _block(view: ChannelView, unit: int, units: int) -> int:
    """Channels in a tile. Where they do not interleave, a tile holds whole groups or an exact share of one."""
    if view.inner == 1:
        return _even_share(cdiv(view.channels, unit), units) * unit
    if view.pool > units:
        return max(n for n in range(1, units + 1) if view.pool % n == 0)
    return _even_share(view.channels // view.pool, units // view.pool) * view.pool


def merging(view: ChannelView, parts: int) -> Tiling:
    """No tiles: only the merge of `parts` states."""
    bundle = LANES * view.pool
    return Tiling(0, view.samples * cdiv(view.channels, bundle), 0, Geometry(*view, 1, 1, 1, 1, parts, bundle))


@lru_cache(256)  # backward asks again
def tiling(view: ChannelView) -> Tiling:
    samples, outer, channels, inner, pool = view
    if not view.numel:
        return merging(view, 0)
    if inner == 1:
        unit, span, rows = LANES, 1, cdiv(_even_share(outer, 256), 8) * 8
        units = 512 // LANES
    else:
        unit, span = 1, cdiv(_even_share(inner, SPAN), LANES) * LANES
        rows = _even_share(outer, min(64, 2 * SPAN // span))
        units = min(MOST_UNITS, max(SLAB_ELEMENTS // (outer * inner), cdiv(AHEAD, inner)))
    parts = cdiv(outer, rows) * cdiv(inner, span)
    # Narrower blocks give the threads more tasks, down to runs of a few cache lines.
    while units * unit * span > 128 and units > 1 and samples * parts * cdiv(channels, units * unit) < ENOUGH_TASKS:
        units //= 2
    block = _block(view, unit, units)
    bundle = LANES * pool if inner == 1 else max(block, pool)
    bundles = samples * cdiv(channels, bundle)
    geometry = Geometry(*view, rows, block, span, _strip_rows(view), parts, bundle)
    return Tiling(samples * parts * cdiv(channels, block), bundles, samples if inner == 1 else bundles, geometry)


def row_blocks(rows: int, groups: int) -> tuple[int, int]:
    """Rows in a block that sums weight and bias gradients for itself, and the blocks in a group of `rows`."""
    wanted = rows * groups // (4 * ENOUGH_TASKS)
    block_rows = _even_share(rows, max(FEWEST_BLOCK_ROWS, min(MOST_BLOCK_ROWS, wanted)))
    return block_rows, cdiv(rows, block_rows)


def has_too_few_blocks(rows: int, width: int) -> bool:
    """To share out, so that the sums for weight and bias had better get their own sweep, by columns."""
    return rows < 4 * FEWEST_BLOCK_ROWS and width >= SPAN


def column_blocks(view: ChannelView) -> tuple[int, int]:
    """Vectors of columns in a block that sums weight and bias gradients for itself, and the number of blocks."""
    vectors = view.samples * cdiv(view.channels, LANES)
    each = max(4, min(64, vectors // (4 * ENOUGH_TASKS)))
    return each, cdiv(vectors, each)

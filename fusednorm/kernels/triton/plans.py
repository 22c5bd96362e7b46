"""Launch rules. No autotuning: it stalls the first steps and would repeat in-place updates.

Compile-time constants never depend on the number of rows or samples, so a new batch size reuses
the kernels already built.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fusednorm.kernels.layout import ChannelView, RowView

# A loop adds at most this many values to one float32 sum, which bounds its rounding error.
MOST_STEPS = 512
# More waves than the fewest are tried, as their last one may be fuller.
WAVES_TRIED = 8
SUMMING_WARPS = 4


@dataclass(frozen=True)
class Rules:
    """Sizes are in elements. `fusednorm-bench task=sweep` times the alternatives."""

    forward_tile: int = 2048  # at least this much for a program, so narrow rows share one
    forward_per_thread: int = 32
    widest_forward: int = 16384  # wider rows do not fit in registers, and stream
    stream_tile: int = 8192
    backward_tile: int = 2048
    backward_per_thread: int = 16
    backward_stages: int = 1
    widest_backward: int = 8192
    channel_tile: int = 2048
    channel_per_thread: int = 16
    channel_block: int = 64  # interleaved channels in a tile: 128 bytes of a half type
    channel_widest_packed: int = 64  # planes up to this size share aligned loads, if theirs would be narrow
    channel_fewest_steps: int = 4  # spreads a program's set-up and its final reduction


rules = Rules()


class Tiling(NamedTuple):
    """Work is `columns` of tiles, each `steps` long."""

    warps: int
    constants: dict[str, int]
    columns: int
    steps: int


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _warps(tile: int, per_thread: int) -> int:
    return max(1, min(16, tile // (32 * per_thread)))


def _alignment(extent: int) -> int:
    # Triton only notices multiples of 16, but 8 half values already fill a 128-bit load.
    return math.gcd(extent, 8)


def parts_for(tiling: Tiling, wave: int, fewest_steps: int = 1) -> int:
    """How many programs share each column, so that the launch comes to whole waves.

    A few programs left over would run on an almost idle card, and take as long as a full wave.
    """
    _, _, columns, steps = tiling
    if not columns * steps:
        return 0
    fewest, most = cdiv(steps, MOST_STEPS), cdiv(steps, fewest_steps)
    first = cdiv(fewest * columns, wave)

    def duration(parts: int) -> int:  # set-up and the final reduction count as a step
        return cdiv(parts * columns, wave) * (cdiv(steps, parts) + 1)

    return min((min(most, waves * wave // columns) for waves in range(first, first + WAVES_TRIED)), key=duration)


def _row_constants(view: RowView) -> dict[str, int]:
    steps = (view.width, *view.dense, *view.x, *view.gate, *view.dy)
    return {"ALIGN": _alignment(math.gcd(*steps)), "STRIDED": not view.is_plain, "GROUPED": view.groups > 1}


def rows_forward_tiling(view: RowView, gated: bool) -> Tiling:
    """A program takes one tile, so there are many short waves. A gate needs registers of its own."""
    load = 2 if gated else 1
    stream = view.width > rules.widest_forward // load
    block = rules.stream_tile // load if stream else _power_of_2(view.width)
    tile_rows = 1 if stream else max(1, rules.forward_tile // max(block, 8))
    warps = _warps(tile_rows * max(block, 8), (16 if stream else rules.forward_per_thread) // load)
    constants = {"ROWS": tile_rows, "BLOCK": block, "STREAM": stream, **_row_constants(view)}
    return Tiling(warps, constants, cdiv(view.rows, tile_rows), 1)


def rows_backward_tiling(view: RowView, activated: bool) -> Tiling:
    """A row wider than BLOCK is cut into columns, and each group has its own. An activation needs more registers."""
    load = 2 if activated else 1
    block = _power_of_2(view.width) if view.width <= rules.widest_backward // load else rules.backward_tile
    tile_rows = max(1, rules.backward_tile // max(block, 8))
    constants = {"ROWS": tile_rows, "BLOCK": block, "STAGES": rules.backward_stages, **_row_constants(view)}
    warps = _warps(tile_rows * max(block, 8), rules.backward_per_thread // load)
    return Tiling(warps, constants, cdiv(view.width, block) * view.groups, cdiv(view.rows // view.groups, tile_rows))


def row_sums_tiling(view: RowView) -> Tiling:
    block = rules.stream_tile // 2
    return Tiling(_warps(block, 16), {"BLOCK": block, **_row_constants(view)}, view.rows, cdiv(view.width, block))


def channel_tiling(view: ChannelView) -> Tiling:
    samples, outer, channels, inner, _ = view
    tile, planes = rules.channel_tile, 1
    if inner == 1:
        block_c = min(_power_of_2(channels), rules.channel_block)
    elif inner % 4 and inner <= rules.channel_widest_packed and channels % 8 == 0 and outer > 1:
        planes, block_c = 8, _power_of_2(8 * inner)
    else:
        # Short planes are flattened over several rows of outer, and share a tile with their neighbours.
        block_c = tile // min(tile, max(16, _power_of_2(inner) * (8 if outer > 1 else 1)))
    block_r, interleaved = max(1, tile // block_c), inner == 1 or planes > 1
    # Masked lanes count too: their offsets are computed before they are discarded.
    overhang = (2 * block_r * (inner if interleaved else 1) + inner) * channels + block_c * inner
    constants = {
        "BLOCK_C": block_c,
        "BLOCK_R": block_r,
        "ALIGN": _alignment(channels if interleaved else inner),
        "INTERLEAVED": interleaved,
        "PLANES": planes,
        "HUGE": view.numel + overhang >= 2**31,
    }
    columns = samples * cdiv(channels, planes if planes > 1 else block_c)
    return Tiling(
        _warps(tile, rules.channel_per_thread),
        constants,
        columns,
        cdiv(outer if interleaved else outer * inner, block_r),
    )


def channel_split(tiling: Tiling, wave: int, multiprocessors: int) -> tuple[int, int]:
    """The parts of a column, and the length of r in each."""
    fewest_steps = max(1, min(rules.channel_fewest_steps, tiling.steps * tiling.columns // multiprocessors))
    steps_each = max(1, cdiv(tiling.steps, parts_for(tiling, wave, fewest_steps) or 1))
    return cdiv(tiling.steps, steps_each), steps_each * tiling.constants["BLOCK_R"]


def summing_tile(slots: int, parts: int, pool: int) -> dict[str, int]:
    """The constants of a kernel that adds up partial results.

    Such a kernel waits on latency, so it takes many terms at once, unless slots are many and parts few.
    Eight neighbouring floats are the least that memory delivers.
    """
    members = min(_power_of_2(pool), 32)
    lanes, size = (256, 256) if slots > 4096 and parts < 32 else (max(members, 8), 1024)
    return {"POOL": pool, "TERMS": size // lanes, "OUTPUTS": lanes // members, "MEMBERS": members}

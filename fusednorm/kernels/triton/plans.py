"""How rows are cut into tiles, and what all plans share. Nothing is timed here: that would stall the first steps.

A row kernel's constants never depend on the number of rows, so a new batch size reuses the kernels already built.
"""

import math
from typing import NamedTuple

from fusednorm.kernels.layout import RowView
from fusednorm.kernels.triton.rules import Rules

# A loop adds at most this many values to one float32 sum, which bounds its rounding error.
MOST_STEPS = 512
# More waves than the fewest are tried, as their last one may be fuller.
WAVES_TRIED = 8
SUMMING_WARPS = 4
# A part keeps float32 sums for weight and bias. Over this many rows they come to a twelfth of a half input.
FEWEST_PART_ROWS = 48
BUSY_WARPS = 16  # on each SM, which is what kernels of 128 registers get


class Tiling(NamedTuple):
    """Work is `columns` of tiles, each `steps` long."""

    warps: int
    constants: dict[str, int]
    columns: int
    steps: int


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def warps_for(tile: int, per_thread: int) -> int:
    return max(1, min(16, tile // (32 * per_thread)))


def alignment(extent: int) -> int:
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


def most_summing_parts(view: RowView, tiling: Tiling, multiprocessors: int) -> int:
    """Returns how many parts are worth their own sums for weight and bias, or are needed to keep the card busy."""
    busy = BUSY_WARPS * multiprocessors // (tiling.warps * tiling.columns)
    return max(1, busy, view.rows // view.groups // FEWEST_PART_ROWS)


def _row_constants(view: RowView) -> dict[str, int]:
    steps = (view.width, *view.dense, *view.x, *view.gate, *view.dy)
    return {"ALIGN": alignment(math.gcd(*steps)), "STRIDED": not view.has_adjacent_rows, "GROUPED": view.groups > 1}


def rows_forward_tiling(view: RowView, gated: bool, rules: Rules) -> Tiling:
    """A program takes one tile, so there are many short waves. A gate needs registers of its own."""
    load = 2 if gated else 1
    stream = view.width > rules.widest_forward // load
    block = rules.stream_tile // load if stream else power_of_2(view.width)
    tile_rows = 1 if stream else max(1, rules.forward_tile // max(block, 8))
    warps = warps_for(tile_rows * max(block, 8), (16 if stream else rules.forward_per_thread) // load)
    constants = {"ROWS": tile_rows, "BLOCK": block, "STREAM": stream, "LATE": bool(rules.forward_affine_late)}
    return Tiling(warps, constants | _row_constants(view), view.groups * cdiv(view.rows // view.groups, tile_rows), 1)


def rows_backward_tiling(view: RowView, activated: bool, rules: Rules) -> Tiling:
    """A row wider than BLOCK is cut into columns, and each group has its own. An activation needs more registers."""
    load = 2 if activated else 1
    block = power_of_2(view.width) if view.width <= rules.widest_backward // load else rules.backward_tile
    tile_rows = max(1, rules.backward_tile // max(block, 8))
    constants = {"ROWS": tile_rows, "BLOCK": block, "STAGES": rules.backward_stages, **_row_constants(view)}
    warps = warps_for(tile_rows * max(block, 8), rules.backward_per_thread // load)
    return Tiling(warps, constants, cdiv(view.width, block) * view.groups, cdiv(view.rows // view.groups, tile_rows))


def row_sums_tiling(view: RowView, rules: Rules) -> Tiling:
    block = rules.stream_tile // 2
    return Tiling(warps_for(block, 16), {"BLOCK": block, **_row_constants(view)}, view.rows, cdiv(view.width, block))


def summing_tile(slots: int, parts: int, pool: int) -> dict[str, int]:
    """The constants of a kernel that adds up partial results.

    Such a kernel waits on latency, so it takes many terms at once, unless slots are many and parts few.
    Eight neighbouring floats are the least that memory delivers.
    """
    members = min(power_of_2(pool), 32)
    lanes, size = (256, 256) if slots > 4096 and parts < 32 else (max(members, 8), 1024)
    return {"POOL": pool, "TERMS": size // lanes, "OUTPUTS": lanes // members, "MEMBERS": members}

"""What the plans of all kernels share. Nothing is timed here: that would stall the first steps."""

import math
from typing import NamedTuple

from fusednorm.kernels.triton import configs

# A loop adds at most this many values to one float32 sum, which bounds its rounding error.
MOST_STEPS = 512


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
    return max(1, min(configs.MOST_WARPS, tile // (32 * per_thread)))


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

    candidates = (min(most, waves * wave // columns) for waves in range(first, first + configs.WAVES_TRIED))
    return min(candidates, key=duration)


def summing_tile(slots: int, parts: int, pool: int) -> dict[str, int]:
    """The constants of a kernel that adds up partial results."""
    members = min(power_of_2(pool), 32)
    lanes, size = max(members, configs.SUMMING_LANES), configs.SUMMING_TILE
    if slots > configs.MANY_SLOTS and parts < configs.FEW_PARTS:
        lanes = size = configs.MANY_SLOTS_TILE
    return {"POOL": pool, "TERMS": size // lanes, "OUTPUTS": lanes // members, "MEMBERS": members}

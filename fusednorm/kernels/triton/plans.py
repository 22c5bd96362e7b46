"""Launch rules. No autotuning: it stalls the first steps and would repeat in-place updates.

Compile-time constants never depend on the number of rows or samples, so a new batch size reuses
the kernels already built.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from fusednorm.kernels.layout import SHAPES_CACHED, ChannelView

H100_SMS = 132
# A loop adds at most this many values to one float32 sum, which bounds its rounding error.
MOST_STEPS = 512


@dataclass(frozen=True)
class Rules:
    """Sizes are in elements. `fusednorm-bench task=sweep` times the alternatives."""

    forward_tile: int = 2048  # at least this much for a program, so narrow rows share one
    forward_per_thread: int = 32
    widest_forward: int = 16384  # wider rows do not fit in registers, and stream
    stream_tile: int = 8192
    backward_tile: int = 2048
    backward_per_thread: int = 16
    backward_per_sm: int = 8192  # what an SM's registers hold of x, dy and the two running sums
    backward_stages: int = 1
    widest_backward: int = 8192
    channel_tile: int = 2048
    channel_per_thread: int = 16
    channel_block: int = 64  # interleaved channels in a tile: 128 bytes of a half type
    channel_widest_packed: int = 64  # planes up to this size share aligned loads, if theirs would be narrow
    channel_programs_per_sm: int = 8
    channel_fewest_steps: int = 4  # spreads a program's set-up and its final reduction


rules = Rules()


class Plan(NamedTuple):
    programs: int
    warps: int
    sizes: tuple[int, ...]  # run-time integers
    constants: tuple[int | bool, ...]
    parts: int = 1


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _warps(tile: int, per_thread: int) -> int:
    return max(1, min(16, tile // (32 * per_thread)))


def _alignment(extent: int) -> int:
    # Triton only notices multiples of 16, but 8 half values already fill a 128-bit load.
    return math.gcd(extent, 8)


@cache
def _multiprocessors(device: int) -> int:
    return H100_SMS if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count


@lru_cache(SHAPES_CACHED)
def rows_forward_plan(rows: int, width: int) -> Plan:
    """Constants: ROWS, BLOCK, ALIGN, STREAM."""
    if width > rules.widest_forward:
        return Plan(rows, _warps(rules.stream_tile, 16), (rows, width), (1, rules.stream_tile, _alignment(width), True))
    block = _power_of_2(width)
    tile_rows = max(1, rules.forward_tile // max(block, 8))
    warps = _warps(tile_rows * max(block, 8), rules.forward_per_thread)
    return Plan(cdiv(rows, tile_rows), warps, (rows, width), (tile_rows, block, _alignment(width), False))


@lru_cache(SHAPES_CACHED)
def rows_backward_plan(rows: int, width: int, device: int) -> Plan:
    """Constants: ROWS, BLOCK, ALIGN, STAGES. A row wider than BLOCK is cut into columns."""
    block = _power_of_2(width) if width <= rules.widest_backward else rules.backward_tile
    tile_rows = max(1, rules.backward_tile // max(block, 8))
    tile, columns, steps = tile_rows * max(block, 8), cdiv(width, block), cdiv(rows, tile_rows)
    resident = _multiprocessors(device) * max(1, rules.backward_per_sm // tile)
    # Whole waves only: a few programs left over would run on an almost idle card.
    wave = max(1, resident // columns)
    parts = min(steps, wave * cdiv(steps, wave * MOST_STEPS))
    constants = (tile_rows, block, _alignment(width), rules.backward_stages)
    return Plan(parts * columns, _warps(tile, rules.backward_per_thread), (rows, width, parts), constants, parts)


@lru_cache(SHAPES_CACHED)
def row_sums_plan(rows: int, width: int) -> Plan:
    """Constants: BLOCK, ALIGN."""
    return Plan(rows, _warps(rules.stream_tile // 2, 16), (width,), (rules.stream_tile // 2, _alignment(width)))


@lru_cache(SHAPES_CACHED)
def channel_plan(view: ChannelView, device: int) -> Plan:
    """Constants: BLOCK_C, BLOCK_R, ALIGN, INTERLEAVED, PLANES, HUGE."""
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
    columns = samples * cdiv(channels, planes if planes > 1 else block_c)
    steps = cdiv(outer if interleaved else outer * inner, block_r)
    sms = _multiprocessors(device)
    wanted = max(1, sms * rules.channel_programs_per_sm // max(columns, 1))
    fewest = max(1, min(rules.channel_fewest_steps, steps * columns // sms))
    steps_each = min(MOST_STEPS, max(fewest, cdiv(steps, wanted)))
    parts = cdiv(steps, steps_each)
    # Masked lanes count too: their offsets are computed before they are discarded.
    overhang = (2 * block_r * (inner if interleaved else 1) + inner) * channels + block_c * inner
    huge = max(view.numel + overhang, 4 * parts * view.slots + tile) >= 2**31
    return Plan(
        parts * columns,
        _warps(tile, rules.channel_per_thread),
        (samples, outer, channels, inner, steps_each * block_r),
        (block_c, block_r, _alignment(channels if interleaved else inner), interleaved, planes, huge),
        parts,
    )


def summing_tile(slots: int, parts: int, pool: int) -> tuple[int, int, int]:
    """TERMS, OUTPUTS and MEMBERS in a tile of a kernel that adds up partial results.

    Such a kernel waits on latency, so it takes many terms at once, unless slots are many and parts few.
    Eight neighbouring floats are the least that memory delivers.
    """
    members = min(_power_of_2(pool), 32)
    if slots > 4096 and parts < 32:
        return 1, 256 // members, members
    lanes = max(members, 8)
    return 1024 // lanes, lanes // members, members


@contextmanager
def use_rules(trial: Rules) -> Iterator[None]:
    """Plan with other rules, for tuning and tests."""

    def install(chosen: Rules) -> None:
        global rules
        rules = chosen
        for planner in rows_forward_plan, rows_backward_plan, row_sums_plan, channel_plan:
            planner.cache_clear()

    previous = rules
    install(trial)
    try:
        yield
    finally:
        install(previous)

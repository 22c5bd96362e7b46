"""Maps a program to its tile of a channel view. Tiles are [lanes, r].

A lane is a channel, and r runs over outer and inner. In two cases several lanes share a statistic:

- Short planes of odd size, such as 7x7, would need scalar loads. So PLANES of them, which together are aligned, lie
  side by side in the lanes, and r runs over outer.
- A program that is to own GroupNorm's statistics takes the channels of GROUPS whole groups.

SHARED is then the number of statistics in a tile, and otherwise 0.
"""

import triton
import triton.language as tl

from fusednorm.kernels.triton import channel_plans
from fusednorm.kernels.triton.memory import aligned

SPAN_GRAIN = tl.constexpr(channel_plans.SPAN_GRAIN)


@triton.jit
def locate(
    sizes: tl.tuple, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, ALIGN: tl.constexpr, INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr, GROUPS: tl.constexpr, HUGE: tl.constexpr, REVERSE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's part, channels, slots, their mask and its count of r; then the walk for `tile_at`.

    A second sweep runs in REVERSE, so that it starts on what the first left in the L2 cache.
    """
    INDEX: tl.constexpr = tl.int64 if HUGE else tl.int32
    samples, outer, channels, inner, pool, span = sizes
    samples, outer, pool = tl.cast(samples, INDEX), tl.cast(outer, INDEX), tl.cast(pool, INDEX)
    channels, inner = tl.cast(channels, INDEX), tl.cast(inner, INDEX)
    span = aligned(tl.cast(span, INDEX), min(BLOCK_R, SPAN_GRAIN))
    width = GROUPS * pool if GROUPS else (PLANES if PLANES else BLOCK_C)  # in channels
    if INTERLEAVED:
        channels, width = aligned(channels, ALIGN), aligned(width, ALIGN) if GROUPS else width
    else:
        inner = aligned(inner, ALIGN)
    program = (tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)).to(INDEX)
    blocks = (channels + (width - 1)) // width
    block, sample, part = program % blocks, program // blocks % samples, program // blocks // samples
    lane, first = tl.arange(0, BLOCK_C)[:, None], part * span
    if PLANES:
        channel, live = block * PLANES + lane // inner, lane < PLANES * inner
        origin = (sample * outer * channels + block * PLANES) * inner + lane
        count, row_stride = tl.minimum(span, outer - first), channels * inner
    else:
        channel = block * width + lane
        live, count = channel < channels, tl.minimum(span, outer * inner - first)
        if GROUPS:
            live &= lane < width
        if INTERLEAVED:
            origin, row_stride = sample * outer * channels + channel, channels
        else:
            origin, row_stride = (sample * outer * channels + channel) * inner, channels * inner
    walk = (origin, live, first, count, row_stride, inner, inner if PLANES else pool)
    return part, channel, sample * channels + channel, live, count, walk


@triton.jit
def place_among_sharers(walk: tl.tuple, SHARED: tl.constexpr) -> tl.tensor:
    """Each lane's distance from the first lane of its statistic."""
    origin, _, _, _, _, _, sharers = walk
    return tl.arange(0, origin.shape[0])[:, None] % sharers if SHARED else tl.zeros_like(origin)


@triton.jit
def leading(walk: tl.tuple, SHARED: tl.constexpr) -> tl.tensor:
    """The first lane of each statistic, which is the one that stores its results."""
    _, live, _, _, _, _, _ = walk
    return live & (place_among_sharers(walk, SHARED) == 0)


@triton.jit
def sharing(walk: tl.tuple, SHARED: tl.constexpr) -> tl.tensor:
    """Which statistic each lane belongs to, as a mask [lanes, SHARED]."""
    origin, _, _, _, _, _, sharers = walk
    return tl.arange(0, origin.shape[0])[:, None] // sharers == tl.arange(0, SHARED)[None, :]


@triton.jit
def offsets_at(walk: tl.tuple, position: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    origin, _, first, _, row_stride, inner, _ = walk
    r = first + position
    if INTERLEAVED:
        return origin + r * row_stride
    else:
        # Not r % inner: this form costs one division for a whole vector.
        return origin + r + r // inner * (row_stride - inner)


@triton.jit
def tile_at(walk: tl.tuple, step: tl.tensor, BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The offsets and mask of one step."""
    _, live, _, count, _, _, _ = walk
    position = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    return offsets_at(walk, position, INTERLEAVED), live & (position < count)

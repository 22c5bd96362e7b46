"""Maps a program to its tile of a channel view. Tiles are [lanes, r].

A lane is a channel, and r runs over outer and inner. But short planes of odd size, such as 7x7, would then
need scalar loads. So PLANES of them, which together are aligned, lie side by side in the lanes, and r runs over outer.
"""

import triton
import triton.language as tl

from fusednorm.kernels.triton.memory import aligned


@triton.jit
def locate(
    sizes: tl.tuple,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    ALIGN: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PLANES: tl.constexpr,
    HUGE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """This program's part, channels, slots, their mask and its count of r; then the walk for `tile_at`.

    A second sweep runs in REVERSE, so that it starts on what the first left in the L2 cache.
    """
    INDEX: tl.constexpr = tl.int64 if HUGE else tl.int32
    samples, outer, channels, inner, span = sizes
    samples, outer = tl.cast(samples, INDEX), tl.cast(outer, INDEX)
    channels, inner = tl.cast(channels, INDEX), tl.cast(inner, INDEX)
    span = aligned(tl.cast(span, INDEX), BLOCK_R)
    if INTERLEAVED:
        channels = aligned(channels, ALIGN)
    else:
        inner = aligned(inner, ALIGN)
    program = (tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)).to(INDEX)
    blocks = channels // PLANES if PLANES > 1 else (channels + (BLOCK_C - 1)) // BLOCK_C
    block, sample, part = program % blocks, program // blocks % samples, program // blocks // samples
    lane, first = tl.arange(0, BLOCK_C)[:, None], part * span
    if PLANES > 1:
        channel, live = block * PLANES + lane // inner, lane < PLANES * inner
        origin = (sample * outer * channels + block * PLANES) * inner + lane
        count, row_stride = tl.minimum(span, outer - first), channels * inner
    else:
        channel = block * BLOCK_C + lane
        live, count = channel < channels, tl.minimum(span, outer * inner - first)
        if INTERLEAVED:
            origin, row_stride = sample * outer * channels + channel, channels
        else:
            origin, row_stride = (sample * outer * channels + channel) * inner, channels * inner
    return part, channel, sample * channels + channel, live, count, (origin, live, first, count, row_stride, inner)


@triton.jit
def place_in_plane(walk: tl.tuple, PLANES: tl.constexpr) -> tl.tensor:
    """Each lane's distance from the first lane of its channel, which is the one that stores the channel's results."""
    origin, _, _, _, _, inner = walk
    return tl.arange(0, origin.shape[0])[:, None] % inner if PLANES > 1 else tl.zeros_like(origin)


@triton.jit
def planes_of(walk: tl.tuple, PLANES: tl.constexpr) -> tl.tensor:
    """Which plane each lane is in, as a mask [lanes, PLANES]."""
    origin, _, _, _, _, inner = walk
    return tl.arange(0, origin.shape[0])[:, None] // inner == tl.arange(0, PLANES)[None, :]


@triton.jit
def offsets_at(walk: tl.tuple, position: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    origin, _, first, _, row_stride, inner = walk
    r = first + position
    if INTERLEAVED:
        return origin + r * row_stride
    else:
        # Not r % inner: this form costs one division for a whole vector.
        return origin + r + r // inner * (row_stride - inner)


@triton.jit
def tile_at(walk: tl.tuple, step: tl.tensor, BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The offsets and mask of one step."""
    _, live, _, count, _, _ = walk
    position = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    return offsets_at(walk, position, INTERLEAVED), live & (position < count)

"""Maps a program to its tile of a channel view. Tiles are [channels, r], r over outer and inner."""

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
    HUGE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """This program's part, channels, slots, their mask and its count; then the walk for `tile_at`.

    A second sweep runs in REVERSE, so that it starts on what the first left in the L2 cache.
    """
    INDEX: tl.constexpr = tl.int64 if HUGE else tl.int32
    samples, outer = tl.cast(sizes[0], INDEX), tl.cast(sizes[1], INDEX)
    channels, inner = tl.cast(sizes[2], INDEX), tl.cast(sizes[3], INDEX)
    span = aligned(tl.cast(sizes[4], INDEX), BLOCK_R)
    if INTERLEAVED:
        channels = aligned(channels, ALIGN)
    else:
        inner = aligned(inner, ALIGN)
    program = (tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)).to(INDEX)
    blocks = (channels + (BLOCK_C - 1)) // BLOCK_C
    channel = program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    sample, part = program // blocks % samples, program // blocks // samples
    first = part * span
    count = tl.minimum(span, outer * inner - first)
    if INTERLEAVED:
        origin = sample * outer * channels + channel
    else:
        origin = (sample * outer * channels + channel) * inner
    live = channel < channels
    return part, channel, sample * channels + channel, live, count, (origin, live, first, count, channels, inner)


@triton.jit
def offsets_at(walk: tl.tuple, position: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    origin, _, first, _, channels, inner = walk
    r = first + position
    if INTERLEAVED:
        return origin + r * channels
    else:
        # Not r % inner: this form costs one division for a whole vector.
        return origin + r + r // inner * ((channels - 1) * inner)


@triton.jit
def tile_at(walk: tl.tuple, step: tl.tensor, BLOCK_R: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The offsets and mask of one step."""
    position = step * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    return offsets_at(walk, position, INTERLEAVED), walk[1] & (position < walk[3])

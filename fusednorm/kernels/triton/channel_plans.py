"""How a channel view is cut into tiles, and so how many launches its two sweeps take.

- Owned, one launch: a program has whole statistics, and makes both sweeps itself.
- Paired, two: a few large programs share each channel, and in the second sweep each merges their parts.
- Streamed, three: many small programs share each channel, and a kernel between the sweeps merges their parts.

The batch size only chooses among these, and among a few depths of an owned tile.
"""

import math

from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.cards import Card
from fusednorm.kernels.triton.plans import MOST_STEPS, Tiling, alignment, cdiv, parts_for, power_of_2, warps_for
from fusednorm.kernels.triton.rules import Rules

PACKED_PLANES = 8
MOST_GROUPS = 8  # in a tile; each costs every lane a term in a reduction
MOST_GROUP_LANES = 256  # each has its coefficients in registers
NEARLY_ALL = 0.95  # of the SMs: 128 programs fill 132
FULL_CARD = 8  # programs for each SM
SHORT_COLUMN = 16
SPAN_GRAIN = 16  # parts begin at multiples of this, which keeps their loads aligned


def _tiling(view: ChannelView, block_c: int, block_r: int, per_thread: int, planes: int = 0, groups: int = 0) -> Tiling:
    samples, outer, channels, inner, pool = view
    interleaved, width = inner == 1 or planes > 0, planes or groups * pool or block_c
    # Masked lanes count too: their offsets are computed before they are discarded.
    overhang = (2 * block_r * (inner if interleaved else 1) + inner) * channels + block_c * inner
    constants = {
        "BLOCK_C": block_c,
        "BLOCK_R": block_r,
        "ALIGN": alignment(math.gcd(channels, groups * pool) if interleaved else inner),
        "INTERLEAVED": interleaved,
        "PLANES": planes,
        "GROUPS": groups,
        "HUGE": view.numel + overhang >= 2**31,
        "TERMS": min(block_r, 32),
    }
    steps = cdiv(outer if interleaved else outer * inner, block_r)
    return Tiling(warps_for(block_c * block_r, per_thread), constants, samples * cdiv(channels, width), steps)


def _lanes(view: ChannelView, block: int, rules: Rules) -> tuple[int, int]:
    """The lanes of a tile, and how many planes are packed into them, if any are."""
    _, outer, channels, inner, _ = view
    if inner == 1:
        return min(power_of_2(channels), block), 0
    if inner % 4 and inner <= rules.channel_widest_packed and channels % PACKED_PLANES == 0 and outer > 1:
        return power_of_2(PACKED_PLANES * inner), PACKED_PLANES
    # Short planes are flattened over several rows of outer, and share a tile with their neighbours.
    return max(1, rules.channel_tile // max(16, power_of_2(inner) * (8 if outer > 1 else 1))), 0


def streamed(view: ChannelView, rules: Rules) -> Tiling:
    block_c, planes = _lanes(view, rules.channel_block, rules)
    return _tiling(view, block_c, max(1, rules.channel_tile // block_c), rules.channel_per_thread, planes)


def paired(view: ChannelView, card: Card) -> Tiling | None:
    rules = card.rules
    if view.samples > 1 or view.pool > 1 or view.numel > rules.paired_largest:
        return None
    block_c, planes = _lanes(view, rules.paired_block, rules)
    tile = rules.paired_tile if view.numel >= card.multiprocessors * rules.paired_tile else rules.channel_tile
    return _tiling(view, block_c, max(1, tile // block_c), rules.paired_per_thread, planes)


def _narrowed(view: ChannelView, block_c: int, card: Card) -> int:
    """Fewer lanes make more columns, until each SM has one. Loads that are narrow anyway may be narrower still."""
    fewest = 1 if view.inner > 1 else card.rules.owned_block // (2 if view.channels % 8 else 1)
    while block_c > max(fewest, 1) and view.samples * cdiv(view.channels, block_c) < NEARLY_ALL * card.multiprocessors:
        block_c //= 2
    return block_c


def _groups_in_a_tile(view: ChannelView, rules: Rules) -> int:
    if view.inner == 1:  # enough for wide, aligned loads
        return min(MOST_GROUPS, max(8 // alignment(view.pool), power_of_2(cdiv(rules.owned_block, view.pool))))
    return min(MOST_GROUPS, max(1, rules.channel_tile // power_of_2(view.pool) // power_of_2(view.inner)))


def whole_columns(view: ChannelView, card: Card) -> Tiling:
    rules, groups = card.rules, 0
    block_c, planes = _lanes(view, rules.channel_block, rules)
    if view.pool > 1:
        groups, planes = _groups_in_a_tile(view, rules), 0
        block_c = power_of_2(groups * view.pool)
    elif not planes:
        block_c = _narrowed(view, block_c, card)
    length = view.outer if planes else view.outer * view.inner
    tile = min(max(power_of_2(block_c * length // rules.owned_steps), rules.channel_tile), rules.owned_tile)
    block_r = max(1, tile // block_c)
    if view.samples > 1 or groups:  # then the length is that of a plane, and not of a batch
        block_r = min(block_r, power_of_2(length))
    return _tiling(view, block_c, block_r, rules.channel_per_thread, planes, groups)


def owned(view: ChannelView, card: Card) -> Tiling | None:
    """None where that would leave SMs idle, or where the second sweep would miss the cache."""
    tiling, rules = whole_columns(view, card), card.rules
    if (
        not view.numel
        or tiling.steps > MOST_STEPS
        or (view.pool > 1 and tiling.constants["BLOCK_C"] > MOST_GROUP_LANES)
    ):
        return None
    is_busy = tiling.columns >= NEARLY_ALL * card.multiprocessors or view.numel <= rules.owned_idle_below
    return tiling if is_busy and view.numel <= tiling.columns * rules.owned_longest else None


def moments_tiling(view: ChannelView, card: Card) -> Tiling:
    """For a sweep of its own. Short reductions get tiles with few masked lanes, and no exchange between threads."""
    rules, length = card.rules, view.outer * view.inner
    if length > SHORT_COLUMN:
        return streamed(view, rules)
    block_r = 1 if view.inner == 1 else power_of_2(length)
    block_c = min(power_of_2(view.channels), max(1, rules.short_block // block_r))
    return _tiling(view, block_c, block_r, 8)


def is_swept_whole(view: ChannelView, tiling: Tiling, card: Card) -> bool:
    """Whether a single sweep needs no parts: its columns are very short, or many more than the SMs."""
    are_many = tiling.columns >= FULL_CARD * card.multiprocessors and tiling.steps <= MOST_STEPS
    return view.numel > 0 and (are_many or tiling.steps <= card.rules.channel_fewest_steps)


def split(view: ChannelView, tiling: Tiling, wave: int, card: Card) -> tuple[int, int]:
    """The parts of a column, and the length of r in each. A part may end inside a tile, so that all are alike."""
    fewest_steps = max(1, min(card.rules.channel_fewest_steps, tiling.steps * tiling.columns // card.multiprocessors))
    length = view.outer if tiling.constants["INTERLEAVED"] else view.outer * view.inner
    grain = min(tiling.constants["BLOCK_R"], SPAN_GRAIN)
    span = grain * max(1, cdiv(length, grain * (parts_for(tiling, wave, fewest_steps) or 1)))
    return cdiv(length, span), span

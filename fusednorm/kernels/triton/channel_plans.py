"""How a channel view is cut into tiles, and so whether its two sweeps are owned or streamed.

The batch size only chooses between those, and between two depths of an owned tile.
"""

import math
from typing import NamedTuple

import torch

from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton import configs
from fusednorm.kernels.triton.cards import Card
from fusednorm.kernels.triton.configs import Key, Owned, Streamed
from fusednorm.kernels.triton.plans import MOST_STEPS, Tiling, alignment, cdiv, parts_for, power_of_2, warps_for

SPAN_GRAIN = 16  # parts begin at multiples of this, which keeps their loads aligned


class ChannelPlanner(NamedTuple):
    """The tilings of one view on one card."""

    view: ChannelView
    multiprocessors: int
    streaming: Streamed
    owning: Owned

    def _tiling(
        self, block_c: int, block_r: int, per_thread: int, planes: int = 0, groups: int = 0, stages: int = 1
    ) -> Tiling:
        samples, outer, channels, inner, pool = self.view
        interleaved, width = inner == 1 or planes > 0, planes or groups * pool or block_c
        # Masked lanes count too: their offsets are computed before they are discarded, and some steps ahead.
        overhang = ((stages + 1) * block_r * (inner if interleaved else 1) + inner) * channels + block_c * inner
        constants = {
            "BLOCK_C": block_c,
            "BLOCK_R": block_r,
            "ALIGN": alignment(math.gcd(channels, groups * pool) if interleaved else inner),
            "INTERLEAVED": interleaved,
            "PLANES": planes,
            "GROUPS": groups,
            "HUGE": self.view.numel + overhang >= 2**31,
            "STAGES": stages,
        }
        steps = cdiv(outer if interleaved else outer * inner, block_r)
        return Tiling(warps_for(block_c * block_r, per_thread), constants, samples * cdiv(channels, width), steps)

    def _lanes(self, tile: int, packs: bool = True) -> tuple[int, int]:
        """The lanes of a tile, and how many planes are packed into them, if any are."""
        _, outer, channels, inner, _ = self.view
        if inner == 1:
            return min(power_of_2(channels), self.streaming.lanes), 0
        has_narrow_loads = inner % 4 and inner <= configs.WIDEST_PACKED
        if packs and has_narrow_loads and channels % configs.PACKED_PLANES == 0 and outer > 1:
            return power_of_2(configs.PACKED_PLANES * inner), configs.PACKED_PLANES
        # Short planes are flattened over several rows of outer, and share a tile with their neighbours.
        return max(1, tile // max(16, power_of_2(inner) * (8 if outer > 1 else 1))), 0

    def streamed(self) -> Tiling:
        config = self.streaming
        block_c, planes = self._lanes(config.tile)
        return self._tiling(block_c, max(1, config.tile // block_c), config.per_thread, planes, stages=config.stages)

    def _narrowed(self, block_c: int) -> int:
        """Fewer lanes make more columns, until each SM has one. Loads that are narrow anyway may be narrower still."""
        samples, _, channels, inner, _ = self.view
        fewest = 1 if inner > 1 else configs.OWNED_LANES // (2 if channels % 8 else 1)
        while block_c > fewest and samples * cdiv(channels, block_c) < configs.NEARLY_ALL * self.multiprocessors:
            block_c //= 2
        return block_c

    def _groups_in_a_tile(self) -> int:
        _, _, _, inner, pool = self.view
        if inner == 1:  # enough for wide, aligned loads
            return min(configs.MOST_GROUPS, max(8 // alignment(pool), power_of_2(cdiv(configs.OWNED_LANES, pool))))
        return min(configs.MOST_GROUPS, max(1, self.owning.tile // power_of_2(pool) // power_of_2(inner)))

    def whole_columns(self, packs: bool = True) -> Tiling:
        view, config, groups = self.view, self.owning, 0
        block_c, planes = self._lanes(config.tile, packs)
        if view.pool > 1:
            groups, planes = self._groups_in_a_tile(), 0
            block_c = power_of_2(groups * view.pool)
        elif not planes:
            block_c = self._narrowed(block_c)
        length = view.outer if planes else view.outer * view.inner
        is_long = block_c * length > configs.LONG_COLUMN * config.deep_tile
        block_r = max(1, (config.deep_tile if is_long else config.tile) // block_c)
        if view.samples > 1 or groups:  # then the length is that of a plane, and not of a batch
            block_r = min(block_r, power_of_2(length))
        return self._tiling(block_c, block_r, config.per_thread, planes, groups)

    def _can_be_owned(self, tiling: Tiling) -> bool:
        """Not where that would leave SMs idle, or where the second sweep would miss the cache."""
        view = self.view
        if tiling.steps > MOST_STEPS or (view.pool > 1 and tiling.constants["BLOCK_C"] > configs.MOST_GROUP_LANES):
            return False
        is_busy = tiling.columns >= configs.NEARLY_ALL * self.multiprocessors or view.numel <= configs.IDLE_BELOW
        return is_busy and view.numel <= tiling.columns * self.owning.longest

    def owned(self) -> Tiling | None:
        if not (self.view.numel and self.owning.allowed):
            return None
        tilings = map(self.whole_columns, (True, False) if self.owning.unpacks else (True,))
        return next(filter(self._can_be_owned, tilings), None)

    def moments(self) -> Tiling:
        """For a sweep of its own. Short reductions get tiles with few masked lanes, and no exchange between threads."""
        _, outer, channels, inner, _ = self.view
        if outer * inner > configs.SHORT_COLUMN:
            return self.streamed()
        block_r = 1 if inner == 1 else power_of_2(outer * inner)
        block_c = min(power_of_2(channels), max(1, configs.SHORT_TILE // block_r))
        return self._tiling(block_c, block_r, configs.SHORT_PER_THREAD)

    def is_swept_whole(self, tiling: Tiling) -> bool:
        """Whether a single sweep needs no parts: its columns are very short, or many more than the SMs."""
        are_many = tiling.columns >= configs.FULL_CARD * self.multiprocessors and tiling.steps <= MOST_STEPS
        return self.view.numel > 0 and (are_many or tiling.steps <= self.streaming.fewest_steps)

    def split(self, tiling: Tiling, wave: int) -> tuple[int, int]:
        """The parts of a column, and the length of r in each. A part may end inside a tile, so that all are alike."""
        steps_for_each_sm = tiling.steps * tiling.columns // self.multiprocessors
        fewest_steps = max(1, min(self.streaming.fewest_steps, steps_for_each_sm))
        length = self.view.outer if tiling.constants["INTERLEAVED"] else self.view.outer * self.view.inner
        grain = min(tiling.constants["BLOCK_R"], SPAN_GRAIN)
        span = grain * max(1, cdiv(length, grain * (parts_for(tiling, wave, fewest_steps) or 1)))
        return cdiv(length, span), span


def planner_for(view: ChannelView, dtype: torch.dtype, card: Card, norm: str = "") -> ChannelPlanner:
    """The dtype is the input's."""
    norm = norm or f"{'group' if view.pool > 1 else 'channel'} {'nhwc' if view.inner == 1 else 'nchw'}"
    key = Key("streamed", norm, configs.precision_of(dtype), size=configs.channel_class(view.numel))
    return ChannelPlanner(view, card.multiprocessors, card.config(key), card.config(key._replace(kernel="owned")))

"""The numbers that launches follow, and the values that tuning may give them."""

from dataclasses import dataclass, field, fields
from typing import Any


def _rule(default: int, *others: int) -> Any:
    return field(default=default, metadata={"choices": sorted((default, *others))})


@dataclass(frozen=True)
class Rules:
    """Sizes are in elements, and all are powers of two."""

    forward_tile: int = _rule(2048, 512, 1024, 4096)  # at least this much for a program, so narrow rows share one
    forward_per_thread: int = _rule(32, 8, 16, 64)
    forward_affine_late: int = _rule(0, 1)  # to load weight and bias after the reduction frees registers, but waits
    widest_forward: int = _rule(16384, 8192)  # wider rows do not fit in registers, and stream
    stream_tile: int = _rule(8192, 4096)
    backward_tile: int = _rule(2048, 1024, 4096)
    backward_per_thread: int = _rule(16, 8, 32)
    backward_stages: int = _rule(1, 3)
    widest_backward: int = _rule(8192, 4096)
    channel_tile: int = _rule(2048, 1024, 4096)
    channel_per_thread: int = _rule(16, 8, 32)
    channel_block: int = _rule(64, 128)  # interleaved channels in a tile: 128 bytes of a half type
    channel_widest_packed: int = _rule(64)  # planes up to this size share aligned loads, if theirs would be narrow
    channel_fewest_steps: int = _rule(4, 2, 8)  # spreads a program's set-up and its final reduction
    owned_longest: int = _rule(2**16, 2**14, 2**18)  # a program sweeps this much twice, and finds it in the L2 cache
    owned_steps: int = _rule(4)  # a longer column gets a deeper tile
    owned_tile: int = _rule(8192, 4096)  # but none deeper than this
    owned_block: int = _rule(16)  # the fewest interleaved channels in a tile: a sector of a half type
    owned_idle_below: int = _rule(2**18)  # an input this small is better off with idle SMs than with a second launch
    paired_largest: int = _rule(2**24, 2**22, 2**26)  # up to here, the second sweep merges the first one's parts
    paired_tile: int = _rule(4096, 8192)
    paired_per_thread: int = _rule(16, 8)
    paired_block: int = _rule(32, 64)
    short_block: int = _rule(1024)  # statistics in a tile, where each covers few values


CHOICES: dict[str, list[int]] = {rule.name: rule.metadata["choices"] for rule in fields(Rules)}

"""How each kernel is launched, for each class of call.

The values are those that an H100 timed best, and are the default on every card. Those marked "by pattern" were not
timed. Sizes are in elements, and are powers of two. No row kernel's class depends on the number of rows.
"""

from typing import Any, NamedTuple

import torch

MOST_WARPS = 16


class Key(NamedTuple):
    """A class of calls of one kernel. With the kernel alone, it stands for all its classes."""

    kernel: str
    norm: str = ""  # "layer" or "rms" for rows; "channel" or "group" with the layout, or "column"
    precision: str = ""  # "half", "float" or "double"
    fusion: str = ""  # "gated" for a row kernel that also holds a gate or an activation's argument
    size: int = 0  # the most that a row, or a channel norm's whole input, has


def precision_of(dtype: torch.dtype) -> str:
    return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]


# Rows


class RowsForward(NamedTuple):
    rows: int  # in a program's tile
    warps: int
    late: bool = False  # to load weight and bias after the reduction frees registers, but waits
    chunk: int = 0  # if a row does not fit in registers, it is read twice, in pieces of this length


class RowsBackward(NamedTuple):
    rows: int
    warps: int
    stages: int = 3  # tiles in flight. They wait in shared memory
    chunk: int = 0  # if a row does not fit in registers, a first kernel sums it, and programs take columns this wide


class RowMoments(NamedTuple):
    rows: int
    warps: int


NARROWEST_CLASS, WIDEST_HELD = 64, 16384
# By the most that a row has. Few warps are best, since a reduction within one needs no shared memory.
_LAYER_NORM_FORWARD = {
    64: RowsForward(32, 1, late=True),
    128: RowsForward(8, 2, late=True),
    256: RowsForward(4, 1, late=True),
    512: RowsForward(2, 1, late=True),
    1024: RowsForward(1, 1, late=True),
    2048: RowsForward(1, 2, late=True),
    4096: RowsForward(1, 4, late=True),
    8192: RowsForward(1, 4, late=True),
    16384: RowsForward(1, 16, late=True),
}
# A load holds half as many float32 values, and a thread does best with about two loads.
_FLOAT_LAYER_NORM_FORWARD = _LAYER_NORM_FORWARD | {
    64: RowsForward(32, 8, late=True),  # by pattern
    128: RowsForward(16, 8, late=True),
    256: RowsForward(4, 4, late=True),  # by pattern
    512: RowsForward(2, 4, late=True),  # by pattern
    1024: RowsForward(1, 4, late=True),
    2048: RowsForward(1, 4, late=True),  # by pattern
    8192: RowsForward(1, 8, late=True),  # by pattern
}
# It runs at the speed of a copy under almost any launch.
_RMS_NORM_FORWARD = {
    64: RowsForward(32, 2),  # by pattern
    128: RowsForward(16, 2),
    256: RowsForward(8, 2),
    512: RowsForward(4, 2),  # by pattern
    1024: RowsForward(2, 2),
    2048: RowsForward(1, 2),
    4096: RowsForward(1, 4),
    8192: RowsForward(1, 8),
    16384: RowsForward(1, 8),
}
# A backward wants about 32 values a thread, which take some 220 registers.
_LAYER_NORM_BACKWARD = {
    64: RowsBackward(32, 8),
    128: RowsBackward(32, 8),
    256: RowsBackward(4, 1),
    512: RowsBackward(4, 2),
    1024: RowsBackward(4, 4),
    2048: RowsBackward(1, 2),
    4096: RowsBackward(1, 4),
    8192: RowsBackward(1, 8),
}
_RMS_NORM_BACKWARD = _LAYER_NORM_BACKWARD | {  # by pattern, where it has LayerNorm's below 1024
    128: RowsBackward(32, 16, stages=1),
    2048: RowsBackward(2, 4),
    4096: RowsBackward(1, 8),
    16384: RowsBackward(1, 16, stages=1),  # three stages are four times slower here
}
_ROW_MOMENTS = {
    64: RowMoments(16, 1),  # by pattern
    128: RowMoments(8, 1),
    256: RowMoments(4, 1),  # by pattern
    512: RowMoments(2, 1),  # by pattern
    1024: RowMoments(2, 1),
    2048: RowMoments(1, 2),  # by pattern
    4096: RowMoments(1, 4),
    8192: RowMoments(1, 8),
    16384: RowMoments(1, 16),  # by pattern
}
CHUNKED_FORWARD = RowsForward(1, 16, chunk=8192)
CHUNKED_BACKWARD = RowsBackward(1, 4, stages=1, chunk=2048)
ROW_SUMS_BLOCK, ROW_SUMS_WARPS = 4096, 8
# A row kernel may spill this many registers. RMSNorm's best backward at 16384 spills 20.
MOST_SPILLS = 32
# A part keeps float32 sums for weight and bias. Over this many rows they come to a twelfth of a half input.
FEWEST_PART_ROWS = 48
BUSY_VALUES = 8192  # fill an SM's registers. A backward has no more parts than that takes, unless each has so many rows
MANY_GROUPS = 1024  # of parameters. If so many each have too few rows for a tile, a program takes one row


def row_class(width: int) -> int:
    return min(max(NARROWEST_CLASS, 1 << (width - 1).bit_length()), 2 * WIDEST_HELD)


def with_fewer_registers(config: Any, block: int) -> Any:
    """Returns a row kernel's config with half as many values for each thread; or None, if it has the fewest."""
    if config.rows > 1:
        return config._replace(rows=config.rows // 2)
    if config.warps < MOST_WARPS and (not isinstance(config, RowsBackward) or block <= 4096):
        return config._replace(warps=2 * config.warps)
    if isinstance(config, RowMoments):
        return None
    if not config.chunk:
        chunked = CHUNKED_FORWARD if isinstance(config, RowsForward) else CHUNKED_BACKWARD
        return chunked._replace(chunk=min(chunked.chunk, block // 2)) if block > 2048 else None
    return config._replace(chunk=config.chunk // 2) if config.chunk > 1024 else None


def _for_rows(key: Key) -> Any:
    is_layer_norm = key.norm == "layer"
    config: Any
    if key.kernel == "row_moments":
        config = _ROW_MOMENTS[key.size]
    elif key.kernel == "rows_backward":
        config = (_LAYER_NORM_BACKWARD if is_layer_norm else _RMS_NORM_BACKWARD).get(key.size, CHUNKED_BACKWARD)
    elif is_layer_norm:
        table = _LAYER_NORM_FORWARD if key.precision == "half" else _FLOAT_LAYER_NORM_FORWARD
        config = table.get(key.size, CHUNKED_FORWARD)
    else:
        config = _RMS_NORM_FORWARD.get(key.size, CHUNKED_FORWARD)
    for takes_twice_the_registers in key.fusion == "gated", key.precision == "double":  # by pattern
        if takes_twice_the_registers:
            config = with_fewer_registers(config, key.size) or config
    return config


# Channels


class Streamed(NamedTuple):
    """Many programs share each channel. Each sweep is a launch, and another between them merges their parts."""

    tile: int = 2048
    per_thread: int = 16
    lanes: int = 64  # interleaved channels in a tile: 128 bytes of a half type
    stages: int = 3
    fewest_steps: int = 4  # spreads a program's set-up and its final reduction


class Owned(NamedTuple):
    """A program has whole statistics, and makes both sweeps in one launch."""

    allowed: bool = True
    longest: int = 2**16  # a program sweeps this much twice, and finds it in the L2 cache
    tile: int = 2048
    deep_tile: int = 8192  # for a long column
    per_thread: int = 16
    unpacks: bool = False  # whether to load odd planes one value at a time, if packing them would leave SMs idle


SMALL, MEDIUM, LARGE = 2**22, 2**25, 2**62
# Those that differ from the defaults, by norm and size. A group's owned tile has few lanes, and so loads slowly.
_OWNED = {
    ("channel nchw", SMALL): Owned(unpacks=True),
    ("group nchw", SMALL): Owned(deep_tile=2048),
    ("group nchw", MEDIUM): Owned(deep_tile=2048),
    ("group nchw", LARGE): Owned(allowed=False, deep_tile=2048),
    ("group nhwc", SMALL): Owned(deep_tile=2048),
    ("group nhwc", MEDIUM): Owned(allowed=False, deep_tile=2048),
    ("group nhwc", LARGE): Owned(allowed=False, deep_tile=2048),
}
LONG_COLUMN = 2  # deep tiles
OWNED_LANES = 16  # the fewest interleaved channels in a tile: a sector of a half type
IDLE_BELOW = 2**18  # an input this small is better off with idle SMs than with more launches
NEARLY_ALL = 0.95  # of the SMs: 128 programs fill 132
FULL_CARD = 8  # programs for each SM
PACKED_PLANES, WIDEST_PACKED = 8, 64  # planes up to that size share aligned loads, if their own would be narrow
MOST_GROUPS = 8  # in a tile; each costs every lane a term in a reduction
MOST_GROUP_LANES = 256  # each has its coefficients in registers
SHORT_COLUMN, SHORT_TILE, SHORT_PER_THREAD = 16, 1024, 8  # for moments over so few values
WAVES_TRIED = 8  # more than the fewest, as their last one may be fuller
# A kernel that adds up partial results waits on latency, so it takes many terms at once, unless slots are many and
# parts few. Eight neighbouring floats are the least that memory delivers.
SUMMING_WARPS, SUMMING_TILE, SUMMING_LANES = 4, 1024, 8
MANY_SLOTS, FEW_PARTS, MANY_SLOTS_TILE = 4096, 32, 256
CHECKSUM_BLOCK, CHECKSUM_WARPS = 4096, 8
REBUILD_TILE, REBUILD_WARPS = 2048, 4  # by pattern


def channel_class(numel: int) -> int:
    return next(most for most in (SMALL, MEDIUM, LARGE) if numel <= most)


# Both


def default(key: Key) -> Any:
    if key.kernel == "streamed":
        return Streamed()
    return _OWNED.get((key.norm, key.size), Owned()) if key.kernel == "owned" else _for_rows(key)


_ROWS, _WARPS, _SWITCH = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16), (False, True)
# The values that tuning may give each field.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "rows_forward": {"warps": _WARPS, "rows": _ROWS, "late": _SWITCH, "chunk": (2048, 4096, 8192)},
    "rows_backward": {"warps": _WARPS, "rows": _ROWS, "stages": (1, 3), "chunk": (1024, 2048, 4096)},
    "row_moments": {"warps": _WARPS, "rows": _ROWS},
    "streamed": {
        "stages": (1, 3),
        "tile": (1024, 2048, 4096),
        "per_thread": (8, 16, 32),
        "lanes": (32, 64, 128),
        "fewest_steps": (2, 4, 8),
    },
    "owned": {
        "allowed": _SWITCH,
        "longest": (2**14, 2**16, 2**18),
        "tile": (1024, 2048, 4096),
        "deep_tile": (2048, 4096, 8192),
        "per_thread": (8, 16, 32),
        "unpacks": _SWITCH,
    },
}

"""How rows are cut into tiles. No constant depends on the number of rows, so a new batch size builds nothing new."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusednorm.kernels.contracts import RowNorm
from fusednorm.kernels.layout import RowView
from fusednorm.kernels.triton import configs
from fusednorm.kernels.triton.configs import Key, RowMoments, RowsBackward, RowsForward
from fusednorm.kernels.triton.launch import Build
from fusednorm.kernels.triton.plans import Tiling, alignment, cdiv, power_of_2


def key_for(kernel: str, norm: RowNorm, dtype: torch.dtype, is_gated: bool, width: int) -> Key:
    return Key(
        kernel=kernel,
        norm="layer" if norm.center else "rms",
        precision=configs.precision_of(dtype),
        fusion="gated" if is_gated else "",
        size=configs.row_class(width),
    )


def _row_constants(view: RowView) -> dict[str, int]:
    steps = (view.width, *view.dense, *view.x, *view.gate, *view.dy)
    return {"ALIGN": alignment(math.gcd(*steps)), "STRIDED": not view.has_adjacent_rows, "GROUPED": view.groups > 1}


def _tile(config: Any, width: int) -> tuple[int, int]:
    """Returns its rows and its block. Rows below the narrowest class fill a tile of the same size."""
    if chunk := getattr(config, "chunk", 0):
        return 1, chunk
    block = power_of_2(width)
    return config.rows * max(1, configs.NARROWEST_CLASS // max(block, 8)), block


def _group_tile(config: Any, view: RowView) -> tuple[int, int, int]:
    """Returns the rows, the block and the warps of a tile whose rows all share their parameters."""
    rows, block = _tile(config, view.width)
    if view.groups >= configs.MANY_GROUPS and view.rows // view.groups < rows:
        return 1, block, max(1, config.warps // rows)
    return rows, block, config.warps


def forward_tiling(view: RowView, config: RowsForward) -> Tiling:
    """A program takes one tile, so there are many short waves."""
    rows, block, warps = _group_tile(config, view)
    constants = {"ROWS": rows, "BLOCK": block, "STREAM": config.chunk > 0, "LATE": bool(config.late)}
    return Tiling(warps, constants | _row_constants(view), view.groups * cdiv(view.rows // view.groups, rows), 1)


def backward_tiling(view: RowView, config: RowsBackward) -> Tiling:
    """A row wider than BLOCK is cut into columns, and each group has its own."""
    rows, block, warps = _group_tile(config, view)
    constants = {"ROWS": rows, "BLOCK": block, "STAGES": config.stages, **_row_constants(view)}
    return Tiling(warps, constants, cdiv(view.width, block) * view.groups, cdiv(view.rows // view.groups, rows))


def rebuild_tiling(view: RowView) -> Tiling:
    """No sum runs along a row, so a wide one is cut into columns as in backward."""
    block, tile = power_of_2(view.width), configs.REBUILD_TILE
    rows, chunk = max(1, tile // max(block, configs.NARROWEST_CLASS)), tile if block > tile else 0
    return backward_tiling(view, RowsBackward(rows, configs.REBUILD_WARPS, stages=1, chunk=chunk))


def moments_tiling(view: RowView, config: RowMoments) -> Tiling:
    rows, block = _tile(config, view.width)
    return Tiling(
        config.warps, {"ROWS": rows, "BLOCK": block, "ALIGN": alignment(view.width)}, cdiv(view.rows, rows), 1
    )


def sums_tiling(view: RowView) -> Tiling:
    block = configs.ROW_SUMS_BLOCK
    return Tiling(configs.ROW_SUMS_WARPS, {"BLOCK": block, **_row_constants(view)}, view.rows, cdiv(view.width, block))


def fitted(
    view: RowView, config: Any, tiling_for: Callable[[RowView, Any], Tiling], build_for: Callable[[Tiling], Build]
) -> tuple[Tiling, Build]:
    """Steps the config down until the card can hold its build."""
    while True:
        build = build_for(tiling := tiling_for(view, config))
        if build.shortage is None and build.spills <= configs.MOST_SPILLS:
            return tiling, build
        if (config := configs.with_fewer_registers(config, power_of_2(view.width))) is None:
            return tiling, build


def most_summing_parts(view: RowView, tiling: Tiling, multiprocessors: int) -> int:
    """Returns how many parts are worth their own sums for weight and bias, or are needed to keep the card busy."""
    tile = tiling.constants["ROWS"] * tiling.constants["BLOCK"]
    busy = max(tile, configs.BUSY_VALUES) * multiprocessors // (tile * tiling.columns)
    return max(1, busy, view.rows // view.groups // configs.FEWEST_PART_ROWS)

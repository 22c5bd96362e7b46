"""The row primitives: which kernels each one runs, and on what."""

from typing import Any

from fusednorm.kernels.contracts import (
    RowBackwardOperands,
    RowGradients,
    RowNorm,
    RowOperands,
    RowRebuildOperands,
    RowResults,
)
from fusednorm.kernels.description import Buffer, Launch, Launches, new_checksum, scratch
from fusednorm.kernels.layout import Axes, ChannelView, RowView
from fusednorm.kernels.triton import plans, row_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.launch import Build, Launcher, building
from fusednorm.kernels.triton.partials import finishing
from fusednorm.kernels.triton.row_gradients import row_sums_kernel, rows_backward_kernel
from fusednorm.kernels.triton.rows import rows_forward_kernel, rows_rebuild_kernel

_forward, _backward = Launcher(rows_forward_kernel), Launcher(rows_backward_kernel)
_row_sums, _rebuild = Launcher(row_sums_kernel), Launcher(rows_rebuild_kernel)
_STRIDES = [f"{tensor}_{axis}" for tensor in ("dense", "x", "gate", "dy") for axis in Axes._fields]


def _numbers(norm: RowNorm, view: RowView) -> dict[str, float]:
    return {
        "groups": view.groups,
        "group_rows": view.rows // view.groups,
        "width": view.width,
        "middle": view.extents.middle,
        "inner": view.extents.inner,
        **dict(zip(_STRIDES, (*view.dense, *view.x, *view.gate, *view.dy), strict=True)),
        "eps": norm.eps,
        "largest_rstd": norm.largest_rstd,
        "weight_offset": norm.weight_offset,
        "negative_slope": norm.negative_slope,
    }


def _constants(norm: RowNorm, tiling: plans.Tiling) -> dict[str, Any]:
    return tiling.constants | {"CENTER": norm.center, "ACTIVATION": norm.activation}


@building
def rows_forward(norm: RowNorm, view: RowView, given: RowOperands, results: RowResults) -> Launches:
    tensors = (*given, *results)

    def build_for(tiling: plans.Tiling) -> Build:
        return _forward.build(tiling.warps, tensors, **_constants(norm, tiling))

    key = row_plans.key_for("rows_forward", norm, given.x.dtype, given.gate is not None, view.width)
    tiling, build = row_plans.fitted(view, card_of(given.x).config(key), row_plans.forward_tiling, build_for)
    kernel = build.bind(tiling.columns, group_tiles=tiling.columns // view.groups, **_numbers(norm, view))
    return [Launch(kernel, tensors)]


@building
def rows_rebuild(norm: RowNorm, view: RowView, given: RowRebuildOperands, y: Buffer) -> Launches:
    tiling, checksum = row_plans.rebuild_tiling(view), new_checksum(y.device)
    build = _rebuild.build(tiling.warps, tensors := (*given, y, checksum), **_constants(norm, tiling))
    parts = plans.parts_for(tiling, build.wave)
    checksum.reserve(programs := parts * tiling.columns)
    return [Launch(build.bind(programs, parts=parts, **_numbers(norm, view)), tensors)]


def _summing_rows(norm: RowNorm, view: RowView, given: RowBackwardOperands, row_sums: Buffer) -> Launch:
    tiling, tensors = row_plans.sums_tiling(view), (*given[:-1], row_sums)
    build = _row_sums.build(tiling.warps, tensors, **_constants(norm, tiling))
    return Launch(build.bind(tiling.columns, **_numbers(norm, view)), tensors)


@building
def rows_backward(norm: RowNorm, view: RowView, given: RowBackwardOperands, wanted: RowGradients) -> Launches:
    card, row_sums = card_of(given.x), scratch(given.stats, 2 * view.rows)
    sums_wanted = {"DWEIGHT": wanted.dweight is not None, "DBIAS": wanted.dbias is not None}
    partials = scratch(given.stats) if any(sums_wanted.values()) else None

    def needs_row_sums(tiling: plans.Tiling) -> bool:
        """A row that is wider than a tile needs its sums before any of its columns can start."""
        return tiling.columns > view.groups and wanted.dx is not None

    def tensors_for(tiling: plans.Tiling) -> tuple[Any, ...]:
        return *given, wanted.dx, wanted.dresidual, wanted.dgate, row_sums if needs_row_sums(tiling) else None, partials

    def build_for(tiling: plans.Tiling) -> Build:
        return _backward.build(tiling.warps, tensors_for(tiling), **_constants(norm, tiling), **sums_wanted)

    is_gated = norm.activation is not None or given.gate is not None
    key = row_plans.key_for("rows_backward", norm, given.x.dtype, is_gated, view.width)
    tiling, build = row_plans.fitted(view, card.config(key), row_plans.backward_tiling, build_for)
    parts = plans.parts_for(tiling, build.wave)
    if partials is not None:
        parts = min(parts, row_plans.most_summing_parts(view, tiling, card.multiprocessors))
    launches = [_summing_rows(norm, view, given, row_sums)] if needs_row_sums(tiling) else []
    launches += [Launch(build.bind(parts * tiling.columns, parts=parts, **_numbers(norm, view)), tensors_for(tiling))]
    if partials is not None:
        parameters = ChannelView(1, 1, view.groups * view.width, 1)
        launches += [finishing(parameters, parts, partials, dweight=wanted.dweight, dbias=wanted.dbias)]
    return launches

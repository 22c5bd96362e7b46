"""The row primitives: which kernels each one runs, and on what."""

from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import RowBackwardOperands, RowGradients, RowNorm, RowOperands, RowResults
from fusednorm.kernels.launches import without_values
from fusednorm.kernels.layout import Axes, ChannelView, RowView
from fusednorm.kernels.triton import plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.launch import BoundKernel, Launcher, TritonLaunch
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.row_gradients import row_sums_kernel, rows_backward_kernel
from fusednorm.kernels.triton.rows import rows_forward_kernel

_forward, _row_sums, _backward = (
    Launcher(rows_forward_kernel),
    Launcher(row_sums_kernel),
    Launcher(rows_backward_kernel),
)
_STRIDES = [f"{tensor}_{axis}" for tensor in ("dense", "x", "gate", "dy") for axis in Axes._fields]


def _numbers(norm: RowNorm, view: RowView) -> dict[str, float]:
    return {
        "rows": view.rows,
        "groups": view.groups,
        "group_rows": view.rows // view.groups,
        "width": view.width,
        "middle": view.extents.middle,
        "inner": view.extents.inner,
        **dict(zip(_STRIDES, (*view.dense, *view.x, *view.gate, *view.dy), strict=True)),
        "eps": norm.eps,
        "largest_rstd": norm.largest_rstd,
        "weight_offset": norm.weight_offset,
        "negative_slope": norm.activation.negative_slope,
    }


def _constants(norm: RowNorm) -> dict[str, Any]:
    return {"CENTER": norm.center, "ACTIVATION": norm.activation.name}


class RowsForwardLaunch(TritonLaunch):
    def __init__(self, norm: RowNorm, operands: RowOperands, results: RowResults) -> None:
        super().__init__(results.stats)
        self.norm, self.examples = norm, without_values((*operands, *results))
        self.is_gated, self.rules = operands.gate is not None, card_of(operands.x).rules

    def _schedule(self, view: RowView) -> BoundKernel:
        tiling = plans.rows_forward_tiling(view, self.is_gated, self.rules)
        build = _forward.build(tiling.warps, self.examples, **tiling.constants, **_constants(self.norm))
        return build.bind(tiling.columns, group_tiles=tiling.columns // view.groups, **_numbers(self.norm, view))

    def __call__(
        self, view: RowView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        gate: Tensor | None, y: Tensor, total: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x, residual, weight, bias, gate, y, total, stats)


class _BackwardSchedule(NamedTuple):
    sum_rows: BoundKernel | None  # for rows that are wider than a tile
    differentiate: BoundKernel
    finish: BoundKernel | None  # for the parameters' gradients
    partials: int


class RowsBackwardLaunch(TritonLaunch):
    def __init__(self, norm: RowNorm, operands: RowBackwardOperands, wanted: RowGradients) -> None:
        super().__init__(operands.stats)
        self.norm, (self.multiprocessors, self.rules) = norm, card_of(operands.x)
        self.operands, self.wanted = RowBackwardOperands(*without_values(operands)), without_values(wanted)

    def _schedule(self, view: RowView) -> _BackwardSchedule:
        norm, operands, (dx, dresidual, dweight, dbias, dgate) = self.norm, self.operands, self.wanted
        stats, numbers, parameters = operands.stats, _numbers(norm, view), view.groups * view.width
        is_activated = norm.activation.name is not None or operands.gate is not None
        tiling = plans.rows_backward_tiling(view, is_activated, self.rules)
        row_sums = stats if tiling.columns > view.groups and dx is not None else None
        partials = None if dweight is None and dbias is None else stats
        constants = tiling.constants | _constants(norm) | {"DWEIGHT": dweight is not None, "DBIAS": dbias is not None}
        build = _backward.build(tiling.warps, (*operands, dx, dresidual, dgate, row_sums, partials), **constants)
        parts, sum_rows, finish = plans.parts_for(tiling, build.wave), None, None
        if row_sums is not None:
            own = plans.row_sums_tiling(view, self.rules)
            summing = _row_sums.build(own.warps, (*operands[:-1], row_sums), **own.constants, **_constants(norm))
            sum_rows = summing.bind(own.columns, **numbers)
        if partials is not None:
            parts = min(parts, plans.most_summing_parts(view, tiling, self.multiprocessors))
            finish = bind_finish(ChannelView(1, 1, parameters, 1), parts, partials, dweight, dbias, None, None)
        differentiate = build.bind(parts * tiling.columns, parts=parts, **numbers)
        return _BackwardSchedule(sum_rows, differentiate, finish, 2 * parts * parameters)

    def __call__(
        self, view: RowView, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
        stats: Tensor, dy: Tensor, dtotal: Tensor | None, dx: Tensor | None, dresidual: Tensor | None,
        dweight: Tensor | None, dbias: Tensor | None, dgate: Tensor | None,
    ) -> None:  # fmt: skip
        sum_rows, differentiate, finish, count = self.schedule(view)
        row_sums, partials = None, None if finish is None else self.scratch(count)
        if sum_rows is not None:
            sum_rows(x, weight, bias, gate, stats, dy, row_sums := self.scratch(2 * view.rows))
        differentiate(x, weight, bias, gate, stats, dy, dtotal, dx, dresidual, dgate, row_sums, partials)
        if finish is not None:
            finish(partials, dweight, dbias, None, None)

"""The row primitives: which kernels each one runs, and on what."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import RowBackwardOperands, RowGradients, RowNorm, RowOperands, RowResults
from fusednorm.kernels.launches import without_values
from fusednorm.kernels.layout import Axes, ChannelView, RowView
from fusednorm.kernels.triton import plans, row_plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.launch import BoundKernel, Build, Launcher, TritonLaunch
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
        self.card, self.dtype, self.is_gated = card_of(operands.x), operands.x.dtype, operands.gate is not None

    def _build(self, tiling: plans.Tiling) -> Build:
        return _forward.build(tiling.warps, self.examples, **tiling.constants, **_constants(self.norm))

    def _schedule(self, view: RowView) -> BoundKernel:
        config = self.card.config(row_plans.key_for("rows_forward", self.norm, self.dtype, self.is_gated, view.width))
        tiling, build = row_plans.fitted(view, config, row_plans.forward_tiling, self._build)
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
        self.norm, self.card = norm, card_of(operands.x)
        self.operands, self.wanted = (
            RowBackwardOperands(*without_values(operands)),
            RowGradients(*without_values(wanted)),
        )
        self.partials = None if wanted.dweight is None and wanted.dbias is None else self.operands.stats

    def _row_sums(self, view: RowView, tiling: plans.Tiling) -> Tensor | None:
        return self.operands.stats if tiling.columns > view.groups and self.wanted.dx is not None else None

    def _build(self, view: RowView, tiling: plans.Tiling) -> Build:
        dx, dresidual, dweight, dbias, dgate = self.wanted
        examples = (*self.operands, dx, dresidual, dgate, self._row_sums(view, tiling), self.partials)
        constants = tiling.constants | _constants(self.norm)
        return _backward.build(
            tiling.warps, examples, **constants, DWEIGHT=dweight is not None, DBIAS=dbias is not None
        )

    def _schedule(self, view: RowView) -> _BackwardSchedule:
        norm, operands, wanted = self.norm, self.operands, self.wanted
        is_gated = norm.activation.name is not None or operands.gate is not None
        config = self.card.config(row_plans.key_for("rows_backward", norm, operands.x.dtype, is_gated, view.width))
        tiling, build = row_plans.fitted(view, config, row_plans.backward_tiling, partial(self._build, view))
        numbers, parameters = _numbers(norm, view), ChannelView(1, 1, view.groups * view.width, 1)
        parts, sum_rows, finish = plans.parts_for(tiling, build.wave), None, None
        if (row_sums := self._row_sums(view, tiling)) is not None:
            own = row_plans.sums_tiling(view)
            summing = _row_sums.build(own.warps, (*operands[:-1], row_sums), **own.constants, **_constants(norm))
            sum_rows = summing.bind(own.columns, **numbers)
        if self.partials is not None:
            parts = min(parts, row_plans.most_summing_parts(view, tiling, self.card.multiprocessors))
            finish = bind_finish(parameters, parts, self.partials, wanted.dweight, wanted.dbias, None, None)
        differentiate = build.bind(parts * tiling.columns, parts=parts, **numbers)
        return _BackwardSchedule(sum_rows, differentiate, finish, 2 * parts * parameters.channels)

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

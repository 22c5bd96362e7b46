"""The row primitives: which kernels each one runs, and on what."""

from torch import Tensor

from fusednorm.kernels.contracts import Launch, RowBackwardOperands, RowGradients, RowNorm, RowOperands, RowResults
from fusednorm.kernels.layout import Axes, ChannelView, scratch
from fusednorm.kernels.triton import plans
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.launch import Launcher
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.row_gradients import row_sums_kernel, rows_backward_kernel
from fusednorm.kernels.triton.rows import rows_forward_kernel

_forward, _row_sums, _backward = (
    Launcher(rows_forward_kernel),
    Launcher(row_sums_kernel),
    Launcher(rows_backward_kernel),
)
_STRIDES = [f"{tensor}_{axis}" for tensor in ("dense", "x", "gate", "dy") for axis in Axes._fields]


def _numbers(norm: RowNorm) -> dict[str, float]:
    view = norm.view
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


def rows_forward(norm: RowNorm, given: RowOperands, results: RowResults) -> Launch:
    tiling = plans.rows_forward_tiling(norm.view, given.gate is not None, card_of(given.x).rules)
    build = _forward.build(
        tiling.warps, (*given, *results), **tiling.constants, CENTER=norm.center, ACTIVATION=norm.activation.name
    )
    return build.bind(tiling.columns, **_numbers(norm))


def _bind_row_sums(norm: RowNorm, given: RowBackwardOperands) -> Launch:
    x, weight, bias, gate, stats, dy, _ = given
    tiling, examples = plans.row_sums_tiling(norm.view, card_of(x).rules), (x, weight, bias, gate, stats, dy, stats)
    build = _row_sums.build(
        tiling.warps, examples, **tiling.constants, CENTER=norm.center, ACTIVATION=norm.activation.name
    )
    return build.bind(tiling.columns, **_numbers(norm))


def rows_backward(norm: RowNorm, given: RowBackwardOperands, wanted: RowGradients) -> Launch:
    view, stats, (dx, dresidual, dweight, dbias, dgate) = norm.view, given.stats, wanted
    tiling = plans.rows_backward_tiling(
        view, norm.activation.name is not None or given.gate is not None, card_of(given.x).rules
    )
    sums_rows, sums_columns = tiling.columns > view.groups and dx is not None, dweight is not None or dbias is not None
    build = _backward.build(
        tiling.warps,
        (*given, dx, dresidual, dgate, stats if sums_rows else None, stats if sums_columns else None),
        **tiling.constants,
        CENTER=norm.center,
        ACTIVATION=norm.activation.name,
        DWEIGHT=dweight is not None,
        DBIAS=dbias is not None,
    )
    parts, parameters = plans.parts_for(tiling, build.wave), view.groups * view.width
    differentiate = build.bind(parts * tiling.columns, parts=parts, **_numbers(norm))
    if sums_rows:
        sum_rows, new_row_sums = _bind_row_sums(norm, given), scratch(stats, 2 * view.rows)
    if sums_columns:
        finish = bind_finish(ChannelView(1, 1, parameters, 1), parts, stats, dweight, dbias, None, None)
        new_partials = scratch(stats, 2 * parts * parameters)

    def launch(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, stats: Tensor, dy: Tensor,
        dtotal: Tensor | None, dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None,
        dbias: Tensor | None, dgate: Tensor | None,
    ) -> None:  # fmt: skip
        row_sums, partials = new_row_sums() if sums_rows else None, new_partials() if sums_columns else None
        if sums_rows:
            sum_rows(x, weight, bias, gate, stats, dy, row_sums)
        differentiate(x, weight, bias, gate, stats, dy, dtotal, dx, dresidual, dgate, row_sums, partials)
        if sums_columns:
            finish(partials, dweight, dbias, None, None)

    return launch

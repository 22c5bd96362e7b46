"""The row primitives: which kernels each one runs, and on what."""

from torch import Tensor

from fusednorm.kernels.contracts import Gradients, Launch, RowBackwardOperands, RowNorm, RowOperands, RowResults
from fusednorm.kernels.layout import ChannelView, scratch
from fusednorm.kernels.triton import plans
from fusednorm.kernels.triton.launch import Launcher
from fusednorm.kernels.triton.partials import bind_finish
from fusednorm.kernels.triton.rows import row_sums_kernel, rows_backward_kernel, rows_forward_kernel

_forward, _row_sums, _backward = (
    Launcher(rows_forward_kernel),
    Launcher(row_sums_kernel),
    Launcher(rows_backward_kernel),
)


def rows_forward(norm: RowNorm, given: RowOperands, results: RowResults) -> Launch:
    rows, width, center, eps, weight_offset = norm
    tiling = plans.rows_forward_tiling(rows, width)
    build = _forward.build(tiling.warps, (*given, *results), **tiling.constants, CENTER=center)
    return build.bind(tiling.columns, rows=rows, width=width, eps=eps, weight_offset=weight_offset)


def _bind_row_sums(norm: RowNorm, given: RowBackwardOperands) -> Launch:
    x, weight, stats, dy, _ = given
    tiling = plans.row_sums_tiling(norm.rows, norm.width)
    build = _row_sums.build(tiling.warps, (x, weight, stats, dy, stats), **tiling.constants, CENTER=norm.center)
    return build.bind(tiling.columns, width=norm.width, weight_offset=norm.weight_offset)


def rows_backward(norm: RowNorm, given: RowBackwardOperands, wanted: Gradients) -> Launch:
    rows, width, center, _, weight_offset = norm
    tiling, (dx, dresidual, dweight, dbias) = plans.rows_backward_tiling(rows, width), wanted
    sums_rows, sums_columns = tiling.columns > 1 and dx is not None, dweight is not None or dbias is not None
    examples = (*given, dx, dresidual, given.stats if sums_rows else None, given.stats if sums_columns else None)
    build = _backward.build(
        tiling.warps, examples, **tiling.constants, CENTER=center, DWEIGHT=dweight is not None, DBIAS=dbias is not None
    )
    parts = plans.parts_for(tiling, build.wave)
    differentiate = build.bind(parts * tiling.columns, rows=rows, width=width, parts=parts, weight_offset=weight_offset)
    if sums_rows:
        sum_rows, new_row_sums = _bind_row_sums(norm, given), scratch(given.stats, 2 * rows)
    if sums_columns:
        finish = bind_finish(ChannelView(1, rows, width, 1), parts, given.stats, dweight, dbias, None, None)
        new_partials = scratch(given.stats, 2 * parts * width)

    def launch(
        x: Tensor, weight: Tensor | None, stats: Tensor, dy: Tensor, dtotal: Tensor | None,
        dx: Tensor | None, dresidual: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
    ) -> None:  # fmt: skip
        row_sums, partials = new_row_sums() if sums_rows else None, new_partials() if sums_columns else None
        if sums_rows:
            sum_rows(x, weight, stats, dy, row_sums)
        differentiate(x, weight, stats, dy, dtotal, dx, dresidual, row_sums, partials)
        if sums_columns:
            finish(partials, dweight, dbias, None, None)

    return launch

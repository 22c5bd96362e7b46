"""The row primitives: which kernels each one runs, and on what."""

from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    Launch,
    RowBackwardOperands,
    RowGradients,
    RowNorm,
    RowOperands,
    RowResults,
)
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.partials import parameter_sums
from fusednorm.kernels.cpu.plans import cdiv, has_too_few_blocks, row_blocks
from fusednorm.kernels.cpu.row_gradients import COLUMN_BLOCK, column_sums, row_gradients
from fusednorm.kernels.cpu.rows import normalize_rows
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import Axes, scratch


class RowsForward(NamedTuple):
    source: Pointer  # what is normalised: x, or its sum with the residual
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    gate: Pointer
    y: Pointer
    total: Pointer
    stats: Pointer
    extents: Axes
    width: int
    groups: int
    dense: Axes
    x_strides: Axes
    gate_strides: Axes
    dy_strides: Axes
    center: int
    has_gate: Constant
    activation: Constant
    negative_slope: float
    weight_offset: float
    largest_rstd: float
    eps: float


class RowsBackward(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    gate: Pointer
    stats: Pointer
    dy: Pointer
    dtotal: Pointer
    dx: Pointer
    dresidual: Pointer
    dweight: Pointer
    dbias: Pointer
    dgate: Pointer
    partials: Pointer
    extents: Axes
    width: int
    groups: int
    dense: Axes
    x_strides: Axes
    gate_strides: Axes
    dy_strides: Axes
    center: int
    has_gate: Constant
    activation: Constant
    negative_slope: float
    weight_offset: float
    largest_rstd: float
    group_rows: int
    block_rows: int
    terms: int  # rows of partial sums
    parameters: int  # in each of those
    by_blocks: int  # whether blocks of rows fill the partial sums as they go


_forward = Pipeline(RowsForward, normalize_rows)
_backward = Pipeline(RowsBackward, row_gradients, parameter_sums)
_by_columns = Pipeline(RowsBackward, row_gradients, column_sums, parameter_sums)


def _numbers(norm: RowNorm, gate: Tensor | None) -> tuple[Any, ...]:
    name, negative_slope = norm.activation
    activation = gate is not None, ACTIVATIONS.index(name), negative_slope
    return *norm.view, norm.center, *activation, norm.weight_offset, norm.largest_rstd


def rows_forward(norm: RowNorm, given: RowOperands, results: RowResults) -> Launch:
    source, rows = given.x if results.total is None else results.total, norm.view.rows
    arguments = RowsForward._make((source, *given, *results, *_numbers(norm, given.gate), norm.eps))
    job = _forward.bind(arguments, (rows,), rows * norm.view.width)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
        y: Tensor, total: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        job(x if total is None else total, x, residual, weight, bias, gate, y, total, stats)

    return launch


def rows_backward(norm: RowNorm, given: RowBackwardOperands, wanted: RowGradients) -> Launch:
    view, activated = norm.view, norm.activation.name is not None or given.gate is not None
    rows, width, group_rows, parameters = view.rows, view.width, view.rows // view.groups, view.groups * view.width
    wants_sums = wanted.dweight is not None or wanted.dbias is not None
    by_columns = wants_sums and view.is_plain and not activated and has_too_few_blocks(rows, width)
    by_blocks = wants_sums and not by_columns
    block_rows, blocks = row_blocks(group_rows, view.groups) if by_blocks else (min(group_rows, 1 + 1024 // width), 0)
    terms, sums = blocks or 1, cdiv(parameters, LANES) if wants_sums else 0
    row_tasks = cdiv(group_rows, block_rows) * view.groups
    sizes = (group_rows, block_rows, terms, parameters, by_blocks)
    arguments = RowsBackward._make((*given, *wanted, given.stats, *_numbers(norm, given.gate), *sizes))
    if by_columns:
        job = _by_columns.bind(
            arguments, (0 if wanted.dx is None else row_tasks, cdiv(width, COLUMN_BLOCK), sums), rows * width
        )
    else:
        job = _backward.bind(arguments, (row_tasks, sums), rows * width)
    new_partials = scratch(given.stats, 2 * terms * parameters * wants_sums)
    return lambda *tensors: job(*tensors, new_partials())

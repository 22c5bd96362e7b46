"""The row primitives: which kernels each one runs, and on what."""

from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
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
from fusednorm.kernels.description import Launches, scratch
from fusednorm.kernels.layout import Axes, RowView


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


def row_constants(norm: RowNorm, gate: Tensor | None) -> dict[str, int]:
    return {"has_gate": gate is not None, "activation": ACTIVATIONS.index(norm.activation)}


def shared_numbers(norm: RowNorm, view: RowView, constants: dict[str, int]) -> tuple[float, ...]:
    """Those with which each record of the row kernels starts."""
    sizes = *view.extents, view.width, view.groups, *view.dense, *view.x, *view.gate, *view.dy
    return *sizes, norm.center, *constants.values(), norm.negative_slope, norm.weight_offset, norm.largest_rstd


def rows_forward(norm: RowNorm, view: RowView, given: RowOperands, results: RowResults) -> Launches:
    constants = row_constants(norm, given.gate)
    launch = _forward.launch(
        (results.total or given.x, *given, *results),
        tasks=(view.rows,),
        elements=view.rows * view.width,
        numbers=(*shared_numbers(norm, view, constants), norm.eps),
        **constants,
    )
    return [launch]


def rows_backward(norm: RowNorm, view: RowView, given: RowBackwardOperands, wanted: RowGradients) -> Launches:
    rows, width, groups, constants = view.rows, view.width, view.groups, row_constants(norm, given.gate)
    group_rows, parameters = rows // groups, groups * width
    is_activated = norm.activation is not None or given.gate is not None
    wants_sums = wanted.dweight is not None or wanted.dbias is not None
    by_columns = wants_sums and not is_activated and has_too_few_blocks(rows, width) and view.is_plain
    by_blocks = wants_sums and not by_columns
    block_rows, terms = row_blocks(group_rows, groups) if by_blocks else (min(group_rows, 1 + 1024 // width), 1)
    row_tasks, sum_tasks = cdiv(group_rows, block_rows) * groups, cdiv(parameters, LANES) if wants_sums else 0
    tasks: tuple[int, ...] = row_tasks, sum_tasks
    if by_columns:
        tasks = 0 if wanted.dx is None else row_tasks, cdiv(width, COLUMN_BLOCK), sum_tasks
    launch = (_by_columns if by_columns else _backward).launch(
        (*given, *wanted, scratch(given.stats, 2 * terms * parameters if wants_sums else 0)),
        tasks=tasks,
        elements=rows * width,
        numbers=(*shared_numbers(norm, view, constants), group_rows, block_rows, terms, parameters, by_blocks),
        **constants,
    )
    return [launch]

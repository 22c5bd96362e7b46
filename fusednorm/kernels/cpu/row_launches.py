"""The row primitives: which kernels each one runs, and on what."""

from typing import NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import Gradients, Launch, RowBackwardOperands, RowNorm, RowOperands, RowResults
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.partials import parameter_sums
from fusednorm.kernels.cpu.plans import cdiv, row_blocks
from fusednorm.kernels.cpu.rows import COLUMN_BLOCK, column_sums, normalize_rows, row_gradients
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.layout import scratch


class RowsForward(NamedTuple):
    source: Pointer  # what is normalised: x, or its sum with the residual
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    y: Pointer
    total: Pointer
    stats: Pointer
    center: int
    width: int
    eps: float
    weight_offset: float


class RowsBackward(NamedTuple):
    x: Pointer
    weight: Pointer
    stats: Pointer
    dy: Pointer
    dtotal: Pointer
    dx: Pointer
    dresidual: Pointer
    dweight: Pointer
    dbias: Pointer
    partials: Pointer
    center: int
    rows: int
    width: int
    block_rows: int
    terms: int  # rows of partial sums
    by_blocks: int  # whether blocks of rows fill the partial sums as they go
    weight_offset: float


_forward = Pipeline(RowsForward, normalize_rows)
_dx_alone = Pipeline(RowsBackward, row_gradients)
_by_blocks = Pipeline(RowsBackward, row_gradients, parameter_sums)
_by_columns = Pipeline(RowsBackward, row_gradients, column_sums, parameter_sums)


def rows_forward(norm: RowNorm, given: RowOperands, results: RowResults) -> Launch:
    rows, width, center, eps, weight_offset = norm
    source = given.x if results.total is None else results.total
    job = _forward.bind(RowsForward(source, *given, *results, center, width, eps, weight_offset), (rows,), rows * width)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        y: Tensor, total: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        job(x if total is None else total, x, residual, weight, bias, y, total, stats)

    return launch


def rows_backward(norm: RowNorm, given: RowBackwardOperands, wanted: Gradients) -> Launch:
    rows, width, center, _, weight_offset = norm
    wants_sums = wanted.dweight is not None or wanted.dbias is not None
    blocks = row_blocks(rows, width) if wants_sums else None
    block_rows, terms = blocks or (1, 1)
    arguments = RowsBackward(
        *given, *wanted, given.stats, center, rows, width, block_rows, terms, blocks is not None, weight_offset
    )
    if blocks:
        job = _by_blocks.bind(arguments, (terms, cdiv(width, LANES)), rows * width)
    elif wants_sums:
        tasks = (0 if wanted.dx is None else rows, cdiv(width, COLUMN_BLOCK), cdiv(width, LANES))
        job = _by_columns.bind(arguments, tasks, rows * width)
    else:
        job = _dx_alone.bind(arguments, (rows,), rows * width)
    new_partials = scratch(given.stats, 2 * terms * width * wants_sums)
    return lambda *tensors: job(*tensors, new_partials())

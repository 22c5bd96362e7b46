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
from fusednorm.kernels.cpu.launch import BoundJob, Pipeline
from fusednorm.kernels.cpu.memory import Pointer
from fusednorm.kernels.cpu.partials import parameter_sums
from fusednorm.kernels.cpu.plans import cdiv, has_too_few_blocks, row_blocks
from fusednorm.kernels.cpu.row_gradients import COLUMN_BLOCK, column_sums, row_gradients
from fusednorm.kernels.cpu.rows import normalize_rows
from fusednorm.kernels.cpu.vector import LANES
from fusednorm.kernels.launches import Launch, dtypes_of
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


def _sizes(view: RowView) -> tuple[int, ...]:
    return *view.extents, view.width, view.groups, *view.dense, *view.x, *view.gate, *view.dy


def _options(norm: RowNorm, gate: Tensor | None) -> tuple[dict[str, int], tuple[float, ...]]:
    """Returns the constants, and the numbers that follow the sizes in both records."""
    name, negative_slope = norm.activation
    constants = {"has_gate": gate is not None, "activation": ACTIVATIONS.index(name)}
    return constants, (norm.center, *constants.values(), negative_slope, norm.weight_offset, norm.largest_rstd)


class RowsForwardLaunch(Launch):
    def __init__(self, norm: RowNorm, operands: RowOperands, results: RowResults) -> None:
        super().__init__(results.stats)
        source = operands.x if results.total is None else results.total
        constants, options = _options(norm, operands.gate)
        self.job, self.options = _forward.job(dtypes_of(source, *operands, *results), **constants), (*options, norm.eps)

    def _schedule(self, view: RowView) -> BoundJob:
        rows = view.rows
        return BoundJob(self.job, (rows,), rows * view.width, _sizes(view) + self.options)

    def __call__(
        self, view: RowView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        gate: Tensor | None, y: Tensor, total: Tensor | None, stats: Tensor,
    ) -> None:  # fmt: skip
        self.schedule(view)(x if total is None else total, x, residual, weight, bias, gate, y, total, stats)


class RowsBackwardLaunch(Launch):
    def __init__(self, norm: RowNorm, operands: RowBackwardOperands, wanted: RowGradients) -> None:
        super().__init__(operands.stats)
        self.constants, self.options = _options(norm, operands.gate)
        self.dtypes = dtypes_of(*operands, *wanted, operands.stats)
        self.job = _backward.job(self.dtypes, **self.constants)
        self.is_activated = norm.activation.name is not None or operands.gate is not None
        self.wants_dx, self.wants_sums = wanted.dx is not None, wanted.dweight is not None or wanted.dbias is not None

    def _schedule(self, view: RowView) -> tuple[BoundJob, int]:
        """Returns the job, and the count of its partial sums."""
        rows, width, groups = view.rows, view.width, view.groups
        group_rows, parameters = rows // groups, groups * width
        by_columns = self.wants_sums and not self.is_activated and has_too_few_blocks(rows, width) and view.is_plain
        by_blocks = self.wants_sums and not by_columns
        block_rows, terms = row_blocks(group_rows, groups) if by_blocks else (min(group_rows, 1 + 1024 // width), 1)
        row_tasks, sum_tasks = cdiv(group_rows, block_rows) * groups, cdiv(parameters, LANES) if self.wants_sums else 0
        numbers = (*_sizes(view), *self.options, group_rows, block_rows, terms, parameters, by_blocks)
        if by_columns:
            tasks = row_tasks if self.wants_dx else 0, cdiv(width, COLUMN_BLOCK), sum_tasks
            job = BoundJob(_by_columns.job(self.dtypes, **self.constants), tasks, rows * width, numbers)
        else:
            job = BoundJob(self.job, (row_tasks, sum_tasks), rows * width, numbers)
        return job, 2 * terms * parameters if self.wants_sums else 0

    def __call__(
        self, view: RowView, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None,
        stats: Tensor, dy: Tensor, dtotal: Tensor | None, dx: Tensor | None, dresidual: Tensor | None,
        dweight: Tensor | None, dbias: Tensor | None, dgate: Tensor | None,
    ) -> None:  # fmt: skip
        job, partials = self.schedule(view)
        job(x, weight, bias, gate, stats, dy, dtotal, dx, dresidual, dweight, dbias, dgate, self.scratch(partials))

"""Makes a row norm's result again from its statistics, and takes the checksum on the way."""

from typing import Any, NamedTuple

from fusednorm.kernels.contracts import RowNorm, RowRebuildOperands
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.checksums import add_to_checksum, add_to_lane_sums, new_lane_sums, zeroed
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, only_if, prefetch, rounded, shifted, store
from fusednorm.kernels.cpu.plans import AHEAD
from fusednorm.kernels.cpu.row_launches import row_constants, shared_numbers
from fusednorm.kernels.cpu.row_walk import row_at, run_at, saved_for
from fusednorm.kernels.cpu.rows import result_at
from fusednorm.kernels.cpu.strips import along, over_strip
from fusednorm.kernels.cpu.vector import LANES, full
from fusednorm.kernels.description import Buffer, Launches, new_checksum
from fusednorm.kernels.layout import Axes, RowView


@over_strip
def _rebuild_row(at: int, live: int, row: Any, saved: Any, affine: Any, activation: Any, results: Any) -> None:
    (x, gate), (y, start, lane_sums) = row, results
    prefetch(x, at + AHEAD)
    prefetch(y, start + at + AHEAD)
    result = result_at(at, live, x, gate, saved, affine, activation)
    store(y, start + at, live, result)
    add_to_lane_sums(lane_sums, start + at, live, rounded(y, result))


def rebuild_rows(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    gates, activation = only_if(call.has_gate, call.gate), (call.activation, call.negative_slope)
    lane_sums, dense = new_lane_sums(call.x), call.dense
    store(lane_sums, 0, LANES, full(call.x, 0))
    while first < last:
        place, count = run_at(first, last, call.extents)
        x, gate = row_at(call.x, place, call.x_strides), row_at(gates, place, call.gate_strides)
        own = place[0] * call.width if call.groups > 1 else 0
        start = place[0] * dense.outer + place[1] * dense.middle + place[2] * dense.inner
        affine = shifted(call.weight, own), full(call.stats, call.weight_offset), shifted(call.bias, own)
        for row in range(count):
            operands = shifted(x, row * call.x_strides.inner), shifted(gate, row * call.gate_strides.inner)
            saved, results = (
                saved_for(call.stats, first + row, call.center),
                (call.y, start + row * dense.inner, lane_sums),
            )
            _rebuild_row(along(0, call.width), operands, saved, affine, activation, results)
        first += count
    add_to_checksum(call.checksum, lane_sums)


class RowsRebuild(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    gate: Pointer
    stats: Pointer
    y: Pointer
    checksum: Pointer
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


_rebuild = Pipeline(RowsRebuild, rebuild_rows)


def rows_rebuild(norm: RowNorm, view: RowView, given: RowRebuildOperands, y: Buffer) -> Launches:
    constants, checksum = row_constants(norm, given.gate), new_checksum(y.device)
    launch = _rebuild.launch(
        (*given, y, checksum),
        tasks=(view.rows,),
        elements=view.rows * view.width,
        numbers=shared_numbers(norm, view, constants),
        **constants,
    )
    return [zeroed(checksum), launch]

"""Makes a channel norm's result again from its statistics, and takes the checksum on the way."""

from typing import Any, NamedTuple

from fusednorm.kernels.contracts import ACTIVATIONS, ChannelNorm, RebuildOperands
from fusednorm.kernels.cpu.activations import activate
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import centred, coefficients_of, fill_table
from fusednorm.kernels.cpu.checksums import add_to_checksum, add_to_lane_sums, new_lane_sums, zeroed
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, null, only_if, prefetch, present, rounded, store
from fusednorm.kernels.cpu.plans import Geometry, tiling
from fusednorm.kernels.cpu.strips import over_strip
from fusednorm.kernels.cpu.tiles import ahead_of, locate, new_table, strip_at
from fusednorm.kernels.cpu.vector import LANES, full
from fusednorm.kernels.description import Buffer, Launches, new_checksum
from fusednorm.kernels.layout import ChannelView


@over_strip
def _rebuild_strip(at: int, live: int, source: Any, coefficients: Any, stepwise: int, results: Any) -> None:
    (x, residual, activation, ahead), (y, lane_sums) = source, results
    prefetch(y, at + ahead)
    _, z = centred(at, live, (x, null(residual), activation, ahead), coefficients)
    if stepwise:
        z = rounded(y, z)
    if present(residual):
        prefetch(residual, at + ahead)
        z += load(residual, at, live)
        if stepwise:
            z = rounded(y, z)
    result = activate(z, activation)
    store(y, at, live, result)
    add_to_lane_sums(lane_sums, at, live, rounded(y, result))


def rebuild(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    table, lane_sums, residual = new_table(call.x), new_lane_sums(call.x), only_if(call.has_residual, call.residual)
    store(lane_sums, 0, LANES, full(call.x, 0))
    for task in range(first, last):
        tile = locate(task, call.geometry, call.interleaved)
        fill_table(table, tile, call.geometry, (call.stats, call.weight, call.bias, call.eps, 0), null(call.stats))
        for row in range(0, tile.rows, tile.row_step):
            source = (call.x, residual, (call.activation, call.negative_slope), ahead_of(tile, row))
            for unit in range(tile.units):
                strip, coefficients = strip_at(tile, row, unit), coefficients_of(table, tile, unit)
                _rebuild_strip(strip, source, coefficients, call.stepwise, (call.y, lane_sums))
    add_to_checksum(call.checksum, lane_sums)


class ChannelsRebuild(NamedTuple):
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    stats: Pointer
    y: Pointer
    checksum: Pointer
    geometry: Geometry
    interleaved: Constant
    eps: float
    activation: Constant
    negative_slope: float
    has_residual: Constant
    stepwise: Constant


_rebuild = Pipeline(ChannelsRebuild, rebuild)


def channels_rebuild(
    norm: ChannelNorm, view: ChannelView, given: RebuildOperands, y: Buffer, stepwise: bool
) -> Launches:
    (tiles, _, _, geometry), checksum, interleaved = tiling(view), new_checksum(y.device), view.inner == 1
    activation, has_residual = ACTIVATIONS.index(norm.activation), given.residual is not None
    launch = _rebuild.launch(
        (*given, y, checksum),
        tasks=(tiles,),
        elements=view.numel,
        numbers=(*geometry, interleaved, norm.eps, activation, norm.negative_slope, has_residual, stepwise),
        interleaved=interleaved,
        activation=activation,
        has_residual=has_residual,
        stepwise=stepwise,
    )
    return [zeroed(checksum), launch]

"""Makes a channel norm's result again from its statistics, and takes the checksum on the way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm.kernels.contracts import ACTIVATIONS, ChannelNorm, RebuildOperands
from fusednorm.kernels.cpu.activations import activate
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import centred, coefficients_of, fill_table
from fusednorm.kernels.cpu.checksums import add_to_checksum, add_to_lane_sums, new_checksum, new_lane_sums
from fusednorm.kernels.cpu.launch import BoundJob, Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, null, only_if, prefetch, present, rounded, store
from fusednorm.kernels.cpu.plans import Geometry, tiling
from fusednorm.kernels.cpu.strips import over_strip
from fusednorm.kernels.cpu.tiles import ahead_of, locate, new_table, strip_at
from fusednorm.kernels.cpu.vector import LANES, full
from fusednorm.kernels.launches import Launch, dtypes_of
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


class ChannelsRebuildLaunch(Launch):
    def __init__(self, norm: ChannelNorm, stepwise: bool, operands: RebuildOperands, y: Tensor) -> None:
        super().__init__(operands.stats)
        activation, has_residual = ACTIVATIONS.index(norm.activation.name), operands.residual is not None
        self.dtypes = (*dtypes_of(*operands, y), torch.int64)
        self.constants = {"activation": activation, "has_residual": has_residual, "stepwise": stepwise}
        self.options = norm.eps, activation, norm.activation.negative_slope, has_residual, stepwise

    def _schedule(self, view: ChannelView) -> BoundJob:
        (tiles, _, _, geometry), interleaved = tiling(view), view.inner == 1
        job = _rebuild.job(self.dtypes, interleaved=interleaved, **self.constants)
        return BoundJob(job, (tiles,), view.numel, (*geometry, interleaved, *self.options))

    def __call__(
        self, view: ChannelView, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        stats: Tensor, y: Tensor,
    ) -> Tensor:  # fmt: skip
        self.schedule(view)(x, residual, weight, bias, stats, y, total := new_checksum())
        return total

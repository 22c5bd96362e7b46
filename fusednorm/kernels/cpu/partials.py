"""Adds up the tasks' partial gradient sums, in float64 and in a fixed order."""

from typing import Any

from torch import Tensor

from fusednorm.kernels.cpu.launch import Kernel
from fusednorm.kernels.cpu.memory import Pointer, present, store
from fusednorm.kernels.cpu.plans import cdiv
from fusednorm.kernels.cpu.tiles import load_strided
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, subroutine


@subroutine
def _column_sum(partials: Pointer, at: int, rows: int, stride: int, step: int, live: int) -> Vector:
    total = full(partials, 0)
    for row in range(rows):
        total += load_strided(partials, at + row * stride, step, live)
    return total


def _finish(first: int, last: int, arguments: Any) -> None:
    partials, dweight, dbias, weight, sums, parts, samples, channels, pool = arguments[0]
    slots, groups = samples * channels, channels // pool
    plane = parts * slots
    for at in range(first * LANES, last * LANES, LANES):
        live = channels - at
        if present(dbias):
            store(dbias, at, live, _column_sum(partials, at, parts * samples, channels, 1, live))
        if present(dweight):
            store(dweight, at, live, _column_sum(partials, plane + at, parts * samples, channels, 1, live))
        live = groups - at
        for sample in range(samples if present(sums) and live > 0 else 0):
            for which in range(2):
                total = full(partials, 0)
                for channel in range(at * pool, at * pool + pool):
                    start = which * plane + sample * channels + channel
                    scale = load_strided(weight, channel, pool, live) if present(weight) else full(partials, 1)
                    total = fma(scale, _column_sum(partials, start, parts, slots, pool, live), total)
                store(sums, (which * samples + sample) * groups + at, live, total)


_launch_finish = Kernel(_finish, double=True)


def finish(
    partials: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    weight: Tensor | None = None,
    sums: Tensor | None = None,
    pool: int = 1,
) -> None:
    """From sums of g and g * x̂, [2, parts, samples, channels], to totals by channel and by statistic."""
    _, parts, samples, channels = partials.shape
    tensors = (partials, dweight, dbias, weight, sums)
    _launch_finish(cdiv(channels, LANES), partials.numel(), tensors, (parts, samples, channels, pool))

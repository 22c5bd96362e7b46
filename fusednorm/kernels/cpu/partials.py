"""Adds up the tasks' partial gradient sums, in float64 and in a fixed order.

Partials are sums of g and of g * x̂, [2, parts, samples, channels].
"""

from typing import Any

from fusednorm.kernels.cpu.build import in_double
from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, present, store
from fusednorm.kernels.cpu.tiles import bundle_at
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full


@inlined
def _column_sums(partials: Pointer, at: int, rows: int, stride: int, live: int) -> tuple[Vector, Vector]:
    total = products = full(partials, 0)
    for row in range(rows):
        total += load(partials, at + row * stride, live)
        products += load(partials, at + (rows + row) * stride, live)
    return total, products


@in_double
def parameter_sums(first: int, last: int, arguments: Any) -> None:
    """A task is one vector of the `parameters`, each with `terms` partial sums."""
    call = arguments[0]
    for at in range(first * LANES, last * LANES, LANES):
        live = call.parameters - at
        total, products = _column_sums(call.partials, at, call.terms, call.parameters, live)
        if present(call.dbias):
            store(call.dbias, at, live, total)
        if present(call.dweight):
            store(call.dweight, at, live, products)


@in_double
def statistic_sums(first: int, last: int, arguments: Any) -> None:
    """Weighted totals for each statistic. Lanes are statistics, or the channels of one group."""
    call = arguments[0]
    partials, geometry = call.partials, call.geometry
    slots, pool = geometry.samples * geometry.channels, geometry.pool
    step, one = LANES if pool == 1 else 1, full(partials, 1)
    for task in range(first, last):
        at, end = bundle_at(task, geometry)
        while at < end:
            live = min(step, end - at)
            total = products = full(partials, 0)
            for member in range(0, pool, LANES):
                slot, lanes = at * pool + member, max(pool, live) - member
                scale = load_or(call.weight, slot % geometry.channels, lanes, one) if present(call.weight) else one
                sums = _column_sums(partials, slot, geometry.parts, slots, lanes)
                total, products = fma(scale, sums[0], total), fma(scale, sums[1], products)
            store(call.sums, at, live, total if pool == 1 else across(total))
            store(call.sums, slots // pool + at, live, products if pool == 1 else across(products))
            at += step

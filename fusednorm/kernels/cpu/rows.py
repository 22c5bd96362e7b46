"""LayerNorm and RMSNorm over rows, forward. A row is read again from cache, not from memory."""

import math
from typing import Any

from fusednorm.kernels.contracts import LEAST_VARIANCE
from fusednorm.kernels.cpu.activations import activate
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, only_if, prefetch, present, put, shifted, splat, store
from fusednorm.kernels.cpu.plans import AHEAD
from fusednorm.kernels.cpu.row_walk import ahead, gain, row_at, run_at, saved_for, shift, standardized, summed_over_row
from fusednorm.kernels.cpu.strips import along, over_strip
from fusednorm.kernels.cpu.vector import LANES, Vector, across, fma, full, lane, sqrt
from fusednorm.kernels.cpu.welford import (
    at_most,
    centre,
    centred_sums,
    finite_or_zero,
    inverse,
    is_off_centre,
    scale_for,
    second_moment,
)

_centred_row = summed_over_row(centred_sums)


@over_strip
def _add(at: int, live: int, x: Pointer, residual: Pointer, total: Pointer) -> None:
    prefetch(x, at + AHEAD)
    prefetch(residual, at + AHEAD)
    store(total, at, live, load(x, at, live) + load(residual, at, live))


@inlined
def result_at(at: int, live: int, x: Pointer, gate: Pointer, saved: Any, affine: Any, activation: Any) -> Vector:
    weight, offset, bias = affine
    z = fma(standardized(x, at, live, saved), gain(weight, at, live, offset), shift(bias, at, live))
    return z * activate(load(gate, at, live), activation) if present(gate) else activate(z, activation)


@over_strip
def _write_row(at: int, live: int, row: Any, saved: Any, affine: Any, activation: Any, aheads: Any) -> None:
    (x, gate, y), (x_ahead, gate_ahead, y_ahead) = row, aheads
    prefetch(x, at + x_ahead)
    prefetch(y, at + y_ahead)
    if present(gate):
        prefetch(gate, at + gate_ahead)
    store(y, at, live, result_at(at, live, x, gate, saved, affine, activation))


@inlined
def _keep(stats: Pointer, row: int, center: int, rstd: Vector, hi: Vector, lo: Vector) -> None:
    put(stats, 3 * row if center else row, rstd)
    if center:
        put(stats, 3 * row + 1, hi)
        put(stats, 3 * row + 2, lo)


@subroutine
def _measure_scaled(x: Pointer, stride: int, stats: Pointer, rows: int, width: int, center: int, eps: float) -> None:
    """Take again the statistics of those rows whose squares left the range."""
    zero, share = full(stats, 0), full(stats, 1 / width)
    for row in range(rows):
        rstd, hi, total = saved_for(stats, row, center)
        if 0 < lane(rstd, 0) <= LEAST_VARIANCE**-0.5:
            continue
        # The first sums find the scale, the second the centre, and the third the moments.
        scale = full(stats, 1)
        for attempt in range(3):
            total, squares = _centred_row(width, zero, shifted(x, row * stride), hi, scale, AHEAD)
            total = total if center else zero
            if attempt == 0:
                scale = scale_for(squares, share, hi, eps)
            elif attempt == 1:
                hi = finite_or_zero(fma(total * share, inverse(scale), hi))
        variance = fma(second_moment(squares, total, total * share), share, scale * eps * scale)
        _keep(stats, row, center, scale / sqrt(variance), hi, total * share * inverse(scale))


@inlined
def _measure(
    x: Pointer, stride: int, stats: Pointer, rows: int, width: int, center: int, eps: float, reach: int
) -> None:
    zero, share, sample, in_range = full(stats, 0), full(stats, 1 / width), min(width, LANES), True
    for row in range(rows if center else 0):
        pivot = finite_or_zero(splat(x, row * stride))
        put(stats, 3 * row + 1, centre(pivot, across(load_or(x, row * stride, sample, pivot) - pivot) * (1 / sample)))
    for row in range(rows):
        hi = splat(stats, 3 * row + 1) if center else zero
        for attempt in range(2):
            total, squares = _centred_row(width, zero, shifted(x, row * stride), hi, full(stats, 1), reach)
            if attempt or not (center and is_off_centre(total, squares, share)):
                break
            hi = centre(hi, total * share)
        total = total if center else zero
        lo = total * share
        variance = lane(fma(second_moment(squares, total, lo), share, eps), 0)
        _keep(stats, row, center, full(stats, lane(full(stats, 1), 0) / math.sqrt(variance)), hi, lo)
        in_range &= (variance >= LEAST_VARIANCE) & (variance < math.inf)
    if not in_range:
        _measure_scaled(x, stride, stats, rows, width, center, eps)


def normalize_rows(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    gates, activation = only_if(call.has_gate, call.gate), (call.activation, call.negative_slope)
    center, width, dense = call.center, call.width, call.dense
    strides = dense if present(call.residual) else call.x_strides
    aheads = ahead(width, strides.inner), ahead(width, call.gate_strides.inner), ahead(width, dense.inner)
    reach, batch = AHEAD if strides.inner == width else aheads[0], max(1, AHEAD // width)
    while first < last:
        place, count = run_at(first, last, call.extents)
        source, y = row_at(call.source, place, strides), row_at(call.y, place, dense)
        gate, own = row_at(gates, place, call.gate_strides), place[0] * width if call.groups > 1 else 0
        affine = shifted(call.weight, own), full(call.stats, call.weight_offset), shifted(call.bias, own)
        # Narrow rows take each step in batches, as one row's steps would wait on each other.
        for start in range(0, count, batch):
            rows, stats = min(batch, count - start), shifted(call.stats, (first + start) * (3 if center else 1))
            for row in range(start, start + rows if present(call.residual) else start):
                x = shifted(row_at(call.x, place, call.x_strides), row * call.x_strides.inner)
                residual = shifted(row_at(call.residual, place, dense), row * dense.inner)
                _add(along(0, width), x, residual, shifted(source, row * dense.inner))
            _measure(shifted(source, start * strides.inner), strides.inner, stats, rows, width, center, call.eps, reach)
            for row in range(rows if call.largest_rstd < math.inf else 0):
                put(stats, row, at_most(splat(stats, row), call.largest_rstd))
            for row in range(start, start + rows):
                tensors = (
                    shifted(source, row * strides.inner),
                    shifted(gate, row * call.gate_strides.inner),
                    shifted(y, row * dense.inner),
                )
                _write_row(along(0, width), tensors, saved_for(stats, row - start, center), affine, activation, aheads)
        first += count

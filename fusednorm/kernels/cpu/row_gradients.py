"""LayerNorm and RMSNorm over rows, backward."""

from typing import Any

from fusednorm.kernels.cpu.activations import activate, through_activation
from fusednorm.kernels.cpu.helpers import inlined
from fusednorm.kernels.cpu.memory import Pointer, load, null, only_if, prefetch, present, shifted, store
from fusednorm.kernels.cpu.row_walk import ahead, gain, row_at, run_at, saved_for, shift, standardized, summed_over_row
from fusednorm.kernels.cpu.strips import Sums, along, over_strip, summed_over_strip
from fusednorm.kernels.cpu.vector import Vector, fma, full
from fusednorm.kernels.cpu.welford import slope_unless_capped

COLUMN_BLOCK = 512


@inlined
def _accumulate(partials: Pointer, at: int, plane: int, live: int, g: Vector, xhat: Vector) -> None:
    store(partials, at, live, load(partials, at, live) + g)
    store(partials, plane + at, live, fma(g, xhat, load(partials, plane + at, live)))


@over_strip
def _clear(at: int, live: int, partials: Pointer, plane: int) -> None:
    store(partials, at, live, full(partials, 0))
    store(partials, plane + at, live, full(partials, 0))


@inlined
def _behind_activation(
    at: int, live: int, row: Any, affine: Any, activation: Any, dgate: Pointer
) -> tuple[Vector, ...]:
    """x̂, what multiplies it, and the gradient of z. Also writes that of the gate."""
    (x, gate, dy, saved), (weight, offset, bias) = row, affine
    xhat, scale, g = standardized(x, at, live, saved), gain(weight, at, live, offset), load(dy, at, live)
    z = fma(xhat, scale, shift(bias, at, live))
    if not present(gate):
        return xhat, scale, through_activation(g, z, activation)
    opening = load(gate, at, live)
    if present(dgate):
        store(dgate, at, live, through_activation(g * z, opening, activation))
    return xhat, scale, g * activate(opening, activation)


@summed_over_strip
def _gradient_sums(sums: Sums, at: int, live: int, operands: Any, dgate: Pointer, partials: Any, x_ahead: int) -> Sums:
    (row, affine, activation), (own, plane) = operands, partials
    prefetch(row[0], at + x_ahead)
    xhat, scale, g = _behind_activation(at, live, row, affine, activation, dgate)
    if present(own):
        _accumulate(own, at, plane, live, g, xhat)
    g *= scale
    return sums[0] + g, fma(g, xhat, sums[1])


_gradient_row = summed_over_row(_gradient_sums)


@over_strip
def _write_gradient(at: int, live: int, operands: Any, terms: Sums, dense: Any, dgate: Pointer, aheads: Any) -> None:
    (row, affine, activation), (dtotal, dx, dresidual), (dy_ahead, dense_ahead) = operands, dense, aheads
    (_, _, dy, (rstd, _, _)), (constant, slope) = row, terms
    prefetch(dy, at + dy_ahead)
    prefetch(dx, at + dense_ahead)
    xhat, scale, g = _behind_activation(at, live, row, affine, activation, null(dgate))
    result = fma(xhat, slope, g * scale + constant) * rstd
    if present(dtotal):
        prefetch(dtotal, at + dense_ahead)
        result += load(dtotal, at, live)
    store(dx, at, live, result)
    if present(dresidual):
        store(dresidual, at, live, result)


def row_gradients(first: int, last: int, arguments: Any) -> None:
    """A task is a block of rows from one group. Blocks of the same rows in different groups are neighbours."""
    call = arguments[0]
    gates, activation = only_if(call.has_gate, call.gate), (call.activation, call.negative_slope)
    biases = call.bias if call.has_gate or call.activation else null(call.bias)
    stats, center, width, dense = call.stats, call.center, call.width, call.dense
    zero, share, plane = full(stats, 0), full(stats, -1 / width), call.terms * call.parameters
    x_ahead, aheads = (
        ahead(width, call.x_strides.inner),
        (ahead(width, call.dy_strides.inner), ahead(width, dense.inner)),
    )
    for task in range(first, last):
        block, group = divmod(task, call.groups)
        own = shifted(call.partials, task * width) if call.by_blocks else null(call.partials)
        if present(own):
            _clear(along(0, width), own, plane)
        affine = shifted(call.weight, group * width), full(stats, call.weight_offset), shifted(biases, group * width)
        index = group * call.group_rows + block * call.block_rows
        end = min(index + call.block_rows, (group + 1) * call.group_rows)
        while index < end:
            (outer, middle, inner), count = run_at(index, end, call.extents)
            for step in range(count):
                place = outer, middle, inner + step
                x, gate = row_at(call.x, place, call.x_strides), row_at(gates, place, call.gate_strides)
                row = x, gate, row_at(call.dy, place, call.dy_strides), saved_for(stats, index + step, center)
                operands, dgate = (row, affine, activation), row_at(call.dgate, place, dense)
                total, products = _gradient_row(width, zero, operands, dgate, (own, plane), x_ahead)
                if present(call.dx):
                    slope = slope_unless_capped(products * share, row[3][0], call.largest_rstd)
                    terms = total * share if center else zero, slope
                    results = (
                        row_at(call.dtotal, place, dense),
                        row_at(call.dx, place, dense),
                        row_at(call.dresidual, place, dense),
                    )
                    _write_gradient(along(0, width), operands, terms, results, dgate, aheads)
            index += count


@over_strip
def _add_row(
    column: int, live: int, start: int, width: int, x: Pointer, dy: Pointer, saved: Any, sums: Pointer
) -> None:
    at = start + column
    prefetch(x, at + width)
    prefetch(dy, at + width)
    _accumulate(sums, column, width, live, load(dy, at, live), standardized(x, at, live, saved))


def column_sums(first: int, last: int, arguments: Any) -> None:
    """For a few wide rows that are plain and have no activation."""
    call = arguments[0]
    partials, width = call.partials, call.width
    for block in range(first, last):
        columns = along(block * COLUMN_BLOCK, min(COLUMN_BLOCK, width - block * COLUMN_BLOCK))
        _clear(columns, partials, width)
        for row in range(call.group_rows):
            _add_row(columns, row * width, width, call.x, call.dy, saved_for(call.stats, row, call.center), partials)

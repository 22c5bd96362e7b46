"""LayerNorm and RMSNorm over the channels of an NCHW tensor. Each lane is one position, and walks down them."""

from typing import Any, NamedTuple

from fusednorm.kernels.contracts import RowBackwardOperands, RowGradients, RowNorm, RowOperands, RowResults
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, prefetch, present, put, shifted, splat, store
from fusednorm.kernels.cpu.partials import parameter_sums
from fusednorm.kernels.cpu.plans import RUN, cdiv, column_blocks
from fusednorm.kernels.cpu.row_walk import standardized
from fusednorm.kernels.cpu.strips import Sums, down
from fusednorm.kernels.cpu.vector import LANES, Vector, across, any_lane, fma, full, sqrt
from fusednorm.kernels.cpu.welford import (
    at_most,
    centre,
    centred_sums,
    finite_or_zero,
    inverse,
    is_off_centre,
    scale_for,
    second_moment,
    slope_unless_capped,
)
from fusednorm.kernels.description import Launches, scratch
from fusednorm.kernels.layout import ChannelView

NEXT = 2 * LANES  # the vector of positions that is worth prefetching


class ColumnsForward(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    y: Pointer
    stats: Pointer
    grid: ChannelView  # Numba keeps the name `view` for arrays
    center: int
    eps: float
    weight_offset: float
    largest_rstd: float


class ColumnsBackward(NamedTuple):
    x: Pointer
    weight: Pointer
    stats: Pointer
    dy: Pointer
    dx: Pointer
    dweight: Pointer
    dbias: Pointer
    partials: Pointer
    grid: ChannelView  # Numba keeps the name `view` for arrays
    center: int
    weight_offset: float
    largest_rstd: float
    block: int
    terms: int
    parameters: int


@inlined
def _locate(vector: int, view: ChannelView) -> tuple[int, int, int]:
    """The offset of a vector of positions, that of its statistics, and its live lanes."""
    sample, index = divmod(vector, (view.channels + LANES - 1) // LANES)
    position = index * LANES
    return (
        sample * view.outer * view.channels + position,
        sample * view.channels + position,
        min(LANES, view.channels - position),
    )


@inlined
def _gain(weight: Pointer, feature: int, offset: Vector) -> Vector:
    return splat(weight, feature) + offset if present(weight) else full(offset, 1)


@subroutine
def _sums(x: Pointer, live: int, features: int, stride: int, hi: Vector, scale: Vector) -> Sums:
    total = squares = zero = full(hi, 0)
    for first in range(0, features, RUN):
        sums = centred_sums(down(first * stride, live, min(RUN, features - first), stride), zero, x, hi, scale, NEXT)
        total, squares = total + sums[0], squares + sums[1]
    return total, squares


@inlined
def _measure(x: Pointer, live: int, features: int, stride: int, center: int, eps: float) -> tuple[Vector, ...]:
    hi = zero = full(x, 0)
    one, share = full(x, 1), full(x, 1 / features)
    if center:
        pivot, sample = finite_or_zero(load(x, 0, live)), min(features, RUN)
        hi = centre(pivot, _sums(x, live, sample, stride, pivot, one)[0] * (1 / sample))
    total, squares = _sums(x, live, features, stride, hi, one)
    scale = scale_for(squares, share, hi, eps)
    if any_lane(scale != 1):
        total, squares = _sums(x, live, features, stride, hi, scale)
    if center and is_off_centre(total, squares, share):
        hi = finite_or_zero(fma(total * share, inverse(scale), hi))
        total, squares = _sums(x, live, features, stride, hi, scale)
    total = total if center else zero
    variance = fma(second_moment(squares, total, total * share), share, scale * eps * scale)
    return scale / sqrt(variance), hi, total * share * inverse(scale)


def normalize_columns(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    features, stride, slots = call.grid.outer, call.grid.channels, call.grid.samples * call.grid.channels
    offset = full(call.stats, call.weight_offset)
    for vector in range(first, last):
        start, slot, live = _locate(vector, call.grid)
        x, y = shifted(call.x, start), shifted(call.y, start)
        rstd, hi, lo = _measure(x, live, features, stride, call.center, call.eps)
        saved = at_most(rstd, call.largest_rstd), hi, lo
        for plane in range(3 if call.center else 1):
            store(call.stats, plane * slots + slot, live, saved[plane])
        for feature in range(features):
            at, bias = feature * stride, splat(call.bias, feature) if present(call.bias) else full(offset, 0)
            prefetch(y, at + NEXT)
            store(y, at, live, fma(standardized(x, at, live, saved), _gain(call.weight, feature, offset), bias))


@inlined
def _gradient_sums(row: Any, weight: Pointer, offset: Vector, view: ChannelView, partials: Pointer, plane: int) -> Sums:
    (x, dy, live, saved), features = row, view.outer
    total = products = zero = full(offset, 0)
    for first in range(0, features, RUN):
        run_total = run_products = zero
        for feature in range(first, min(first + RUN, features)):
            at = feature * view.channels
            prefetch(x, at + NEXT)
            prefetch(dy, at + NEXT)
            xhat, g = standardized(x, at, live, saved), load(dy, at, live)
            if present(partials):
                put(partials, feature, splat(partials, feature) + across(g))
                put(partials, plane + feature, splat(partials, plane + feature) + across(g * xhat))
            g *= _gain(weight, feature, offset)
            run_total, run_products = run_total + g, fma(g, xhat, run_products)
        total, products = total + run_total, products + run_products
    return total, products


def column_gradients(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    view, stats, plane = call.grid, call.stats, call.terms * call.parameters
    slots, vectors = view.samples * view.channels, view.samples * ((view.channels + LANES - 1) // LANES)
    zero, share, offset = full(stats, 0), full(stats, -1 / view.outer), full(stats, call.weight_offset)
    for block in range(first, last):
        partials = shifted(call.partials, block * view.outer)
        for feature in range(0, view.outer if present(partials) else 0, LANES):
            store(partials, feature, view.outer - feature, zero)
            store(partials, plane + feature, view.outer - feature, zero)
        for vector in range(block * call.block, min(vectors, (block + 1) * call.block)):
            start, slot, live = _locate(vector, view)
            x, dy, dx, rstd = (
                shifted(call.x, start),
                shifted(call.dy, start),
                shifted(call.dx, start),
                load(stats, slot, live),
            )
            saved = (
                (rstd, load(stats, slots + slot, live), load(stats, 2 * slots + slot, live))
                if call.center
                else (rstd, zero, zero)
            )
            total, products = _gradient_sums((x, dy, live, saved), call.weight, offset, view, partials, plane)
            constant = total * share if call.center else zero
            slope = slope_unless_capped(products * share, rstd, call.largest_rstd)
            for feature in range(view.outer if present(dx) else 0):
                at = feature * view.channels
                prefetch(dx, at + NEXT)
                g = load(dy, at, live) * _gain(call.weight, feature, offset) + constant
                store(dx, at, live, fma(standardized(x, at, live, saved), slope, g) * rstd)


_forward = Pipeline(ColumnsForward, normalize_columns)
_backward = Pipeline(ColumnsBackward, column_gradients, parameter_sums)


def columns_forward(norm: RowNorm, view: ChannelView, given: RowOperands, results: RowResults) -> Launches:
    launch = _forward.launch(
        (given.x, given.weight, given.bias, results.y, results.stats),
        tasks=(view.samples * cdiv(view.channels, LANES),),
        elements=view.numel,
        numbers=(*view, norm.center, norm.eps, norm.weight_offset, norm.largest_rstd),
    )
    return [launch]


def columns_backward(norm: RowNorm, view: ChannelView, given: RowBackwardOperands, wanted: RowGradients) -> Launches:
    block, blocks = column_blocks(view)
    summed = 0 if wanted.dweight is None and wanted.dbias is None else view.outer
    partials = scratch(given.stats, 2 * blocks * summed)  # if it is empty, its pointer is null
    launch = _backward.launch(
        (given.x, given.weight, given.stats, given.dy, wanted.dx, wanted.dweight, wanted.dbias, partials),
        tasks=(blocks, cdiv(summed, LANES)),
        elements=view.numel,
        numbers=(*view, norm.center, norm.weight_offset, norm.largest_rstd, block, blocks, view.outer),
    )
    return [launch]

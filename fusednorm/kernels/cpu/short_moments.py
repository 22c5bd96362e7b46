"""Moments of a few values each. Backward measures them again."""

from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.contracts import MomentBackwardOperands, Report, Reported
from fusednorm.kernels.cpu import short
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, load_or, null, present, shifted, store
from fusednorm.kernels.cpu.short import CENTRES, FIRST, SECOND, SQUARES, TOTAL, Shape, measure, spread, state_at
from fusednorm.kernels.cpu.strips import over_strip
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, sqrt, where
from fusednorm.kernels.cpu.welford import inverse
from fusednorm.kernels.description import Buffer, Launch
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.slopes import spread_factor


class ShortMoments(NamedTuple):
    x: Pointer
    spread: Pointer  # in backward, this and the mean are their gradients
    mean: Pointer
    dx: Pointer
    sizes: Shape
    root: int
    eps: float
    freedom: float
    factor: float


def short_moments(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    shape, table = call.sizes, short.new_table(call.x)
    for task in range(first, last):
        first_sample, last_sample, start, count = short.locate(task, shape)
        for sample in range(first_sample, last_sample):
            offset = sample * shape.outer * shape.width + start * shape.run
            measure(shifted(call.x, offset), count, shape, table, call.eps)
            slot = sample * (shape.width // shape.run) + start
            for at in range(0, count, LANES):
                hi, lo, m2, scale = state_at(table, at, count - at, shape)
                variance, unit = m2 / call.freedom, inverse(scale)
                store(call.spread, slot + at, count - at, (sqrt(variance) if call.root else variance * unit) * unit)
                store(call.mean, slot + at, count - at, hi + lo)


@over_strip
def _write_gradient(at: int, live: int, x: Pointer, dx: Pointer, hi: Vector, slope: Vector, constant: Vector) -> None:
    store(dx, at, live, fma(load_or(x, at, live, hi) - hi, slope, constant) if present(x) else constant)


def short_moment_gradients(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    shape, table, zero = call.sizes, short.new_table(call.x), full(call.x, 0)
    x = call.x if present(call.spread) else null(call.x)  # else x plays no part, and an inf must not become a NaN
    for task in range(first, last):
        first_sample, last_sample, start, count = short.locate(task, shape)
        for sample in range(first_sample, last_sample):
            offset = sample * shape.outer * shape.width + start * shape.run
            measure(shifted(call.x, offset), count, shape, table, call.eps)
            slot = sample * (shape.width // shape.run) + start
            for at in range(0, count, LANES):
                _, lo, m2, scale = state_at(table, at, count - at, shape)
                dmean = load(call.mean, slot + at, count - at) if present(call.mean) else zero
                slope, constant = zero, dmean / (shape.outer * shape.run)
                if present(x):
                    slope = load(call.spread, slot + at, count - at) * call.factor
                    if call.root:
                        slope = where(m2 == 0, zero if call.freedom > 0 else slope, slope / sqrt(m2) * scale)
                    constant = constant - lo * slope
                store(table, SQUARES + at, LANES, slope)
                store(table, TOTAL + at, LANES, constant)
            spread(shifted(table, SQUARES), count, shape.run, shifted(table, FIRST))
            spread(shifted(table, TOTAL), count, shape.run, shifted(table, SECOND))
            for at in range(0, count * shape.run, LANES):
                hi, slope = load(table, CENTRES + at, LANES), load(table, FIRST + at, LANES)
                strip = short.strip_at(offset, at, count * shape.run, shape)
                _write_gradient(strip, x, call.dx, hi, slope, load(table, SECOND + at, LANES))


_forward, _backward = Pipeline(ShortMoments, short_moments), Pipeline(ShortMoments, short_moment_gradients)


def _launch(pipeline: Pipeline, report: Report, view: ChannelView, **tensors: Any) -> Launch:
    (shape, _, tasks), freedom = short.shape_of(view), view.outer * view.inner - report.correction
    numbers = (*shape, report.root, report.eps, max(freedom, 0), spread_factor(freedom, report.root))
    return pipeline.launch(pipeline.in_order(tensors), tasks=(tasks,), elements=view.numel, numbers=numbers)


def short_moments_forward(report: Report, view: ChannelView, x: Tensor, reported: Reported) -> Launch:
    return _launch(_forward, report, view, x=x, spread=reported.spread, mean=reported.mean)


def short_moments_backward(report: Report, view: ChannelView, given: MomentBackwardOperands, dx: Buffer) -> Launch:
    return _launch(_backward, report, view, x=given.x, spread=given.dspread, mean=given.dmean, dx=dx)

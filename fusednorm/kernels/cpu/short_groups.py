"""GroupNorm of a few values in each group. It stores no statistics, and backward measures them again."""

from typing import Any, NamedTuple

from fusednorm.kernels.contracts import (
    ACTIVATIONS,
    ChannelBackwardOperands,
    ChannelGradients,
    ChannelNorm,
    ChannelOperands,
)
from fusednorm.kernels.cpu import short
from fusednorm.kernels.cpu.build import Constant
from fusednorm.kernels.cpu.channels import grad_strip, normalize_strip, sum_strip
from fusednorm.kernels.cpu.helpers import inlined, subroutine
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, only_if, present, shifted, store
from fusednorm.kernels.cpu.partials import parameter_sums
from fusednorm.kernels.cpu.plans import cdiv
from fusednorm.kernels.cpu.short import CENTRES, FIRST, SECOND, SQUARES, TOTAL, Shape, measure, pool, spread, state_at
from fusednorm.kernels.cpu.vector import LANES, Vector, fma, full, sqrt
from fusednorm.kernels.description import Buffer, Launch, scratch
from fusednorm.kernels.layout import ChannelView

RSTDS, OFFSETS, WEIGHTS, BIASES, DWEIGHTS, DBIASES = short.SPARE


class ShortGroups(NamedTuple):
    x: Pointer
    residual: Pointer
    weight: Pointer
    bias: Pointer
    y: Pointer
    dy: Pointer
    dx: Pointer
    dresidual: Pointer
    dweight: Pointer
    dbias: Pointer
    partials: Pointer
    sizes: Shape
    has_residual: Constant
    activation: Constant
    negative_slope: float
    eps: float
    terms: int
    parameters: int


@inlined
def _fill(parameter: Pointer, start: int, columns: int, shape: Shape, line: Pointer, default: int) -> None:
    if present(parameter):
        spread(shifted(parameter, start * shape.run // shape.inner), columns // shape.inner, shape.inner, line)
    else:
        for at in range(0, columns, LANES):
            store(line, at, LANES, full(line, default))


@subroutine
def _standardize(x: Pointer, count: int, shape: Shape, table: Pointer, eps: float) -> None:
    measure(x, count, shape, table, eps)
    for at in range(0, count, LANES):
        _, lo, m2, scale = state_at(table, at, count - at, shape)
        rstd = scale / sqrt(m2 / (shape.outer * shape.run) + scale * eps * scale)
        store(table, SQUARES + at, LANES, rstd)
        store(table, TOTAL + at, LANES, lo * rstd * -1)
    spread(shifted(table, SQUARES), count, shape.run, shifted(table, RSTDS))
    spread(shifted(table, TOTAL), count, shape.run, shifted(table, OFFSETS))


@inlined
def _coefficients(table: Pointer, at: int, live: int) -> tuple[Vector, ...]:
    rstd, offset = load(table, RSTDS + at, live), load(table, OFFSETS + at, live)
    weight, bias = load(table, WEIGHTS + at, live), load(table, BIASES + at, live)
    return load(table, CENTRES + at, live), offset, rstd * weight, fma(offset, weight, bias), rstd


def normalize_groups(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    shape, table, residual = call.sizes, short.new_table(call.x), only_if(call.has_residual, call.residual)
    source = (call.x, residual, (call.activation, call.negative_slope), short.ahead_of(shape))
    for task in range(first, last):
        first_sample, last_sample, start, count = short.locate(task, shape)
        columns = count * shape.run
        _fill(call.weight, start, columns, shape, shifted(table, WEIGHTS), 1)
        _fill(call.bias, start, columns, shape, shifted(table, BIASES), 0)
        for sample in range(first_sample, last_sample):
            offset = sample * shape.outer * shape.width + start * shape.run
            _standardize(shifted(call.x, offset), count, shape, table, call.eps)
            for at in range(0, columns, LANES):
                strip = short.strip_at(offset, at, columns, shape)
                normalize_strip(strip, source, _coefficients(table, at, columns - at), call.y)


def group_gradients(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    shape, table, residual = call.sizes, short.new_table(call.x), only_if(call.has_residual, call.residual)
    source = (call.x, residual, (call.activation, call.negative_slope), short.ahead_of(shape))
    zero, share = full(table, 0), full(table, -1 / (shape.outer * shape.run))
    for task in range(first, last):
        first_sample, last_sample, start, count = short.locate(task, shape)
        columns = count * shape.run
        _fill(call.weight, start, columns, shape, shifted(table, WEIGHTS), 1)
        _fill(call.bias, start, columns, shape, shifted(table, BIASES), 0)
        for at in range(0, columns, LANES):
            store(table, DWEIGHTS + at, LANES, zero)
            store(table, DBIASES + at, LANES, zero)
        for sample in range(first_sample, last_sample):
            offset = sample * shape.outer * shape.width + start * shape.run
            _standardize(shifted(call.x, offset), count, shape, table, call.eps)
            for at in range(0, columns, LANES):
                strip, coefficients = short.strip_at(offset, at, columns, shape), _coefficients(table, at, columns - at)
                total, products = sum_strip(strip, zero, source, coefficients, call.dy, call.dresidual)
                store(table, DBIASES + at, LANES, load(table, DBIASES + at, LANES) + total)
                store(table, DWEIGHTS + at, LANES, load(table, DWEIGHTS + at, LANES) + products)
                store(table, FIRST + at, LANES, total * share * coefficients[2])
                store(table, SECOND + at, LANES, products * share * coefficients[2])
            for line in FIRST, SECOND:
                pool(shifted(table, line), count, shape.run, shifted(table, TOTAL))
                spread(shifted(table, TOTAL), count, shape.run, shifted(table, line))
            for at in range(0, columns if present(call.dx) else 0, LANES):
                strip, coefficients = short.strip_at(offset, at, columns, shape), _coefficients(table, at, columns - at)
                terms = load(table, FIRST + at, LANES), load(table, SECOND + at, LANES)
                grad_strip(strip, source, coefficients, call.dy, call.dx, terms)
        own = first_sample // shape.task_samples * call.parameters + start * shape.run // shape.inner
        for plane, line in (0, DBIASES), (call.terms * call.parameters, DWEIGHTS):
            pool(shifted(table, line), columns // shape.inner, shape.inner, shifted(call.partials, plane + own))


_forward, _backward = Pipeline(ShortGroups, normalize_groups), Pipeline(ShortGroups, group_gradients, parameter_sums)


def _launch(pipeline: Pipeline, norm: ChannelNorm, view: ChannelView, **tensors: Any) -> Launch:
    (shape, terms, tiles), has_residual = short.shape_of(view), tensors["residual"] is not None
    activation = ACTIVATIONS.index(norm.activation)
    return pipeline.launch(
        pipeline.in_order(tensors),
        tasks=(tiles, cdiv(view.channels, LANES))[: len(pipeline.kernels)],
        elements=view.numel,
        numbers=(*shape, has_residual, activation, norm.negative_slope, norm.eps, terms, view.channels),
        has_residual=has_residual,
        activation=activation,
    )


def short_groups_forward(norm: ChannelNorm, view: ChannelView, given: ChannelOperands, y: Buffer) -> Launch:
    return _launch(_forward, norm, view, **given._asdict(), y=y)


def short_groups_backward(
    norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelGradients
) -> Launch:
    _, terms, _ = short.shape_of(view)
    partials = scratch(given.stats, 2 * terms * view.channels)
    return _launch(_backward, norm, view, **given._asdict(), **wanted._asdict(), partials=partials)

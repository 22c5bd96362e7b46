"""Adds up the programs' partial gradient sums in a fixed order; atomics would make runs differ."""

import triton.language as tl
from torch import Tensor

from fusednorm.kernels.triton.launch import Launcher, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.plans import cdiv, summing_tile
from fusednorm.kernels.triton.welford import row_sum


@kernel
def finish_kernel(
    partials: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    parts: tl.int64, samples: tl.int64, channels: tl.int64, pool: tl.int64, channel_programs: tl.int64,
    OUTPUTS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs total each channel; the rest total each statistic, weighted."""
    ACC: tl.constexpr = partials.dtype.element_ty
    channels, pool = tl.cast(channels, tl.int64), tl.cast(pool, tl.int32)
    slots = samples * channels
    plane = parts * slots
    program = tl.program_id(0).to(tl.int64)
    totals, products = tl.zeros((OUTPUTS, TERMS), ACC), tl.zeros((OUTPUTS, TERMS), ACC)
    if program < channel_programs:
        channel = program * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        for start in range(0, parts * samples, TERMS):
            term = start + tl.arange(0, TERMS)[None, :]
            at, mask = partials + term * channels + channel, (channel < channels) & (term < parts * samples)
            if dbias is not None:
                totals += tl.load(at, mask=mask, other=0.0)
            if dweight is not None:
                products += tl.load(at + plane, mask=mask, other=0.0)
        if dbias is not None:
            store(dbias + channel, row_sum(totals), channel < channels)
        if dweight is not None:
            store(dweight + channel, row_sum(products), channel < channels)
    elif sums is not None:
        statistic = (program - channel_programs) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        statistics, terms = slots // pool, tl.cast(parts, tl.int32) * pool
        live, first_channel = statistic < statistics, statistic * pool % channels
        for first in range(0, terms, TERMS):
            item = first + tl.arange(0, TERMS)[None, :]
            source, held = partials + item // pool * slots + statistic * pool + item % pool, live & (item < terms)
            scale = 1.0 if weight is None else load(weight + first_channel + item % pool, held, ACC)
            totals += scale * tl.load(source, mask=held, other=0.0)
            products += scale * tl.load(source + plane, mask=held, other=0.0)
        tl.store(sums + statistic, row_sum(totals), mask=live)
        tl.store(sums + statistics + statistic, row_sum(products), mask=live)


_launch_finish = Launcher(finish_kernel)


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
    outputs, terms = summing_tile(channels, parts * max(samples, pool))
    channel_programs = 0 if dweight is None and dbias is None else cdiv(channels, outputs)
    _launch_finish(
        channel_programs + (0 if sums is None else cdiv(samples * channels // pool, outputs)),
        4,
        (partials, dweight, dbias, weight, sums),
        (parts, samples, channels, pool, channel_programs),
        (outputs, terms),
    )

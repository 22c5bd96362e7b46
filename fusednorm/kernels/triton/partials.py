"""Adds up the programs' partial gradient sums in a fixed order; atomics would make runs differ."""

import triton
import triton.language as tl
from torch import Tensor

from fusednorm.kernels.description import Buffer, Launch
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.configs import SUMMING_WARPS
from fusednorm.kernels.triton.launch import Launcher, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.plans import cdiv, summing_tile
from fusednorm.kernels.triton.terms import outputs_of, term_count, term_sum, terms_at


@triton.jit
def _total_channels(
    partials: tl.tensor, plane: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, walk: tl.tuple, TERMS: tl.constexpr
) -> None:
    channel, live, parts, _ = walk
    totals = tl.zeros((TERMS, channel.shape[1], 1), partials.dtype.element_ty)
    products = totals
    for start in range(0, term_count(parts, 1, 1), TERMS):
        offsets, _member, mask = terms_at(start, walk, 1, 1, TERMS)
        if dbias is not None:
            totals += tl.load(partials + offsets, mask=mask, other=0.0)
        if dweight is not None:
            products += tl.load(partials + plane + offsets, mask=mask, other=0.0)
    if dbias is not None:
        store(dbias + channel, term_sum(totals), live)
    if dweight is not None:
        store(dweight + channel, term_sum(products), live)


@triton.jit
def _total_statistics(
    partials: tl.tensor, plane: tl.tensor, first_weight: tl.tensor, walk: tl.tuple,
    POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    statistic, live, parts, _ = walk
    totals = tl.zeros((TERMS, statistic.shape[1], MEMBERS), partials.dtype.element_ty)
    products = totals
    for start in range(0, term_count(parts, POOL, MEMBERS), TERMS):
        offsets, member, mask = terms_at(start, walk, POOL, MEMBERS, TERMS)
        scale = 1.0
        if first_weight is not None:
            scale = tl.where(mask, load(first_weight + member, live & (member < POOL), totals.dtype), 0.0)
        totals += scale * tl.load(partials + offsets, mask=mask, other=0.0)
        products += scale * tl.load(partials + plane + offsets, mask=mask, other=0.0)
    return term_sum(totals), term_sum(products)


@kernel
def finish_kernel(
    partials: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    parts: tl.int64, samples: tl.int64, channels: tl.int64, channel_programs: tl.int64,
    POOL: tl.constexpr, TERMS: tl.constexpr, OUTPUTS: tl.constexpr, MEMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs total each channel; the rest total each statistic, weighted."""
    channels = tl.cast(channels, tl.int64)
    slots, program = samples * channels, tl.program_id(0)
    if program < channel_programs:
        channel = outputs_of(program, OUTPUTS * MEMBERS)
        walk = (channel, channel < channels, parts * samples, channels)
        _total_channels(partials, parts * slots, dweight, dbias, walk, TERMS)
    elif sums is not None:
        statistic, statistics = outputs_of(program - channel_programs, OUTPUTS), slots // POOL
        live = statistic < statistics
        first_weight = None if weight is None else weight + statistic * POOL % channels
        total, product = _total_statistics(
            partials, parts * slots, first_weight, (statistic, live, parts, slots), POOL, MEMBERS, TERMS
        )
        tl.store(sums + statistic, total, mask=live)
        tl.store(sums + statistics + statistic, product, mask=live)


_finish = Launcher(finish_kernel)


def finishing(
    view: ChannelView,
    parts: int,
    partials: Buffer,
    *,
    dweight: Buffer | None,
    dbias: Buffer | None,
    weight: Tensor | None = None,
    sums: Buffer | None = None,
) -> Launch:
    """From sums of g and g * x̂, to totals by channel and by statistic. It gives `partials` their size."""
    partials.reserve(2 * parts * view.slots)  # [2, parts, samples, channels]
    tile, tensors = (
        summing_tile(view.channels, parts * view.samples, view.pool),
        (partials, dweight, dbias, weight, sums),
    )
    by_channel = 0 if dweight is None and dbias is None else cdiv(view.channels, tile["OUTPUTS"] * tile["MEMBERS"])
    by_statistic = 0 if sums is None else cdiv(view.statistics, tile["OUTPUTS"])
    kernel = _finish.build(SUMMING_WARPS, tensors, **tile).bind(
        by_channel + by_statistic,
        parts=parts,
        samples=view.samples,
        channels=view.channels,
        channel_programs=by_channel,
    )
    return Launch(kernel, tensors)

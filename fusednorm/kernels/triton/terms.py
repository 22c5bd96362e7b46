"""Walks the partial results that a merge or a final sum adds up.

A tile is [terms, outputs, members]. Members are the POOL adjacent slots that share a statistic. POOL is a
constant so that the compiler sees which loads are neighbours in memory, and gives them to neighbouring threads.
The stride between parts must stay a plain argument: from a known factor of 4, the compiler deals each thread
four floats, and then loads them one at a time.
"""

import triton
import triton.language as tl


@triton.jit
def outputs_of(program: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    return program.to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :, None]


@triton.jit
def term_count(parts: tl.tensor, POOL: tl.constexpr, MEMBERS: tl.constexpr) -> tl.tensor:
    """A pool wider than a tile makes several terms of each part."""
    return tl.cast(parts, tl.int32) * ((POOL + MEMBERS - 1) // MEMBERS)


@triton.jit
def terms_at(
    start: tl.tensor, walk: tl.tuple, POOL: tl.constexpr, MEMBERS: tl.constexpr, TERMS: tl.constexpr
) -> tl.tuple:
    """The offsets, members and mask of one tile."""
    output, live, parts, part_stride = walk
    CHUNKS: tl.constexpr = (POOL + MEMBERS - 1) // MEMBERS
    term = start + tl.arange(0, TERMS)[:, None, None]
    member = tl.arange(0, MEMBERS)[None, None, :]
    if CHUNKS > 1:  # else what is loaded for each member is loaded once, and not for every term
        member += term % CHUNKS * MEMBERS
    part = term // CHUNKS
    return part * part_stride + output * POOL + member, member, live & (part < parts) & (member < POOL)


@triton.jit
def term_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, axis=2, keep_dims=True), axis=0, keep_dims=True)


@triton.jit
def term_max(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(values, axis=2, keep_dims=True), axis=0, keep_dims=True)

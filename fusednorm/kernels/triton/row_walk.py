"""Finds the rows of a view, and loads what belongs to each."""

import triton
import triton.language as tl

from fusednorm.kernels.triton.memory import aligned, load


@triton.jit
def row_start(
    row: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ALIGN: tl.constexpr, STRIDED: tl.constexpr
) -> tl.tensor:
    width, middle, inner = sizes
    if STRIDED:
        outer_stride, middle_stride, inner_stride = strides
        rest = row // inner
        return aligned(
            rest // middle * outer_stride + rest % middle * middle_stride + row % inner * inner_stride, ALIGN
        )
    else:
        return row * width


@triton.jit
def locate_columns(
    width: tl.tensor, groups: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """For a program that takes a block of every `parts`-th tile: its part, its group, its columns and their mask."""
    program, blocks = tl.program_id(0), tl.num_programs(0) // parts // groups
    part, group = (program // blocks // groups).to(tl.int64), (program // blocks % groups).to(tl.int64)
    left, lanes = (program % blocks).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)[None, :]
    return part, group, left + lanes, lanes < aligned(tl.minimum(width - left, BLOCK).to(tl.int32), ALIGN)


@triton.jit
def load_gain(weight: tl.tensor, at: tl.tensor, mask: tl.tensor, offset: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if weight is None:
        return tl.full((), 1.0, ACC)
    else:
        return load(weight + at, mask, ACC) + tl.full((), offset, ACC)


@triton.jit
def load_or_zero(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if pointer is None:
        return tl.full((), -0.0, ACC)  # adding this changes no value, so the compiler drops it
    else:
        return load(pointer + at, mask, ACC)


@triton.jit
def affine(xhat: tl.tensor, gain: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """An explicit fma, so that backward finds the same side of a ReLU as forward did."""
    return tl.fma(xhat, tl.broadcast(gain, xhat)[0], tl.broadcast(shift, xhat)[0])


@triton.jit
def load_stats(stats: tl.tensor, plane: tl.tensor, live: tl.tensor, CENTER: tl.constexpr) -> tl.tuple:
    """rstd, hi and lo."""
    rstd = tl.load(stats, mask=live, other=0.0)
    if CENTER:
        hi, lo = tl.load(stats + plane, mask=live, other=0.0), tl.load(stats + 2 * plane, mask=live, other=0.0)
    else:
        hi, lo = tl.zeros_like(rstd), tl.zeros_like(rstd)
    return rstd, hi, lo


@triton.jit
def store_stats(stats: tl.tensor, plane: tl.tensor, live: tl.tensor, values: tl.tuple, CENTER: tl.constexpr) -> None:
    for index in tl.static_range(3 if CENTER else 1):
        tl.store(stats + index * plane, values[index], mask=live)

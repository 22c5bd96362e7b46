"""Loads and stores that convert between storage and compute precision."""

import triton
import triton.language as tl


@triton.jit
def widen(value: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value.to(ACC)


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointer, mask=mask, other=0.0), ACC)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float64 != DTYPE:
        value = value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask=mask)


@triton.jit
def aligned(extent: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`extent`, which is a multiple of ALIGN, in a form that proves it and so allows wide loads."""
    return extent // ALIGN * ALIGN

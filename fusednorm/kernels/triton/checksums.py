"""The checksum of `contracts.py`, as a kernel and as steps for other kernels. Each program leaves one part of it."""

import triton
import triton.language as tl
from torch import Tensor

from fusednorm.kernels import contracts
from fusednorm.kernels.description import Buffer, Launch, Launches, new_checksum
from fusednorm.kernels.triton import plans
from fusednorm.kernels.triton.configs import CHECKSUM_BLOCK, CHECKSUM_WARPS
from fusednorm.kernels.triton.launch import Launcher, building, kernel
from fusednorm.kernels.triton.memory import aligned, load, narrow, widen

MIXER, STEP = tl.constexpr(contracts.CHECKSUM_MIXER), tl.constexpr(contracts.CHECKSUM_STEP)


@triton.jit
def checksum_terms(values: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`values` have the dtype in which their tensor holds them, at these offsets."""
    if values.dtype == tl.float64:
        bits = values.to(tl.uint64, bitcast=True)
        words = (bits >> 32).to(tl.uint32) * MIXER + bits.to(tl.uint32)
    else:
        values = widen(values, tl.float32)
        words = values.to(tl.uint32, bitcast=True)
    words = tl.where(values == 0, 0, tl.where(values == values, words, 0xFFFFFFFF)).to(tl.uint32)
    words += offsets.to(tl.uint32) * STEP
    words = (words ^ (words >> 16)) * MIXER
    return tl.where(mask, words ^ (words >> 15), 0).to(tl.uint32)


@triton.jit
def store_part(parts: tl.tensor, terms: tl.tensor) -> None:
    tl.store(parts + tl.program_id(0), tl.sum(terms.to(tl.int64)))


@kernel
def checksum_kernel(
    x: tl.tensor, factor: tl.tensor, y: tl.tensor, parts: tl.tensor, count: tl.int64, steps: tl.int64,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    count = aligned(tl.cast(count, tl.int64), ALIGN)
    first = tl.program_id(0).to(tl.int64) * steps * BLOCK
    terms = tl.zeros((BLOCK,), tl.uint32)
    for step in range(steps):
        offsets = first + step * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < count
        values = tl.load(x + offsets, mask=mask, other=0.0)
        if factor is not None:
            values = widen(values, tl.float32) * load(factor + offsets, mask, tl.float32)
        if y is not None:
            values = narrow(values, y.dtype.element_ty)
            tl.store(y + offsets, values, mask=mask)
        terms += checksum_terms(values, offsets, mask)
    store_part(parts, terms)


_checksum = Launcher(checksum_kernel)


@building
def checksum(x: Tensor, factor: Tensor | None, y: Buffer | None) -> Launches:
    count, parts = x.numel(), new_checksum(x.device)
    build = _checksum.build(CHECKSUM_WARPS, (x, factor, y, parts), BLOCK=CHECKSUM_BLOCK, ALIGN=plans.alignment(count))
    steps = plans.cdiv(count, CHECKSUM_BLOCK * build.wave)
    parts.reserve(programs := plans.cdiv(count, CHECKSUM_BLOCK * steps))
    return [Launch(build.bind(programs, count=count, steps=steps), (x, factor, y, parts))]

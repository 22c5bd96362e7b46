"""Huge pages for large outputs.

glibc maps every block of 32 MiB or more afresh, and faulting it in 4 KiB at a time takes several
times as long as the kernel that fills it.
"""

import ctypes
import mmap

from torch import Tensor

ALWAYS_MAPPED_BYTES = 32 * 2**20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def prefer_huge_pages(*outputs: Tensor | None) -> None:
    for output in outputs:
        if output is not None and output.nbytes >= ALWAYS_MAPPED_BYTES and _ADVICE is not None:
            skipped = -output.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(output.data_ptr() + skipped), ctypes.c_size_t(output.nbytes - skipped)
            ctypes.CDLL(None).madvise(start, length, _ADVICE)

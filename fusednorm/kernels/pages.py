"""Huge pages for large outputs on the CPU.

glibc hands large blocks back to the system when they are freed, and faulting one in again 4 KiB at a
time takes several times as long as the kernel that fills it.
"""

import ctypes
import mmap
import os

from torch import Tensor

FEWEST_BYTES = 4 * 2**20  # enough to hold a whole huge page wherever it starts; NumPy draws the same line
VARIABLE = "FUSEDNORM_HUGE_PAGES"
if (_setting := os.environ.get(VARIABLE) or "1") not in ("0", "1"):
    raise ValueError(f"{VARIABLE} must be 0 or 1, but got {_setting!r}")
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None) if _setting == "1" else None
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def asks_for_huge_pages() -> bool:
    return _ADVICE is not None


def wants_huge_pages(nbytes: int) -> bool:
    return nbytes >= FEWEST_BYTES and asks_for_huge_pages()


def prefer_huge_pages(output: Tensor) -> None:
    skipped = -output.data_ptr() % mmap.PAGESIZE
    _madvise(output.data_ptr() + skipped, output.nbytes - skipped, _ADVICE)

"""How many programs of a compiled kernel a GPU runs at once."""

from functools import cache
from typing import NamedTuple

import torch

ASSUMED_REGISTERS = 128  # where nothing is compiled
_SCHEDULERS = 4  # each has its own share of an SM's registers
_REGISTER_GRAIN = 8  # a thread's are granted in multiples of this
_RESERVED_SHARED_BYTES = 1024  # for each program


class Gpu(NamedTuple):
    """All that follows `multiprocessors` is for one of them."""

    name: str
    multiprocessors: int
    warp_size: int
    threads: int
    registers: int
    shared_bytes: int


H100 = Gpu("NVIDIA H100 80GB HBM3", 132, 32, 2048, 65536, 228 * 1024)


@cache
def gpu(device: int) -> Gpu:
    if device < 0:
        return H100._replace(name="interpreter")
    found = torch.cuda.get_device_properties(device)
    return Gpu(
        found.name,
        found.multi_processor_count,
        found.warp_size,
        found.max_threads_per_multi_processor,
        # Not every ROCm build of torch reports these two.
        getattr(found, "regs_per_multiprocessor", H100.registers),
        getattr(found, "shared_memory_per_multiprocessor", 64 * 1024),
    )


def wave(device: int, warps: int, registers: int, shared_bytes: int) -> int:
    card = gpu(device)
    granted = max(1, -(-registers // _REGISTER_GRAIN)) * _REGISTER_GRAIN * card.warp_size
    warps_held = min(card.registers // _SCHEDULERS // granted * _SCHEDULERS, card.threads // card.warp_size)
    programs = min(warps_held // warps, card.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES))
    return card.multiprocessors * max(1, programs)

"""Where and how forward ran. Checksums and rebuilds run the same way, so that they are in order and keep its bits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusednorm import compat

_DENORMAL = math.ulp(0.0)


class CpuSettings(NamedTuple):
    """The last bits of torch's GELU and SiLU depend on these."""

    threads: int
    uses_onednn: bool
    flushes_denormals: bool


class Context(NamedTuple):
    backend: str
    device: torch.device
    settings: CpuSettings | None = None
    stream: torch.Stream | None = None
    is_capturing: bool = False
    backward: int | None = None  # the one inside which forward ran


def _cpu_settings() -> CpuSettings:
    # torch cannot be asked about denormals, but its flag also governs Python's arithmetic.
    return CpuSettings(torch.get_num_threads(), bool(torch.backends.mkldnn.enabled), _DENORMAL * 2 == 0)


def _apply(settings: CpuSettings) -> None:
    torch.set_num_threads(settings.threads)
    torch.backends.mkldnn.enabled = settings.uses_onednn  # type: ignore[assignment]
    torch.set_flush_denormal(settings.flushes_denormals)


def context_on(backend: str, device: torch.device) -> Context:
    """Returns the context that an operator on this device would run in now."""
    if device.type == "cpu":
        return Context(backend, device, _cpu_settings())
    stream = compat.current_stream(device.index)
    return Context(backend, device, None, stream, torch.cuda.is_current_stream_capturing(), compat.running_backward())


def is_current(context: Context) -> bool:
    """On a GPU, that takes both its device and its stream."""
    if context.stream is None:
        return context.settings == _cpu_settings()
    return context.stream == compat.current_stream(torch.accelerator.current_device_index())


@contextmanager
def entered(context: Context) -> Iterator[None]:
    if context.settings is None:
        # A stream that is the current one of its device does not select that device.
        with torch.accelerator.device_index(context.device.index), context.stream:  # type: ignore[union-attr]
            yield
        return
    before = _cpu_settings()
    _apply(context.settings)
    try:
        yield
    finally:
        _apply(before)

"""The CPU back end: Numba kernels on explicit SIMD vectors, run on torch's own threads."""

import numba
import torch

from fusednorm.kernels.cpu.channel_gradient_launches import channel_dx, channel_sums, channels_backward
from fusednorm.kernels.cpu.channel_launches import (
    channels_forward,
    channels_normalize,
    merge,
    moments,
    moments_backward,
)
from fusednorm.kernels.cpu.channel_rebuild import channels_rebuild
from fusednorm.kernels.cpu.checksums import checksum
from fusednorm.kernels.cpu.columns import columns_backward, columns_forward
from fusednorm.kernels.cpu.row_launches import rows_backward, rows_forward
from fusednorm.kernels.cpu.row_rebuild import rows_rebuild

__all__ = [
    "channel_dx",
    "channel_sums",
    "channels_backward",
    "channels_forward",
    "channels_normalize",
    "channels_rebuild",
    "checksum",
    "columns_backward",
    "columns_forward",
    "merge",
    "moments",
    "moments_backward",
    "obstacle",
    "rows_backward",
    "rows_forward",
    "rows_rebuild",
]


def obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the input is on {device}"
    return "NUMBA_DISABLE_JIT keeps Numba from compiling the kernels" if numba.config.DISABLE_JIT else None

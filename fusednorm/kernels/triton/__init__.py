"""The GPU back end: Triton kernels, launched as `configs.py` says."""

from fusednorm.kernels.triton.channel_gradient_launches import channel_dx, channel_sums, channels_backward
from fusednorm.kernels.triton.channel_launches import channels_forward, channels_normalize, channels_rebuild
from fusednorm.kernels.triton.checksums import checksum
from fusednorm.kernels.triton.columns import columns_backward, columns_forward
from fusednorm.kernels.triton.moment_launches import merge, moments, moments_backward
from fusednorm.kernels.triton.probe import obstacle
from fusednorm.kernels.triton.row_launches import rows_backward, rows_forward, rows_rebuild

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

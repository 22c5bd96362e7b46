"""The GPU back end: Triton kernels, launched as `configs.py` says."""

from fusednorm.kernels.triton.channel_gradient_launches import (
    ChannelDxLaunch,
    ChannelsBackwardLaunch,
    ChannelSumsLaunch,
)
from fusednorm.kernels.triton.channel_launches import (
    ChannelsForwardLaunch,
    ChannelsRebuildLaunch,
    MergeLaunch,
    MomentsBackwardLaunch,
    MomentsLaunch,
)
from fusednorm.kernels.triton.checksums import ChecksumLaunch
from fusednorm.kernels.triton.columns import columns_backward, columns_forward
from fusednorm.kernels.triton.probe import obstacle
from fusednorm.kernels.triton.row_launches import rows_backward, rows_forward

merge, channel_sums, channel_dx = MergeLaunch, ChannelSumsLaunch, ChannelDxLaunch
checksum, channels_rebuild = ChecksumLaunch, ChannelsRebuildLaunch
moments, moments_backward = MomentsLaunch, MomentsBackwardLaunch
channels_forward, channels_backward = ChannelsForwardLaunch, ChannelsBackwardLaunch

__all__ = [
    "channel_dx",
    "channel_sums",
    "channels_backward",
    "channels_forward",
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
]

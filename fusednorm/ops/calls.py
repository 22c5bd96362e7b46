"""What a caller asks for, apart from its tensors. Nothing in a call has been checked yet."""

from typing import NamedTuple

import torch


class ChannelNormCall(NamedTuple):
    """BatchNorm, GroupNorm or InstanceNorm, of `ChannelOperands`. It gives the result."""

    op: str
    eps: float
    from_input: bool = True  # whether the statistics are the input's, and not the running ones
    momentum: float | None = 0.0  # with None, the count of batches sets the rate
    groups: int = 0  # of GroupNorm
    activation: str | None = None
    negative_slope: float = 0.01
    ranks: str | None = None  # the process group that shares BatchNorm's statistics
    contiguous_on_cuda: bool = False  # as the result of torch's GroupNorm is
    order: tuple[int, ...] = ()  # of the result's dimensions in memory; by default, torch's
    out_dtype: torch.dtype | None = None  # of BatchNorm, if it widens a half input to float32


class MomentsCall(NamedTuple):
    """var, std or their forms with the mean. It gives the variance or its root, and the mean."""

    op: str
    dims: tuple[int, ...]  # none means all
    correction: float
    keepdim: bool

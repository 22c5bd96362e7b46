"""What a caller asks for, apart from its tensors. Nothing in a call has been checked yet."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class RowNormCall(NamedTuple):
    """LayerNorm or RMSNorm, of `RowOperands`. It gives the result; with a residual, the result and the sum."""

    op: str
    normalized_shape: Sequence[int]
    eps: float | None
    out_dtype: torch.dtype | None = None
    weight_offset: float = 0.0
    activation: str | None = None
    negative_slope: float = 0.01
    broadcasts: bool = False  # whether a parameter may have size 1 where the input does not
    order: tuple[int, ...] = ()  # of the result's dimensions in memory, outermost first; by default, torch's
    exposes_sum: bool = False  # whether the gradient of x + residual must hold the norm's share too
    least_length: float = 0.0  # a row that is shorter counts as this long, as in `F.normalize`

    @property
    def centers(self) -> bool:
        return self.op.endswith("layer_norm")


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

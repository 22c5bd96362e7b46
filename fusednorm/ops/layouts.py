"""The order in memory that torch gives each norm's result. Later code may count on it, as `.view` does."""

from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands, RowNorm

Order = tuple[int, ...]  # of the dimensions, outermost first
LIKE_THE_INPUT: Order = ()


def _channels_last(x: Tensor) -> Order:
    return 0, *range(2, x.dim()), 1


def _suggested(x: Tensor) -> Order:
    """Returns the order of `suggest_memory_format`: channels_last if the strides grow that way, even with gaps."""
    natural = tuple(range(x.dim()))
    if x.dim() not in (4, 5) or x.stride(1) == 0:
        return natural
    least = x.stride(1)
    for d in reversed(_channels_last(x)):
        if x.shape[d] == 0 or x.stride(d) < least or (d == 0 and least == x.stride(1)):
            return natural
        least = x.stride(d) * x.shape[d]
    return _channels_last(x)


def of_row_norm(norm: RowNorm, x: Tensor) -> Order:
    return norm.order or (tuple(range(x.dim())) if norm.center or x.is_contiguous() else _suggested(x))


@cache
def _cuda_group_norm_keeps_channels_last(device: torch.device) -> bool:
    """Releases of torch differ, so this asks the installed one. With no GPU, the caller's input was a fake tensor."""
    with compat.unwatched(), nullcontext() if torch.cuda.is_available() else compat.fake_tensors():
        x = torch.empty((2, 2, 2, 2), device=device, memory_format=torch.channels_last)
        return not torch.group_norm(x, 1).is_contiguous()


def of_channel_norm(norm: ChannelNorm, operands: ChannelOperands) -> Order:
    x, natural = operands.x, tuple(range(operands.x.dim()))
    if norm.op == "instance_norm":
        return natural
    if norm.torchs_layout and x.is_cuda and _suggested(x) != natural:
        return _suggested(x) if _cuda_group_norm_keeps_channels_last(x.device) else natural
    if norm.op == "batch_norm" and x.is_cuda:
        uses_cudnn = norm.ranks is None and compat.uses_cudnn(
            x, operands.weight, operands.bias, norm.from_input, norm.eps
        )
        return _suggested(x) if uses_cudnn else LIKE_THE_INPUT
    if norm.op == "batch_norm" and x.is_contiguous():
        return natural
    if norm.op == "batch_norm" and x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous():
        return _channels_last(x)
    return _suggested(x)


def batch_class(samples: int) -> tuple[bool, bool]:
    """cuDNN's BatchNorm takes only so many samples, in eval and in training."""
    return samples > 65535, samples > 880801

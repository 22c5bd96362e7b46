"""Runs a forward as it is, but for torch's norm operators: under another compiler, or to synchronise it."""

from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fusednorm import functional
from fusednorm.kernels.contracts import ChannelOperands
from fusednorm.ops.calls import ChannelNormCall
from fusednorm.ops.channel_norm import channel_norm


class SwappedOperators(TorchFunctionMode):
    def __init__(self, ranks: str | None) -> None:
        super().__init__()
        self.ranks = ranks

    def _batch_norm(
        self, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    ) -> Any:  # fmt: skip
        call = ChannelNormCall("batch_norm", eps, training, momentum, ranks=self.ranks if training else None)
        return channel_norm(call, ChannelOperands(input, None, weight, bias, running_mean, running_var))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if function is F.group_norm and args:
            x, *others = args
            return functional.group_norm(x.contiguous() if x.is_cuda else x, *others, **kwargs)
        if function is F.layer_norm:
            return functional.layer_norm(*args, **kwargs)
        if function is F.rms_norm:
            return functional.rms_norm(*args, **kwargs)
        if function is F.instance_norm:
            return functional.instance_norm(*args, **kwargs)
        return function(*args, **kwargs)

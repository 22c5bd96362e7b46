"""Synchronises the BatchNorm in a forward that otherwise runs as it was written."""

from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands
from fusednorm.norms import normalize


class Synchronising(TorchFunctionMode):
    def __init__(self, ranks: str | None) -> None:
        super().__init__()
        self.ranks = ranks

    def _batch_norm(
        self, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    ) -> Any:  # fmt: skip
        norm = ChannelNorm(
            op="batch_norm", eps=eps, from_input=training, momentum=momentum, ranks=self.ranks if training else None
        )
        return normalize(norm, ChannelOperands(input, None, weight, bias, running_mean, running_var))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return (self._batch_norm if function is F.batch_norm else function)(*args, **kwargs)

"""Containers that fuse a norm with what surrounds it.

The norm stays an ordinary child. If a tool replaces it, or hooks it, the container runs the
same steps one by one and the result is still right.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation, ActivationName
from fusednorm.modules import Fused, FusedBatchNorm, LayerNorm, RMSNorm
from fusednorm.ops import checks
from fusednorm.ops.activations import activate
from fusednorm.ops.checks import FLOATS


def _can_bypass(norm: nn.Module, x: Tensor) -> bool:
    """A subclass of the user's may do more than the class that it derives from."""
    is_ours = isinstance(norm, Fused) and type(norm).__module__ == Fused.__module__
    return is_ours and not (compat.has_hooks(norm) or cast(Any, norm)._needs_torchs_forward(x))


def _can_fuse(x: object, residual: object) -> bool:
    """The kernels add like to like. Broadcasting, and torch's other rules for `+`, stay with torch."""
    if not (isinstance(x, Tensor) and isinstance(residual, Tensor)) or x.is_nested or residual.is_nested:
        return False
    return x.shape == residual.shape and x.device == residual.device and x.dtype in FLOATS and residual.dtype in FLOATS


def _scripted_activation(z: Tensor, name: str | None, negative_slope: float) -> Tensor:
    """TorchScript cannot read the table of activations."""
    if name is None:
        return z
    if name == "relu":
        return F.relu(z)
    if name == "relu6":
        return F.relu6(z)
    if name == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if name == "hardswish":
        return F.hardswish(z)
    if name == "sigmoid":
        return torch.sigmoid(z)
    if name == "silu":
        return F.silu(z)
    if name == "gelu":
        return F.gelu(z)
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    raise ValueError("TorchScript has no such activation")


class NormActivation(nn.Module):
    """`activation(norm(input) + residual)`, fused when `norm` is fusednorm's. Only BatchNorm fuses a residual.

    The residual is optional. It and the result have the input's shape.

    Example:
        >>> join = fusednorm.NormActivation(fusednorm.BatchNorm2d(3), "relu")
        >>> y = join(torch.randn(4, 3, 8, 8), torch.randn(4, 3, 8, 8))
    """

    __constants__ = ["negative_slope"]  # noqa: RUF012
    negative_slope = 0.01

    def __init__(
        self, norm: nn.Module, activation: ActivationName | None = "relu", *, negative_slope: float = 0.01
    ) -> None:
        checks.activation("NormActivation", activation, negative_slope)
        super().__init__()
        self.norm, self.activation, self.negative_slope = norm, activation, negative_slope

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            norm: Any = self.norm
            if compat.is_fx_leaf(self, input):
                return compat.fx_call(self, input, residual)
            if isinstance(input, Tensor) and _can_bypass(norm, input):
                if residual is None:
                    return norm._fused(input, Activation(self.activation, self.negative_slope))
                if isinstance(norm, FusedBatchNorm) and _can_fuse(input, residual):
                    return norm._fused(input, Activation(self.activation, self.negative_slope), residual)
        y = self.norm(input)
        if residual is not None:
            y = y + residual
        if not torch.jit.is_scripting():
            return activate(y, Activation(self.activation, self.negative_slope))
        return _scripted_activation(y, self.activation, self.negative_slope)

    def extra_repr(self) -> str:
        if self.activation == "leaky_relu":
            return f"activation={self.activation!r}, negative_slope={self.negative_slope}"
        return f"activation={self.activation!r}"


class AddNorm(nn.Module):
    """`(norm(total), total)` for `total = input + residual`, fused when `norm` is fusednorm's LayerNorm or RMSNorm.

    The residual is optional. It and both results have the input's shape.

    Example:
        >>> y, stream = fusednorm.AddNorm(fusednorm.LayerNorm(8))(torch.randn(4, 8), torch.randn(4, 8))
    """

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, input: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            norm: Any = self.norm
            if compat.is_fx_leaf(self, input):
                return compat.fx_call(self, input, residual)
            if isinstance(norm, (LayerNorm, RMSNorm)) and _can_fuse(input, residual) and _can_bypass(norm, input):
                return norm._fused(input, NO_ACTIVATION, residual)
        total = input if residual is None else input + residual
        return self.norm(total), total

"""Subclasses of torch.nn's norms with the same parameters, buffers and state_dict.

They need no attribute that torch's lack, so `convert` can give their class to an existing module.
TorchScript compiles only the branches for `is_scripting()`, so a scripted model needs no fusednorm.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F
from torch.nn.modules import batchnorm, instancenorm, normalization

from fusednorm import compat
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation, ChannelNorm, ChannelOperands, RowNorm, RowOperands
from fusednorm.norms import normalize
from fusednorm.ops import checks, distributed
from fusednorm.ops.activations import activate
from fusednorm.passing import Passing
from fusednorm.recompute.dropping import Recomputing


def is_stock(function: Any) -> bool:
    """Whether this is torch's own, and not one that a program put in its place."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return inspect.isbuiltin(function) or home.startswith("torch.nn.")


def operator_of(kind: type) -> str:
    """The name of the function that one of torch's classes calls."""
    return kind.__name__.removeprefix("Sync").partition("Norm")[0].lower() + "_norm"


def _normalize(module: nn.Module, norm: RowNorm | ChannelNorm, operands: RowOperands | ChannelOperands) -> Any:
    # A compiler's graph finds the mark by itself.
    if torch.compiler.is_dynamo_compiling() or compat.RECOMPUTES not in module.__dict__:
        return normalize(norm, operands)
    with Recomputing(module.__dict__[compat.RECOMPUTES]):
        return normalize(norm, operands)


class Fused(nn.Module, metaclass=Passing):
    """What all these classes share."""

    _original_class: Any  # The class that `revert` gives back. An adapted subclass has its own.
    _torch_class: Any  # The torch.nn class that this one derives from.
    _stock: Any  # the norm's name; and torch's own forward and two functions, or None for one that was replaced

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ == __name__ and hasattr(nn, cls.__name__):
            cls._original_class = cls._torch_class = cls.__bases__[-1]
            name = operator_of(cls)
            found = cls._torch_class.forward, getattr(F, name), getattr(torch, name)
            cls._stock = (name, *(function if is_stock(function) else None for function in found))

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"

    def _needs_torchs_forward(self, input: Any) -> bool:
        """Whether fx is tracing, or the user has put something in the way of torch's own module."""
        if isinstance(input, Proxy) or self._is_patched():
            return True
        return compat.as_in_forward("function modes", compat.has_function_modes())

    def _has_options(self) -> bool:
        return getattr(self, "out_dtype", None) is not None or bool(getattr(self, "weight_offset", 0))

    def _is_patched(self) -> bool:
        name, forward, function, operator = self._stock
        is_function_stock = getattr(F, name) is function and getattr(torch, name) is operator
        return self._torch_class.forward is not forward or not is_function_stock

    def _run(self: Any, input: Any) -> Any:
        """The forward, but for TorchScript. `_fused` is each class's call of the kernels."""
        if self._needs_torchs_forward(input):
            if compat.is_fx_leaf(self, input):
                return compat.fx_call(self, input)
            if self._needs_torchs_forward(None) and not self._has_options():  # which torch's forward would ignore
                return self._torch_class.forward(self, input)
        return self._fused(input, NO_ACTIVATION)


class _TakesOptions(Fused):
    out_dtype: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("out_dtype", "weight_offset"):
            self._choose_class()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_class()

    def _choose_class(self) -> None:
        """With an option that torch's class lacks, it must not pass for that."""
        for with_options in _WithOptions.__subclasses__():
            plain: Any = with_options.__bases__[-1]
            if type(self) is plain or type(self) is with_options:
                change_class(self, with_options if self._has_options() else plain)

    def extra_repr(self) -> str:
        extras = [name for name in ("weight_offset", "out_dtype") if getattr(self, name, None)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in extras)


class LayerNorm(_TakesOptions, normalization.LayerNorm):
    """`torch.nn.LayerNorm` on fused kernels. `out_dtype` sets the result's dtype, even under autocast.

    The input and the result are [..., *normalized_shape]. `functional.layer_norm` has the formula.

    Example:
        >>> y = fusednorm.LayerNorm(8, out_dtype=torch.float32)(torch.randn(4, 8))
    """

    __constants__ = [*normalization.LayerNorm.__constants__, "out_dtype"]  # noqa: RUF012

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        checks.out_dtype("LayerNorm", out_dtype)
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.out_dtype = out_dtype

    def forward(self, input: Tensor) -> Tensor:
        return self._scripted(input) if torch.jit.is_scripting() else self._run(input)

    def _scripted(self, input: Tensor) -> Tensor:
        y = F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return y if self.out_dtype is None else y.to(self.out_dtype)

    def _fused(self, x: Tensor, activation: Activation, residual: Tensor | None = None) -> Any:
        norm = RowNorm(
            op="layer_norm" if residual is None else "add_layer_norm",
            normalized_shape=self.normalized_shape,
            eps=self.eps,
            out_dtype=self.out_dtype,
            activation=activation.name,
            negative_slope=activation.negative_slope,
        )
        return _normalize(self, norm, RowOperands(x, residual, self.weight, self.bias))


class RMSNorm(_TakesOptions, normalization.RMSNorm):
    """`torch.nn.RMSNorm` on fused kernels. It scales by `weight + weight_offset`, which starts as 1.

    The input and the result are [..., *normalized_shape]. `functional.rms_norm` has the formula.

    Example:
        >>> y = fusednorm.RMSNorm(8, weight_offset=1.0)(torch.randn(4, 8))
    """

    __constants__ = [*normalization.RMSNorm.__constants__, "out_dtype", "weight_offset"]  # noqa: RUF012
    weight_offset = 0.0

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_offset: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        checks.out_dtype("RMSNorm", out_dtype)
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.weight_offset, self.out_dtype = checks.number("RMSNorm", "weight_offset", weight_offset), out_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, input: Tensor) -> Tensor:
        return self._scripted(input) if torch.jit.is_scripting() else self._run(input)

    def _scripted(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight is not None:  # noqa: SIM102 (TorchScript resolves this test alone at compile time)
            if self.weight_offset != 0.0:
                weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.weight_offset  # type: ignore[assignment]
        y = F.rms_norm(input, self.normalized_shape, weight, self.eps)
        return y if self.out_dtype is None else y.to(self.out_dtype)

    def _fused(self, x: Tensor, activation: Activation, residual: Tensor | None = None) -> Any:
        norm = RowNorm(
            op="rms_norm" if residual is None else "add_rms_norm",
            normalized_shape=self.normalized_shape,
            eps=self.eps,  # type: ignore[arg-type]
            out_dtype=self.out_dtype,
            weight_offset=self.weight_offset,
            activation=activation.name,
            negative_slope=activation.negative_slope,
        )
        return _normalize(self, norm, RowOperands(x, residual, self.weight))


class GroupNorm(_TakesOptions, normalization.GroupNorm):
    """`torch.nn.GroupNorm` on fused kernels; channels_last input stays channels_last.

    The input and the result are [N, C, ...]. `functional.group_norm` has the formula. `out_dtype` sets the result's
    dtype, even under autocast.

    Example:
        >>> y = fusednorm.GroupNorm(2, 6)(torch.randn(4, 6, 8, 8))
    """

    # Set by `convert`. On CUDA torch's result may be contiguous, and the code after it may call `.view`.
    _contiguous_on_cuda = False

    __constants__ = [*normalization.GroupNorm.__constants__, "out_dtype"]  # noqa: RUF012

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        out_dtype: torch.dtype | None = None,
        **torchs_options: Any,
    ) -> None:
        checks.out_dtype("GroupNorm", out_dtype)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **torchs_options)
        self.out_dtype = out_dtype

    def _scripted(self, input: Tensor) -> Tensor:
        y = F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        return y if self.out_dtype is None else y.to(self.out_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._scripted(input) if torch.jit.is_scripting() else self._run(input)

    def _fused(self, x: Tensor, activation: Activation) -> Tensor:
        norm = ChannelNorm(
            op="group_norm",
            eps=self.eps,
            groups=self.num_groups,
            activation=activation.name,
            negative_slope=activation.negative_slope,
            torchs_layout=self._contiguous_on_cuda,
            out_dtype=self.out_dtype,
        )
        return _normalize(self, norm, ChannelOperands(x, None, self.weight, self.bias))


class FusedInstanceNorm(_TakesOptions, compat.InstanceNormBase):
    """What the InstanceNorm modules share. torch's `forward` checks the input, and gives it a batch if it has none."""

    _torch_forward = compat.renamed(compat.InstanceNormBase.forward, "_torch_forward")
    _torch_norm = compat.renamed(
        getattr(compat.InstanceNormBase, "_apply_instance_norm", _torch_forward), "_torch_norm"
    )
    __constants__ = [*compat.InstanceNormBase.__constants__, "out_dtype"]  # noqa: RUF012

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        out_dtype: torch.dtype | None = None,
        **torchs_options: Any,
    ) -> None:
        checks.out_dtype("InstanceNorm", out_dtype)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **torchs_options)
        self.out_dtype = out_dtype

    def forward(self, input: Tensor) -> Tensor:
        return self._torch_forward(input) if torch.jit.is_scripting() else self._run(input)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript resolves this test alone at compile time)
            if self._has_options() or not self._needs_torchs_forward(None):
                return self._normalized(input, NO_ACTIVATION)
        y = self._torch_norm(input)
        return y if self.out_dtype is None else y.to(self.out_dtype)

    def _normalized(self, x: Tensor, activation: Activation) -> Tensor:
        norm = ChannelNorm(
            op="instance_norm",
            eps=self.eps,
            from_input=self.training or not self.track_running_stats,
            momentum=self.momentum or 0.0,
            out_dtype=self.out_dtype,
            activation=activation.name,
            negative_slope=activation.negative_slope,
        )
        return _normalize(
            self, norm, ChannelOperands(x, None, self.weight, self.bias, self.running_mean, self.running_var)
        )

    def _fused(self, x: Tensor, activation: Activation) -> Tensor:
        if activation.name is not None and x.dim() == self._get_no_batch_dim() + 1 and x.shape[1] == self.num_features:
            return self._normalized(x, activation)
        return activate(self._torch_forward(x), activation)


class InstanceNorm1d(FusedInstanceNorm, instancenorm.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on fused kernels.

    The input and the result are [N, C, L] or [C, L]. `functional.instance_norm` has the formula.

    Example:
        >>> y = fusednorm.InstanceNorm1d(3)(torch.randn(4, 3, 8))
    """


class InstanceNorm2d(FusedInstanceNorm, instancenorm.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on fused kernels.

    The input and the result are [N, C, H, W] or [C, H, W]. `functional.instance_norm` has the formula.

    Example:
        >>> y = fusednorm.InstanceNorm2d(3)(torch.randn(4, 3, 8, 8))
    """


class InstanceNorm3d(FusedInstanceNorm, instancenorm.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on fused kernels.

    The input and the result are [N, C, D, H, W] or [C, D, H, W]. `functional.instance_norm` has the formula.

    Example:
        >>> y = fusednorm.InstanceNorm3d(3)(torch.randn(4, 3, 8, 8, 8))
    """


class _WithOptions(nn.Module):
    """A module has one of these classes while it has an `out_dtype` or a `weight_offset`. Pickles name them."""

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__.removesuffix('WithOptions')}"


class LayerNormWithOptions(_WithOptions, LayerNorm):
    pass


class RMSNormWithOptions(_WithOptions, RMSNorm):
    pass


class GroupNormWithOptions(_WithOptions, GroupNorm):
    pass


class InstanceNorm1dWithOptions(_WithOptions, InstanceNorm1d):
    pass


class InstanceNorm2dWithOptions(_WithOptions, InstanceNorm2d):
    pass


class InstanceNorm3dWithOptions(_WithOptions, InstanceNorm3d):
    pass


def run_batch_norm(
    module: Any,
    x: Tensor,
    activation: Activation = NO_ACTIVATION,
    residual: Tensor | None = None,
    ranks: str | None = None,
) -> Tensor:
    """Run any of torch's BatchNorm modules, by torch's rules for its buffers."""
    mean, var, momentum, training = module.running_mean, module.running_var, module.momentum, module.training
    counter = module.num_batches_tracked if training and module.track_running_stats else None
    if training and not module.track_running_stats:
        mean = var = None
    if momentum is None and counter is None:
        momentum = 0.0
    norm = ChannelNorm(
        op="batch_norm",
        eps=module.eps,
        from_input=training or (mean is None and var is None),
        momentum=momentum,
        activation=activation.name,
        negative_slope=activation.negative_slope,
        ranks=ranks,
    )
    return _normalize(module, norm, ChannelOperands(x, residual, module.weight, module.bias, mean, var, counter))


class FusedBatchNorm(Fused, compat.BatchNormBase):
    """What the BatchNorm modules share."""

    _scripted = compat.renamed(compat.BatchNormBase.forward, "_scripted")

    def forward(self, input: Tensor) -> Tensor:
        return self._scripted(input) if torch.jit.is_scripting() else self._run(input)

    def _fused(self, x: Tensor, activation: Activation, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(x)
        return run_batch_norm(self, x, activation, residual)


class BatchNorm1d(FusedBatchNorm, batchnorm.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on fused kernels.

    The input and the result are [N, C, L] or [N, C]. `functional.batch_norm` has the formula.

    Example:
        >>> y = fusednorm.BatchNorm1d(3)(torch.randn(4, 3, 8))
    """


class BatchNorm2d(FusedBatchNorm, batchnorm.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on fused kernels.

    The input and the result are [N, C, H, W]. `functional.batch_norm` has the formula.

    Example:
        >>> y = fusednorm.BatchNorm2d(3)(torch.randn(4, 3, 8, 8))
    """


class BatchNorm3d(FusedBatchNorm, batchnorm.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on fused kernels.

    The input and the result are [N, C, D, H, W]. `functional.batch_norm` has the formula.

    Example:
        >>> y = fusednorm.BatchNorm3d(3)(torch.randn(4, 3, 8, 8, 8))
    """


class SyncBatchNorm(FusedBatchNorm, batchnorm.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` on fused kernels, for gloo and CPU tensors as well as NCCL.

    The input and the result are [N, C, ...]. The formula is that of `functional.batch_norm`, over all ranks' batches.

    Example:
        >>> model = fusednorm.SyncBatchNorm.convert_sync_batchnorm(torch.nn.Sequential(torch.nn.BatchNorm2d(3)))
    """

    _local_forward = compat.renamed(compat.BatchNormBase.forward, "_local_forward")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        compat.let_ddp_accept(SyncBatchNorm)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        compat.let_ddp_accept(SyncBatchNorm)

    def reset_parameters(self) -> None:
        # torch 2.11's assumes that a weight comes with a bias.
        self.reset_running_stats()
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def _needs_torchs_forward(self, input: Any) -> bool:
        """torch's forward would make other collectives than the other ranks do."""
        is_shared = self.training and distributed.ranks_to_sync(self.process_group) is not None
        return isinstance(input, Proxy) or (not is_shared and super()._needs_torchs_forward(input))

    def __prepare_scriptable__(self) -> "SyncBatchNorm":
        if self.training:
            raise RuntimeError("TorchScript cannot synchronise a SyncBatchNorm: call eval() before torch.jit.script")
        return self

    def _scripted(self, input: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError("a scripted SyncBatchNorm cannot synchronise, so it cannot train")
        return self._local_forward(input)

    def _fused(self, x: Tensor, activation: Activation, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(x)
        ranks = distributed.ranks_to_sync(self.process_group) if self.training else None
        return run_batch_norm(self, x, activation, residual, ranks)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every BatchNorm in `module`, as torch's method does.

        A subclass that only adds child modules, such as timm's BatchNormAct2d, is converted and synchronised in place.
        Any other with its own `forward` raises, before anything is changed: replacing it would drop what it adds.
        """
        from fusednorm.conversion.synchronising import synchronise  # which needs these classes itself

        return synchronise(module, process_group)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if isinstance(module, SyncBatchNorm):
        compat.let_ddp_accept(SyncBatchNorm)

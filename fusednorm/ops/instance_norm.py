"""Plans InstanceNorm on the channel passes, as GroupNorm with one channel in each group."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm.kernels.contracts import ChannelOperands
from fusednorm.ops import channels, checks, dispatch, native, reference
from fusednorm.ops.batch_norm import batch_norm
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.dispatch import Path

OP = "instance_norm"
# use_input_stats, momentum, eps, activation, negative_slope: as the caller gave them.
Options = tuple[bool, float, float, str | None, float]


def _update_running(instances: reference.Moments, x: Tensor, mean: Tensor, var: Tensor, momentum: float) -> None:
    """Towards the average over the batch."""
    if x.numel():
        means, variances = (values.reshape(x.shape[:2]).mean(0) for values in (instances.mean, instances.variance))
        reference.update_running(reference.Moments(means, variances, math.prod(x.shape[2:])), mean, var, momentum, None)


def _plan(
    options: Options,
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None,
) -> Run:  # fmt: skip
    use_input_stats, momentum, eps, name, negative_slope = options
    checks.tensors(OP, x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    activation = checks.activation(OP, name, negative_slope)
    path, backend, _ = dispatch.route(OP, x, residual, weight, bias, running_mean, running_var)
    if path is Path.TORCH:
        return lambda x, residual, weight, bias, *buffers: (
            native.batch_norm(
                x, buffers, weight, bias, use_input_stats, momentum, eps, activation, residual, F.instance_norm
            ),
            None,
        )
    if x.dim() < 2:
        raise RuntimeError(f"{OP}: input must have at least 2 dimensions, but got {x.dim()}")
    if use_input_stats and math.prod(x.shape[2:]) == 1:
        raise ValueError(f"{OP}: Expected more than 1 spatial element when training, got input size {x.shape}")
    channels.check_forward(OP, ChannelOperands(x, residual, weight, bias, running_mean, running_var))
    checks.running_statistics(OP, running_mean, running_var, use_input_stats)
    if not x.is_contiguous():  # torch's result is contiguous, whatever the input
        return lambda x, *others: instance_norm(options, x.contiguous(), *others)
    if not use_input_stats:
        frozen = (False, 0.0, eps, name, negative_slope, None)
        return lambda *operands: batch_norm(frozen, *operands, None)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    spec = channels.ChannelSpec(OP, x.shape[1], checks.epsilon(OP, eps), *activation, dtype, backend)
    momentum = checks.number(OP, "momentum", momentum)

    def in_plain_torch(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, running_mean, running_var = operands
        y, moments = channels.in_plain_torch(path, spec, ChannelOperands(x, residual, weight, bias))
        if running_mean is not None:
            _update_running(moments, x, running_mean, running_var, momentum)
        return y, None

    if path in (Path.INLINED, Path.REFERENCE):
        return in_plain_torch
    # Only the custom op hands back its statistics.
    given = ChannelOperands(x, residual, weight, bias)
    norm = channels.OPERATION.plan(path if running_mean is None else Path.CUSTOM_OP, given, spec)

    def run(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, running_mean, running_var = operands
        y, stats = norm(x, residual, weight, bias, None, None, None)
        if running_mean is not None:
            _update_running(channels.moments_in(stats), x, running_mean, running_var, momentum)
        return y, None

    return run


# (options, x, residual, weight, bias, running_mean, running_var) -> y, and a value of no use to the caller.
instance_norm = planned(_plan, node=OP)

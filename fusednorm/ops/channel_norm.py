"""Plans BatchNorm, GroupNorm and InstanceNorm, with torch's rules for the running statistics.

InstanceNorm is GroupNorm with one channel in each group, or BatchNorm if it uses its running statistics.
"""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, ChannelOperands
from fusednorm.kernels.layout import has_strides, strides_in_order
from fusednorm.ops import (
    channel_autograd,
    channels,
    checks,
    dispatch,
    layouts,
    native,
    reference,
    small_planes,
    synchronised,
)
from fusednorm.ops.activations import activate
from fusednorm.ops.calls import ChannelNormCall
from fusednorm.ops.channels import ChannelSpec
from fusednorm.ops.dispatch import Path
from fusednorm.ops.positional_plans import Plan, Plans, layout_key, wants_grad


def _check(call: ChannelNormCall, operands: ChannelOperands) -> None:
    op, x, batches = call.op, operands.x, operands.batches
    if op == "group_norm":
        checks.groups(x, call.groups)
    elif op == "instance_norm" and call.from_input and math.prod(x.shape[2:]) == 1:
        raise ValueError(f"{op}: Expected more than 1 spatial element when training, got input size {x.shape}")
    elif op == "batch_norm" and call.from_input:
        if call.ranks is None:
            checks.several_values(op, x, x.shape[1])
        if call.eps == 0:
            raise ValueError(f"{op}: eps must be positive during training, but got {call.eps}")
    if call.momentum is None and batches is not None and (batches.device != x.device or batches.numel() != 1):
        raise RuntimeError(
            f"{op}: num_batches_tracked must be one number on {x.device}, but has {batches.numel()} on {batches.device}"
        )
    channels.check_forward(operands, call)
    checks.running_statistics(op, operands.running_mean, operands.running_var, call.from_input)


def _spec(call: ChannelNormCall, operands: ChannelOperands, activation: Activation, backend: str) -> ChannelSpec:
    x, eps = operands.x, checks.epsilon(call.op, call.eps)
    is_cumulative = call.momentum is None and operands.batches is not None
    momentum = 0.0 if is_cumulative else checks.number(call.op, "momentum", call.momentum)
    _check(call, operands)
    dtype = native.autocast_dtype(x, x.dtype) if call.op == "group_norm" else call.out_dtype or x.dtype
    return ChannelSpec(
        op=call.op,
        groups=x.shape[1] if call.op == "instance_norm" and call.from_input else int(call.groups),
        eps=eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=dtype if operands.residual is None else torch.promote_types(dtype, operands.residual.dtype),
        backend=backend,
        order=call.order or layouts.of_channel_norm(call, operands),
        frozen=not call.from_input,
        momentum=momentum,
        ranks=call.ranks,
    )


def _update_running(spec: ChannelSpec, operands: ChannelOperands, found: reference.Moments) -> None:
    if spec.frozen or operands.running_mean is None or operands.running_var is None:
        return
    if spec.groups and not operands.x.numel():
        return
    if spec.groups:  # InstanceNorm's move towards the average over the batch
        means, variances = (values.reshape(operands.x.shape[:2]).mean(0) for values in (found.mean, found.variance))
        found = reference.Moments(means, variances, math.prod(operands.x.shape[2:]))
    reference.update_running(found, operands.running_mean, operands.running_var, spec.momentum, operands.batches)


def _by_torch(call: ChannelNormCall, activation: Activation, *operands: Any) -> Tensor:
    return native.channel_norm(call, activation, ChannelOperands(*operands))


def _in_plain_torch(spec: ChannelSpec, *values: Any) -> Tensor:
    operands = ChannelOperands(*values)
    frozen: Any = (operands.running_mean, operands.running_var) if spec.frozen else None
    xhat, _, found, drift = reference.standardize_channels(operands.x, spec.groups, spec.eps, frozen)
    z = reference.channel_affine(xhat, operands.weight, operands.bias, operands.residual)
    if operands.weight is not None and not spec.frozen:  # it is too small to change z, but not the weight's gradient
        z = z - drift * reference.by_channel(operands.weight, xhat)
    _update_running(spec, operands, found)
    return activate(z, spec.applied).to(spec.out_dtype)


def _updating_afterwards(norm: Plan, spec: ChannelSpec, *operands: Any) -> Tensor:
    """A custom op with a derivative may not write to its operands, so torch's operators update the buffers."""
    y, stats = norm(*operands[:4], None, None, None)
    _update_running(spec, ChannelOperands(*operands), channels.moments_in(stats))
    return y


def _kernels_can_update(operands: ChannelOperands) -> bool:
    if any(buffer is None or not buffer.is_contiguous() for buffer in (operands.running_mean, operands.running_var)):
        return False
    count = operands.batches
    return count is None or (count.dtype, count.device, count.numel()) == (torch.int64, operands.x.device, 1)


def _counting(
    call: ChannelNormCall, plan: Plan, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
) -> Tensor:  # fmt: skip
    """The count goes up once the call is known to be valid. The plan sees it only if it sets the rate."""
    if batches is not None:
        batches.add_(1)
    return plan(x, residual, weight, bias, running_mean, running_var, batches if call.momentum is None else None)


def _of_a_copy(call: ChannelNormCall, order: layouts.Order, x: Tensor, *others: Any) -> Tensor:
    """One copy in the result's layout serves both passes."""
    copy = x.new_empty_strided(x.shape, strides_in_order(x.shape, order)).copy_(x) if order else x.clone()
    return channel_norm(call._replace(order=order), ChannelOperands(copy, *others))


def _with_flat_parameters(
    call: ChannelNormCall, x: Tensor, residual: Any, weight: Any, bias: Any, *buffers: Any
) -> Any:
    weight, bias = (parameter.flatten() if _is_misshapen(parameter, x) else parameter for parameter in (weight, bias))
    return channel_norm(call, ChannelOperands(x, residual, weight, bias, *buffers))


def _is_misshapen(parameter: Tensor | None, x: Tensor) -> bool:
    """torch's BatchNorm counts a parameter's elements, and ignores its shape."""
    return parameter is not None and parameter.dim() != 1 and parameter.numel() == x.shape[1]


def _plan(call: ChannelNormCall, operands: ChannelOperands) -> Plan:
    op, x, is_shared = call.op, operands.x, call.ranks is not None
    activation = checks.activation(op, call.activation, call.negative_slope)
    path, backend, _ = dispatch.route(op, operands, collective=is_shared, pointwise=not call.from_input)
    if path is Path.TORCH and (not is_shared or x.is_meta):
        return partial(_counting, call, partial(_by_torch, call, activation))
    if x.dim() < 2:
        error = IndexError if op == "batch_norm" and call.from_input else RuntimeError
        raise error(f"{op}: input must have at least 2 dimensions, but got {x.dim()}")
    if op == "batch_norm" and (_is_misshapen(operands.weight, x) or _is_misshapen(operands.bias, x)):
        return partial(_with_flat_parameters, call)
    spec = _spec(call, operands, activation, backend)
    strides = strides_in_order(x.shape, spec.order) if spec.order else torch.empty_like(x, device="meta").stride()
    if not has_strides(x, strides) and compat.guard_or_false(x.numel() > 0) and not compat.transforms_active():
        if not (dispatch.runs_now(path, x) and spec.order and wants_grad(*operands)) or op == "instance_norm":
            return partial(_of_a_copy, call, spec.order)
        spec = spec._replace(copies_input=True)
    return _plan_without_a_copy(call, operands, path, spec)


def _plan_without_a_copy(call: ChannelNormCall, operands: ChannelOperands, path: Path, spec: ChannelSpec) -> Plan:
    if call.ranks is None and path in (Path.INLINED, Path.REFERENCE):
        return partial(_counting, call, partial(_in_plain_torch, spec))
    updates = call.from_input and operands.running_mean is not None
    if not updates and small_planes.need_no_statistics(operands.x, spec):
        return channel_autograd.plan(path, operands, spec._replace(keeps_stats=False))
    if dispatch.runs_now(path, operands.x) and not spec.copies_input and small_planes.suit_rows(operands, spec):
        return small_planes.plan(path, operands, spec)
    # A compiler can only rebuild the result if the statistics are an op of their own, as they are between ranks.
    in_two_ops = call.ranks is not None or (
        path is Path.CUSTOM_OP and synchronised.is_rebuilt(operands.x, operands.residual)
    )
    plan = synchronised.plan if in_two_ops else channel_autograd.plan
    if updates and (path is not Path.KERNELS or spec.groups or not _kernels_can_update(operands)):
        with_statistics = synchronised.plan_with_statistics if in_two_ops else channels.FORWARD.plan
        norm = with_statistics(Path.CUSTOM_OP if path is Path.KERNELS else path, operands, spec)
        return partial(_counting, call, partial(_updating_afterwards, norm, spec))
    if operands.batches is None:
        return plan(path, operands, spec)
    if updates and call.momentum is not None and operands.x.numel():
        return plan(path, operands, spec._replace(counts=True))
    # Every thread reads the count of a cumulative average, so it must go up beforehand.
    seen_by_the_kernels = operands if call.momentum is None else operands._replace(batches=None)
    return partial(_counting, call, plan(path, seen_by_the_kernels, spec))


def _key(call: ChannelNormCall, x: Tensor, residual: Tensor | None, *others: Any) -> Hashable:
    shape = x.shape
    size_class = layouts.batch_class(shape[0]) if call.op == "batch_norm" else small_planes.size_class(shape)
    is_alike = residual is None or residual.shape == shape
    return dispatch.requested_backend(), layout_key(x, shape), shape[1], x.numel() == shape[1], size_class, is_alike


_plans = Plans(_plan, _key, ChannelOperands, is_a_norm=True)


def channel_norm(call: ChannelNormCall, operands: ChannelOperands) -> Tensor:
    """Returns y, and updates the buffers."""
    return _plans.find(call, *operands)(*operands)

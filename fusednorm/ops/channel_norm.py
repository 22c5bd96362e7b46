"""Plans BatchNorm, GroupNorm and InstanceNorm, with torch's rules for the running statistics.

InstanceNorm is GroupNorm with one channel in each group, or BatchNorm if it uses its running statistics.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import Activation, ChannelOperands
from fusednorm.kernels.layout import has_strides, strides_in_order
from fusednorm.ops import (
    channels,
    checks,
    dispatch,
    layouts,
    native,
    reference,
    small_planes,
    synchronised,
    traced,
)
from fusednorm.ops.activations import activate
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.calls import ChannelNormCall
from fusednorm.ops.channels import ChannelSpec
from fusednorm.ops.define import wants_grad
from fusednorm.ops.dispatch import Path


def _check(call: ChannelNormCall, given: ChannelOperands) -> None:
    op, x, batches = call.op, given.x, given.batches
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
    channels.check_forward(op, given)
    checks.running_statistics(op, given.running_mean, given.running_var, call.from_input)


def _spec(call: ChannelNormCall, given: ChannelOperands, activation: Activation, backend: str) -> ChannelSpec:
    x, eps = given.x, checks.epsilon(call.op, call.eps)
    is_cumulative = call.momentum is None and given.batches is not None
    momentum = 0.0 if is_cumulative else checks.number(call.op, "momentum", call.momentum)
    _check(call, given)
    dtype = native.autocast_dtype(x, x.dtype) if call.op == "group_norm" else call.out_dtype or x.dtype
    return ChannelSpec(
        op=call.op,
        groups=x.shape[1] if call.op == "instance_norm" and call.from_input else int(call.groups),
        eps=eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=dtype if given.residual is None else torch.promote_types(dtype, given.residual.dtype),
        backend=backend,
        order=call.order or layouts.of_channel_norm(call, given),
        frozen=not call.from_input,
        momentum=momentum,
        ranks=call.ranks,
    )


def _update_running(spec: ChannelSpec, given: ChannelOperands, found: reference.Moments) -> None:
    if spec.frozen or given.running_mean is None or given.running_var is None or (spec.groups and not given.x.numel()):
        return
    if spec.groups:  # InstanceNorm's move towards the average over the batch
        means, variances = (values.reshape(given.x.shape[:2]).mean(0) for values in (found.mean, found.variance))
        found = reference.Moments(means, variances, math.prod(given.x.shape[2:]))
    reference.update_running(found, given.running_mean, given.running_var, spec.momentum, given.batches)


def _in_plain_torch(spec: ChannelSpec, given: ChannelOperands) -> Tensor:
    frozen: Any = (given.running_mean, given.running_var) if spec.frozen else None
    xhat, _, found, drift = reference.standardize_channels(given.x, spec.groups, spec.eps, frozen)
    z = reference.channel_affine(xhat, given.weight, given.bias, given.residual)
    if given.weight is not None and not spec.frozen:  # it is too small to change z, but not the weight's gradient
        z = z - drift * reference.by_channel(given.weight, xhat)
    _update_running(spec, given, found)
    return activate(z, spec.applied).to(spec.out_dtype)


def _updating_afterwards(norm: Run, spec: ChannelSpec, given: ChannelOperands) -> Tensor:
    """A custom op with a derivative may not write to its operands, so torch's operators update the buffers."""
    y, stats = norm(ChannelOperands(given.x, given.residual, given.weight, given.bias))
    _update_running(spec, given, channels.moments_in(stats))
    return y


def _kernels_can_update(given: ChannelOperands) -> bool:
    in_place = all(buffer is not None and buffer.is_contiguous() for buffer in (given.running_mean, given.running_var))
    count = given.batches
    return in_place and (
        count is None or (count.dtype, count.device, count.numel()) == (torch.int64, given.x.device, 1)
    )


def _counting(call: ChannelNormCall, run: Run, given: ChannelOperands) -> Tensor:
    """The count goes up once the call is known to be valid. `run` sees it only if it sets the rate."""
    if given.batches is not None:
        given.batches.add_(1)
    return run(given if call.momentum is None else given._replace(batches=None))


def _of_a_copy(call: ChannelNormCall, order: layouts.Order, given: ChannelOperands) -> Tensor:
    """One copy in the result's layout serves both passes."""
    x = given.x
    copy = x.new_empty_strided(x.shape, strides_in_order(x.shape, order)).copy_(x) if order else x.clone()
    return channel_norm(call._replace(order=order), given._replace(x=copy))


def _with_flat_parameters(call: ChannelNormCall, given: ChannelOperands) -> Tensor:
    weight, bias = (p.flatten() if _is_misshapen(p, given.x) else p for p in (given.weight, given.bias))  # type: ignore[union-attr]
    return channel_norm(call, given._replace(weight=weight, bias=bias))


def _is_misshapen(parameter: Tensor | None, x: Tensor) -> bool:
    """torch's BatchNorm counts a parameter's elements, and ignores its shape."""
    return parameter is not None and parameter.dim() != 1 and parameter.numel() == x.shape[1]


def _plan(call: ChannelNormCall, given: ChannelOperands) -> Run:
    op, x, is_shared = call.op, given.x, call.ranks is not None
    activation = checks.activation(op, call.activation, call.negative_slope)
    path, backend, _ = dispatch.route(op, given, collective=is_shared, pointwise=not call.from_input)
    if path is Path.TORCH and (not is_shared or x.is_meta):
        return partial(_counting, call, partial(native.channel_norm, call, activation))
    if x.dim() < 2:
        error = IndexError if op == "batch_norm" and call.from_input else RuntimeError
        raise error(f"{op}: input must have at least 2 dimensions, but got {x.dim()}")
    if op == "batch_norm" and (_is_misshapen(given.weight, x) or _is_misshapen(given.bias, x)):
        return partial(_with_flat_parameters, call)
    spec = _spec(call, given, activation, backend)
    strides = strides_in_order(x.shape, spec.order) if spec.order else torch.empty_like(x, device="meta").stride()
    if not has_strides(x, strides) and compat.surely(x.numel() > 0) and not compat.transforms_active():
        if not (dispatch.runs_now(path, x) and spec.order and wants_grad(*given)) or op == "instance_norm":
            return partial(_of_a_copy, call, spec.order)
        spec = spec._replace(copies_input=True)
    return _plan_without_a_copy(call, given, path, spec)


def _plan_without_a_copy(call: ChannelNormCall, given: ChannelOperands, path: Path, spec: ChannelSpec) -> Run:
    if call.ranks is None and path in (Path.INLINED, Path.REFERENCE):
        return partial(_counting, call, partial(_in_plain_torch, spec))
    updates = call.from_input and given.running_mean is not None
    if not updates and small_planes.need_no_statistics(given.x, spec):
        return channels.OPERATION.plan(path, given, spec._replace(keeps_stats=False))
    if dispatch.runs_now(path, given.x) and not spec.copies_input and small_planes.suit_rows(given, spec):
        return small_planes.plan(path, given, spec)
    # A compiler can only rebuild the result if the statistics are an op of their own, as they are between ranks.
    in_two_ops = call.ranks is not None or (path is Path.CUSTOM_OP and synchronised.is_rebuilt(given))
    plan = synchronised.plan if in_two_ops else channels.OPERATION.plan
    if updates and (path is not Path.KERNELS or spec.groups or not _kernels_can_update(given)):
        with_statistics = synchronised.plan_with_statistics if in_two_ops else channels.FORWARD.plan
        norm = with_statistics(Path.CUSTOM_OP if path is Path.KERNELS else path, given, spec)
        return partial(_counting, call, partial(_updating_afterwards, norm, spec))
    if given.batches is None:
        return plan(path, given, spec)
    if updates and call.momentum is not None and given.x.numel():
        return plan(path, given, spec._replace(counts=True))
    # Every thread reads the count of a cumulative average, so it must go up beforehand.
    return partial(_counting, call, plan(path, given if call.momentum is None else given._replace(batches=None), spec))


channel_norm = traced.FUNCTIONS[ChannelNormCall] = planned(_plan, channel_dim=1, is_a_node=True)

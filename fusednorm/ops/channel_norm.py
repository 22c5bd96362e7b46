"""Plans BatchNorm, GroupNorm and InstanceNorm, with torch's rules for the running statistics.

InstanceNorm is GroupNorm with one channel in each group, or BatchNorm if it uses its running statistics.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands
from fusednorm.kernels.layout import has_strides, strides_in_order
from fusednorm.ops import (
    channel_autograd,
    channels,
    checks,
    dispatch,
    layouts,
    native,
    rank_passes,
    reference,
    small_planes,
    synchronised,
)
from fusednorm.ops.activations import activate
from fusednorm.ops.dispatch import Path
from fusednorm.ops.keys import layout_key
from fusednorm.ops.plans import Detour, Plan, Plans, wants_grad


def _check(norm: ChannelNorm, operands: ChannelOperands) -> None:
    op, x, batches = norm.op, operands.x, operands.batches
    if op == "group_norm":
        checks.groups(x, norm.groups)
    elif op == "instance_norm" and norm.from_input and math.prod(x.shape[2:]) == 1:
        raise ValueError(f"{op}: Expected more than 1 spatial element when training, got input size {x.shape}")
    elif op == "batch_norm" and norm.from_input:
        if norm.ranks is None:
            checks.several_values(op, x, x.shape[1])
        if norm.eps == 0:
            raise ValueError(f"{op}: eps must be positive during training, but got {norm.eps}")
    if norm.momentum is None and batches is not None and (batches.device != x.device or batches.numel() != 1):
        raise RuntimeError(
            f"{op}: num_batches_tracked must be one number on {x.device}, but has {batches.numel()} on {batches.device}"
        )
    channels.check_forward(operands, norm)
    checks.running_statistics(op, operands.running_mean, operands.running_var, norm.from_input)


def _completed(norm: ChannelNorm, operands: ChannelOperands, backend: str) -> ChannelNorm:
    """Checks the call, and returns its record with each default filled in."""
    x, eps = operands.x, checks.epsilon(norm.op, norm.eps)
    is_cumulative = norm.momentum is None and operands.batches is not None
    momentum = None if is_cumulative else checks.number(norm.op, "momentum", norm.momentum)
    _check(norm, operands)
    dtype = native.autocast_dtype(x, x.dtype) if norm.op == "group_norm" else x.dtype
    dtype = dtype if operands.residual is None else torch.promote_types(dtype, operands.residual.dtype)
    return norm._replace(
        eps=eps,
        momentum=momentum,
        groups=x.shape[1] if norm.op == "instance_norm" and norm.from_input else int(norm.groups),
        order=norm.order or layouts.of_channel_norm(norm, operands),
        out_dtype=norm.out_dtype or dtype,
        backend=backend,
    )


def _update_running(norm: ChannelNorm, operands: ChannelOperands, found: reference.Moments) -> None:
    if not norm.from_input or operands.running_mean is None or operands.running_var is None:
        return
    if norm.groups and not operands.x.numel():
        return
    if norm.groups:  # InstanceNorm's move towards the average over the batch
        means, variances = (values.reshape(operands.x.shape[:2]).mean(0) for values in (found.mean, found.variance))
        found = reference.Moments(means, variances, math.prod(operands.x.shape[2:]))
    reference.update_running(found, operands.running_mean, operands.running_var, norm.momentum or 0.0, operands.batches)


def _in_plain_torch(norm: ChannelNorm, operands: ChannelOperands) -> Tensor:
    frozen: Any = None if norm.from_input else (operands.running_mean, operands.running_var)
    xhat, _, found, drift = reference.standardize_channels(operands.x, norm.groups, norm.eps, frozen)
    z = reference.channel_affine(xhat, operands.weight, operands.bias, operands.residual)
    if operands.weight is not None and norm.from_input:  # it is too small to change z, but not the weight's gradient
        z = z - drift * reference.by_channel(operands.weight, xhat)
    _update_running(norm, operands, found)
    return activate(z, norm.applied).to(norm.out_dtype)


@dataclass
class _UpdatingAfterwards(Plan):
    """A custom op with a derivative may not write to its operands, so torch's operators update the buffers."""

    norm: ChannelNorm
    with_statistics: Plan

    def __call__(self, operands: ChannelOperands) -> tuple[Tensor, Tensor]:
        y, stats = self.with_statistics(ChannelOperands(*operands[:4]))
        _update_running(self.norm, operands, channels.moments_in(stats))
        return y, stats


@dataclass
class _UpdatingInOneLaunch(Plan):
    """For a compiler that would make a dozen launches of `_UpdatingAfterwards`."""

    with_statistics: Plan
    update: Plan

    def __call__(self, operands: Any) -> tuple[Tensor, Tensor]:
        y, stats = self.with_statistics(ChannelOperands(*operands[:4]))
        self.update(rank_passes.Updated(stats, operands.running_mean, operands.running_var, operands.batches))
        return y, stats


def _kernels_can_update(operands: ChannelOperands) -> bool:
    if any(buffer is None or not buffer.is_contiguous() for buffer in (operands.running_mean, operands.running_var)):
        return False
    count = operands.batches
    return count is None or (count.dtype, count.device, count.numel()) == (torch.int64, operands.x.device, 1)


@dataclass
class _Counting(Plan):
    """The count of batches goes up once the call is known to be valid. `then` sees it only if it sets the rate."""

    norm: ChannelNorm
    then: Plan

    def _passed_on(self, operands: ChannelOperands) -> ChannelOperands:
        return operands if self.norm.momentum is None or operands.batches is None else operands._replace(batches=None)

    def __call__(self, operands: ChannelOperands) -> Tensor:
        if operands.batches is not None:
            operands.batches.add_(1)
        return self.then(self._passed_on(operands))

    def prepare(self, operands: ChannelOperands) -> Plan:
        return _Counting(self.norm, self.then.prepare(self._passed_on(operands)))


def _of_a_copy(norm: ChannelNorm, operands: ChannelOperands) -> Tensor:
    """One copy in the result's layout serves both passes."""
    x = operands.x
    if norm.order == tuple(range(x.dim())):  # unlike any other copy, recomputing can follow this one
        copy = x.clone(memory_format=torch.contiguous_format)
    else:
        copy = x.new_empty_strided(x.shape, strides_in_order(x.shape, norm.order)).copy_(x) if norm.order else x.clone()
    return channel_norm(norm, operands._replace(x=copy))


def _is_misshapen(parameter: Tensor | None, x: Tensor) -> bool:
    """torch's BatchNorm counts a parameter's elements, and ignores its shape."""
    return parameter is not None and parameter.dim() != 1 and parameter.numel() == x.shape[1]


def _with_flat_parameters(norm: ChannelNorm, operands: Any) -> Tensor:
    weight, bias = (p.flatten() if _is_misshapen(p, operands.x) else p for p in (operands.weight, operands.bias))
    return channel_norm(norm, operands._replace(weight=weight, bias=bias))


@dataclass
class _Twice(Plan):
    """Where no node can take two gradients, both readers get one tensor, and autograd adds theirs."""

    then: Plan

    def __call__(self, operands: ChannelOperands) -> tuple[Tensor, Tensor]:
        result = self.then(operands)
        return result if isinstance(result, tuple) else (result, result)

    def prepare(self, operands: ChannelOperands) -> Plan:
        return _Twice(self.then.prepare(operands))


def _plan(norm: ChannelNorm, operands: ChannelOperands) -> Plan:
    plan = _plan_the_norm(norm, operands)
    return _Twice(plan) if norm.has_two_readers else plan


def _plan_the_norm(asked: ChannelNorm, operands: ChannelOperands) -> Plan:
    op, x, is_shared = asked.op, operands.x, asked.ranks is not None
    checks.out_dtype(op, asked.out_dtype)
    asked = asked._replace(negative_slope=checks.activation(op, asked.activation, asked.negative_slope).negative_slope)
    path, backend, _ = dispatch.route(op, operands, collective=is_shared, pointwise=not asked.from_input)
    if path is Path.TORCH and (not is_shared or x.is_meta):
        return _Counting(asked, Detour(native.channel_norm, asked))
    if x.dim() < 2:
        error = IndexError if op == "batch_norm" and asked.from_input else RuntimeError
        raise error(f"{op}: input must have at least 2 dimensions, but got {x.dim()}")
    if op == "batch_norm" and (_is_misshapen(operands.weight, x) or _is_misshapen(operands.bias, x)):
        return Detour(_with_flat_parameters, asked)
    norm = _completed(asked, operands, backend)
    strides = strides_in_order(x.shape, norm.order) if norm.order else torch.empty_like(x, device="meta").stride()
    if not has_strides(x, strides) and compat.guard_or_false(x.numel() > 0) and not compat.transforms_active():
        torch_saves_a_copy = op == "instance_norm" or (op == "group_norm" and x.is_cuda)
        if torch_saves_a_copy or not (dispatch.runs_now(path, x) and norm.order and wants_grad(*operands)):
            return Detour(_of_a_copy, asked._replace(order=norm.order))
        norm = norm._replace(copies_input=True)
    return _plan_without_a_copy(path, norm, operands)


def _plan_updating_apart(path: Path, norm: ChannelNorm, operands: ChannelOperands, in_two_ops: bool) -> Plan:
    """The norm is a pure op, and the running statistics are updated from its statistics."""
    path = Path.CUSTOM_OP if path is Path.KERNELS else path
    pure = synchronised.plan_with_statistics(path, norm) if in_two_ops else channels.FORWARD.plan(path, norm)
    compiler = dispatch.compiler_of(operands.x) if path is Path.CUSTOM_OP else None
    if compiler is None or compiler.generates_code or norm.groups or not _kernels_can_update(operands):
        return _Counting(norm, channel_autograd.plan(path, norm, operands, _UpdatingAfterwards(norm, pure)))
    counts = operands.batches is not None and norm.momentum is not None
    update = rank_passes.UPDATE.plan(path, norm._replace(counts=counts))
    plan = channel_autograd.plan(path, norm, operands, _UpdatingInOneLaunch(pure, update))
    return plan if counts else _Counting(norm, plan)


def _plan_on_kernels(path: Path, norm: ChannelNorm, operands: ChannelOperands, in_two_ops: bool = False) -> Plan:
    if in_two_ops:
        return synchronised.plan(path, norm, operands)
    return channel_autograd.plan(path, norm, operands, channels.FORWARD.plan(path, norm))


def _plan_without_a_copy(path: Path, norm: ChannelNorm, operands: ChannelOperands) -> Plan:
    if norm.ranks is None and path in (Path.INLINED, Path.REFERENCE):
        return _Counting(norm, Detour(_in_plain_torch, norm))
    updates = norm.from_input and operands.running_mean is not None
    if not updates and small_planes.need_no_statistics(operands.x, norm):
        return _plan_on_kernels(path, norm._replace(keeps_stats=False), operands)
    if dispatch.runs_now(path, operands.x) and not norm.copies_input and small_planes.suit_rows(operands, norm):
        return small_planes.plan(path, norm, operands)
    # A compiler can only rebuild the result if the statistics are an op of their own, as they are between ranks.
    in_two_ops = norm.ranks is not None or (path is Path.CUSTOM_OP and dispatch.is_recomputed_by_a_compiler(operands.x))
    if in_two_ops:
        norm = norm._replace(has_two_readers=False)
    if updates and (path is not Path.KERNELS or norm.groups or not _kernels_can_update(operands)):
        return _plan_updating_apart(path, norm, operands, in_two_ops)
    if operands.batches is None:
        return _plan_on_kernels(path, norm, operands, in_two_ops)
    if updates and norm.momentum is not None and operands.x.numel():
        return _plan_on_kernels(path, norm._replace(counts=True), operands, in_two_ops)
    # Every thread reads the count of a cumulative average, so it must go up beforehand.
    return _Counting(norm, _plan_on_kernels(path, norm, operands, in_two_ops))


def _key(norm: ChannelNorm, operands: ChannelOperands) -> Hashable:
    x, shape = operands.x, operands.x.shape
    size_class = layouts.batch_class(shape[0]) if norm.op == "batch_norm" else small_planes.size_class(shape)
    is_alike = operands.residual is None or operands.residual.shape == shape
    return layout_key(x), shape[1], x.numel() == shape[1], size_class, is_alike


# It takes a `ChannelNorm` and its operands, returns y, and updates the buffers.
channel_norm = Plans(_plan, _key, is_a_norm=True).run

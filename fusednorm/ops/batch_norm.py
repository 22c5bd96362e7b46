"""Plans BatchNorm on the channel passes, with torch's rules for the running statistics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm.kernels.contracts import Activation, ChannelOperands
from fusednorm.ops import channels, checks, dispatch, native, reference, synchronised
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.channels import ChannelSpec
from fusednorm.ops.dispatch import Path

OP = "batch_norm"
# training, momentum, eps, activation, negative_slope, ranks: as the caller gave them.
Options = tuple[bool, float | None, float, str | None, float, str | None]


def _by_torch(options: Options, activation: Activation) -> Run:
    training, momentum, eps, *_ = options

    def run(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, running_mean, running_var, batches = operands
        rate: Any = momentum if batches is None else 1 / float(batches)
        return native.batch_norm(
            x, (running_mean, running_var), weight, bias, training, rate, eps, activation, residual
        ), None

    return run


def _in_plain_torch(path: Path, spec: ChannelSpec) -> Run:
    def run(*operands: Any) -> Sequence[Any]:
        *_, running_mean, running_var, batches = operands
        y, moments = channels.in_plain_torch(path, spec, ChannelOperands(*operands))
        if not spec.frozen and running_mean is not None:
            reference.update_running(moments, running_mean, running_var, spec.momentum, batches)
        return y, None

    return run


def _updating_afterwards(norm: Run, spec: ChannelSpec) -> Run:
    """A custom op with a derivative may not write to its operands, so torch's operators update the buffers."""

    def run(*operands: Any) -> Sequence[Any]:
        x, residual, weight, bias, running_mean, running_var, batches = operands
        y, stats = norm(x, residual, weight, bias, None, None, None)
        reference.update_running(channels.moments_in(stats), running_mean, running_var, spec.momentum, batches)
        return y, None

    return run


def _kernels_can_update(given: ChannelOperands) -> bool:
    buffers = (given.running_mean, given.running_var)
    in_place = all(buffer is not None and buffer.is_contiguous() for buffer in buffers)
    count = given.batches
    return in_place and (
        count is None or (count.dtype, count.device, count.numel()) == (torch.int64, given.x.device, 1)
    )


def _check(options: Options, given: ChannelOperands) -> None:
    training, _, eps, _, _, ranks = options
    x, batches = given.x, given.batches
    if training and ranks is None:
        checks.several_values(OP, x, x.shape[1])
    if training and eps == 0:
        raise ValueError(f"{OP}: eps must be positive during training, but got {eps}")
    if batches is not None and (batches.device != x.device or batches.numel() != 1):
        raise RuntimeError(
            f"{OP}: num_batches_tracked must be one number on {x.device}, but has {batches.numel()} on {batches.device}"
        )
    channels.check_forward(OP, given)
    checks.running_statistics(OP, given.running_mean, given.running_var, training)


def _is_misshapen(parameter: Tensor | None, x: Tensor) -> bool:
    return parameter is not None and parameter.dim() != 1 and parameter.numel() == x.shape[1]


def _plan(
    options: Options,
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, num_batches_tracked: Tensor | None,
) -> Run:  # fmt: skip
    training, momentum, eps, name, negative_slope, ranks = options
    checks.tensors(
        OP, x, residual=residual, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    activation = checks.activation(OP, name, negative_slope)
    cumulative = momentum is None and num_batches_tracked is not None
    given = ChannelOperands(
        x, residual, weight, bias, running_mean, running_var, num_batches_tracked if cumulative else None
    )
    bare = activation.name is None and residual is None
    path, backend, _ = dispatch.route(OP, *given, collective=ranks is not None, pointwise=not training, bare=bare)
    if path is Path.TORCH and (ranks is None or x.is_meta):
        return _counting(_by_torch(options, activation), cumulative)
    if x.dim() < 2:
        raise (IndexError if training else RuntimeError)(
            f"{OP}: input must have at least 2 dimensions, but got {x.dim()}"
        )
    if _is_misshapen(weight, x) or _is_misshapen(bias, x):  # torch counts a parameter's elements, and ignores its shape
        return lambda x, residual, weight, bias, *buffers: batch_norm(
            options, x, residual, *(p.flatten() if _is_misshapen(p, x) else p for p in (weight, bias)), *buffers
        )
    spec = ChannelSpec(
        op=OP,
        groups=0,
        eps=checks.epsilon(OP, eps),
        activation=activation.name,
        negative_slope=activation.negative_slope,
        out_dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype),
        backend=backend,
        frozen=not training,
        momentum=0.0 if cumulative else checks.number(OP, "momentum", momentum),
        ranks=ranks,
    )
    _check(options, given)
    if channels.gains_from_a_copy(path, given, 0):
        return lambda x, *others: batch_norm(options, x.clone(), *others)
    plan = channels.OPERATION.plan if ranks is None else synchronised.plan
    if ranks is None and path in (Path.INLINED, Path.REFERENCE):
        run = _in_plain_torch(path, spec)
    elif not training or running_mean is None:
        run = plan(path, given, spec)
    elif path is not Path.KERNELS or not _kernels_can_update(given._replace(batches=num_batches_tracked)):
        # Of the two ways to the kernels, only the custom op hands back its statistics.
        run = _updating_afterwards(plan(Path.CUSTOM_OP if path is Path.KERNELS else path, given, spec), spec)
    elif num_batches_tracked is not None and not cumulative and x.numel():
        return plan(path, given._replace(batches=num_batches_tracked), spec._replace(counts=True))
    else:  # every thread reads the count of a cumulative average, so it must go up beforehand
        run = plan(path, given, spec)
    return run if num_batches_tracked is None else _counting(run, cumulative)


def _counting(run: Run, cumulative: bool) -> Run:
    def counted(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, num_batches_tracked: Tensor | None,
    ) -> Sequence[Any]:  # fmt: skip
        if num_batches_tracked is not None:
            num_batches_tracked.add_(1)
        return run(x, residual, weight, bias, running_mean, running_var, num_batches_tracked if cumulative else None)

    return counted


# (options, x, residual, weight, bias, running_mean, running_var, num_batches_tracked) -> y, and a value of no use to
# the caller. The count goes up by one once the call is known to be valid; with no momentum it sets the rate.
batch_norm = planned(_plan, node=OP)

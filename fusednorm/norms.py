"""What the functions and the modules share: route a call, check it, apply the autocast rule, run it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm import routing
from fusednorm.autograd import channels, rows
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import checks, distributed, native, reference


def _autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What torch returns from an op that CUDA autocast runs in float32. The kernel widens as it loads."""
    return accumulator(dtype) if x.is_cuda and torch.is_autocast_enabled("cuda") else dtype


def _require_tensors(op: str, x: object, **optional: object) -> None:
    checks.is_tensor(op, "input", x)
    for name, value in optional.items():
        if value is not None:
            checks.is_tensor(op, name, value)


def row_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    weight_offset: float,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """LayerNorm or RMSNorm, as `op` names it, of x + residual; and that sum."""
    center = op.endswith("layer_norm")
    checks.is_tensor(op, "input", x)
    checks.out_dtype(op, out_dtype)
    backend, as_op = routing.route(x, residual, weight, bias)
    if backend == "torch" or x.is_complex():
        _require_tensors(op, x, residual=residual, weight=weight, bias=bias)
        if distributed.is_dtensor(x):

            def local_norm(shard: Tensor, added: Any, gain: Any, shift: Any) -> tuple[Tensor, Tensor]:
                return row_norm(op, shard, added, normalized_shape, gain, shift, eps, weight_offset, out_dtype)

            return distributed.on_local_rows(local_norm, len(normalized_shape), x, residual, weight, bias)
        total = x if residual is None else x + residual
        return native.row_norm(total, normalized_shape, weight, bias, eps, center, weight_offset, out_dtype), total
    shape, dtype = checks.trailing_shape(op, x, normalized_shape), x.dtype
    checks.operands(op, x, shape, weight=weight, bias=bias)
    if residual is not None:
        checks.operands(op, x, x.shape, residual=residual)
        dtype = torch.promote_types(dtype, residual.dtype)
    eps = torch.finfo(accumulator(dtype)).eps if eps is None and not center else checks.epsilon(op, eps)
    weight_offset = checks.number(op, "weight_offset", weight_offset)
    if out_dtype is None:
        out_dtype = _autocast_dtype(x, dtype) if center or routing.CUDA_AUTOCASTS_RMS_NORM else dtype
    if backend == "reference" or not x.numel():
        total = x if residual is None else (x + residual).contiguous()
        return reference.row_norm(total, weight, bias, len(shape), eps, center, weight_offset).to(out_dtype), total
    settings = (len(shape), eps, center, weight_offset, out_dtype, backend)
    return rows.row_norm(as_op, x, residual, weight, bias, settings)


def _flat(parameter: Tensor | None, channels: int) -> Tensor | None:
    # torch's batch_norm counts a parameter's elements and ignores its shape.
    if parameter is not None and parameter.dim() != 1 and parameter.numel() == channels:
        return parameter.reshape(channels)
    return parameter


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
    counter: Tensor | None = None,
    ranks: str | None = None,
) -> Tensor:
    """`counter` goes up by one once the call is known to be valid; with no momentum it sets the rate."""
    op, running = "batch_norm", (running_mean, running_var)
    checks.is_tensor(op, "input", x)
    checks.activation(op, activation)
    route = routing.route(x, weight, bias, running_mean, running_var, residual)
    batches = counter if momentum is None else None
    if route[0] == "torch":
        _require_tensors(
            op, x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var, residual=residual
        )
        if ranks is None or x.is_meta:
            if counter is not None:
                counter.add_(1)
            rate: Any = momentum if batches is None else 1 / float(batches)
            return native.batch_norm(x, running, weight, bias, training, rate, eps, activation, residual)
        route = routing.REFERENCE
    if x.dim() < 2:
        error = IndexError if training else RuntimeError
        raise error(f"{op}: input must have at least 2 dimensions, but got {x.dim()}")
    features, eps = x.shape[1], checks.epsilon(op, eps)
    if training and ranks is None:
        checks.several_values(op, x, features)
    if training and eps == 0:
        raise ValueError(f"{op}: eps must be positive during training, but got {eps}")
    if batches is None:
        momentum = checks.number(op, "momentum", momentum)
    elif batches.device != x.device:
        raise RuntimeError(f"{op}: num_batches_tracked is on {batches.device}, but input is on {x.device}")
    weight, bias = _flat(weight, features), _flat(bias, features)
    checks.operands(op, x, (features,), weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if residual is not None:
        checks.operands(op, x, x.shape, residual=residual)
    checks.running_statistics(running_mean, running_var, training)
    if counter is not None:
        counter.add_(1)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    # A rank with an empty batch still takes part in the collectives.
    if route[0] != "reference" and (x.numel() or ranks is not None):
        return channels.channel_norm(
            route, x, weight, bias, residual, 0, eps, activation, dtype, running, not training, momentum, batches, ranks
        )
    frozen: Any = None if training else running
    batch = reference.standardize_channels(x, 0, eps, frozen, ranks)
    if training and running_mean is not None and running_var is not None:
        reference.update_running(batch, running_mean, running_var, momentum, batches, routing.transforms_active())
    return reference.ACTIVATE[activation](reference.channel_affine(batch.xhat, weight, bias, residual)).to(dtype)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str | None
) -> Tensor:
    op = "group_norm"
    checks.is_tensor(op, "input", x)
    checks.activation(op, activation)
    route = routing.route(x, weight, bias)
    if route[0] == "torch":
        _require_tensors(op, x, weight=weight, bias=bias)
        return native.group_norm(x, groups, weight, bias, eps, activation)
    checks.groups(x, groups)
    checks.operands(op, x, (x.shape[1],), weight=weight, bias=bias)
    eps, dtype = checks.epsilon(op, eps), _autocast_dtype(x, x.dtype)
    if route[0] == "reference" or not x.numel():
        xhat = reference.standardize_channels(x, groups, eps, None, None).xhat
        return reference.ACTIVATE[activation](reference.channel_affine(xhat, weight, bias, None)).to(dtype)
    # Like torch, keep channels_last and make every other layout contiguous.
    if not (x.is_contiguous() or (x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous())):
        x = x.contiguous()
    return channels.channel_norm(route, x, weight, bias, None, int(groups), eps, activation, dtype)

"""BatchNorm and GroupNorm, with an optional residual and activation.

An op that mutates cannot have a derivative. So `statistics` updates the buffers and has none,
and the backward of `normalize` carries the terms that come through the statistics.
"""

from typing import Any

import torch
from torch import Tensor

from fusednorm import distributed, kernels, reference, routing
from fusednorm.autograd import given, gradient_dtypes, restored
from fusednorm.kernels import HI, M2, ChannelNorm, Report
from fusednorm.layout import accumulator, densified, laid_out_like, new_like, norm_view, packed

NO_REPORT = Report()


def _new_stats(x: Tensor, groups: int) -> Tensor:
    return x.new_empty(4, x.shape[0] * groups if groups else x.shape[1], dtype=accumulator(x.dtype))


def _statistics(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float | None,
    batches: Tensor | None,
    groups: int,
    ranks: str | None,
    backend: str,
) -> Tensor:
    x, primitives = densified(x), kernels.load(backend)
    view = norm_view(x.shape, x.stride(), groups)
    states = primitives.moments(x, view)
    if ranks is not None:
        states = distributed.gather_states(primitives.merge(states, 1, NO_REPORT), ranks)
    if running_mean is None or running_var is None:
        return primitives.merge(states, view.pool, NO_REPORT)
    mean, var = running_mean.contiguous(), running_var.contiguous()
    stats = primitives.merge(states, 1, Report(mean, var, 1.0, False, momentum, batches))
    if mean is not running_mean or var is not running_var:
        running_mean.copy_(mean)
        running_var.copy_(var)
    return stats


def _untracked_statistics(x: Tensor, groups: int, ranks: str | None, backend: str) -> Tensor:
    return _statistics(x, None, None, None, None, groups, ranks, backend)


def _describe(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    stats: Tensor,
    groups: int,
    eps: float,
    activation: str | None,
) -> ChannelNorm:
    x = densified(x)
    view, residual = norm_view(x.shape, x.stride(), groups), None if residual is None else laid_out_like(residual, x)
    return ChannelNorm(x, view, stats, eps, packed(weight), packed(bias), residual, activation)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    stats: Tensor,
    groups: int,
    eps: float,
    activation: str | None,
    frozen: bool,
    ranks: str | None,
    backend: str,
    out_dtype: torch.dtype,
) -> Tensor:
    return _normalize((x, weight, bias, residual, stats, groups, eps, activation), backend, out_dtype, None)


def _normalize(
    operands: tuple[Any, ...], backend: str, out_dtype: torch.dtype, running: tuple[Tensor, Tensor] | None
) -> Tensor:
    norm = _describe(*operands)
    y = new_like(norm.x, out_dtype)
    kernels.load(backend).normalize(norm, y, running)
    return y


def _gradients(x: Tensor, dtypes: Any) -> tuple[Tensor | None, ...]:
    dx, dweight, dbias, dresidual = dtypes
    channels = x.shape[1]
    return (
        dx and torch.empty_like(x),
        dweight and x.new_empty(channels, dtype=dweight),
        dbias and x.new_empty(channels, dtype=dbias),
        dresidual and new_like(x, dresidual),
    )


def _run_backward(saved: Any, dy: Tensor, settings: Any, dtypes: Any) -> tuple[Tensor | None, ...]:
    activation, frozen, ranks, backend = settings[2:]
    norm, primitives = _describe(*saved, *settings[:3]), kernels.load(backend)
    dy = laid_out_like(dy, norm.x)
    dx, dweight, dbias, dresidual = gradients = _gradients(norm.x, dtypes)
    sums = None
    if not frozen or any(dtypes[1:]):
        sums = primitives.grad_sums(norm, dy, dresidual, dweight, dbias)
    if dx is not None:
        if ranks is not None and sums is not None:
            distributed.sum_in_place(sums, ranks)
        # dresidual is dy behind the activation. Reading it saves a pass, but only if it was not rounded.
        if dresidual is not None and dresidual.dtype in (norm.stats.dtype, activation == "relu" and dy.dtype):
            norm, dy = norm._replace(residual=None, activation=None), dresidual
        primitives.grad_input(norm, dy, None if frozen else sums, dx)
    return gradients


def _backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    stats: Tensor,
    dy: Tensor,
    groups: int,
    eps: float,
    activation: str | None,
    frozen: bool,
    ranks: str | None,
    backend: str,
    dx_dtype: torch.dtype | None,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
    dresidual_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradients that have a dtype."""
    settings = (groups, eps, activation, frozen, ranks, backend)
    dtypes = (dx_dtype, dweight_dtype, dbias_dtype, dresidual_dtype)
    return given(_run_backward((x, weight, bias, residual, stats), dy, settings, dtypes))


_statistics_op = torch.library.custom_op(
    "fusednorm::channel_statistics", _statistics, mutates_args=("running_mean", "running_var")
)
# Inductor fails on a mutating op that is given nothing to mutate.
_untracked_op = torch.library.custom_op("fusednorm::untracked_statistics", _untracked_statistics, mutates_args=())
_forward_op = torch.library.custom_op("fusednorm::channel_norm", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fusednorm::channel_norm_backward", _backward, mutates_args=())
_statistics_op.register_fake(lambda x, *rest: _new_stats(x, rest[4]))
_untracked_op.register_fake(lambda x, groups, *rest: _new_stats(x, groups))
_forward_op.register_fake(lambda x, *rest: torch.empty_like(x, dtype=rest[-1]))
_backward_op.register_fake(lambda x, *rest: given(_gradients(x, rest[-4:])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, residual, stats = inputs[:5]
    ctx.settings = inputs[5:11], gradient_dtypes(x, weight, bias, residual), len(inputs)
    if inputs[7] is None:  # only an activation's slope depends on these
        bias = residual = None
    ctx.save_for_backward(x, weight, bias, residual, stats)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, residual, stats = saved = ctx.saved_tensors
    settings, dtypes, inputs = ctx.settings
    groups, eps, activation, frozen, ranks, _ = settings
    path = routing.route_backward(dy)
    gradients: tuple[Tensor | None, ...]
    if path == "reference":
        standardized = reference.standardize_channels(x, groups, eps, (stats[HI], stats[M2]) if frozen else None, ranks)
        results = reference.channel_norm_backward(standardized, weight, bias, residual, activation, dy)
        gradients = tuple(dtype and result for dtype, result in zip(dtypes, results, strict=True))
    else:
        written = dtypes if activation else (*dtypes[:3], None)
        if not any(written):
            gradients = (None,) * 4
        elif path == "op":
            gradients = restored(_backward_op(*saved, dy, *settings, *written), written)
        else:
            gradients = _run_backward(saved, dy, settings, written)
        if not activation and dtypes[3]:
            gradients = (*gradients[:3], dy)
    return gradients + (None,) * (inputs - 4)


_forward_op.register_autograd(_differentiate, setup_context=_save)


class FusedChannelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = _normalize(inputs[:8], *inputs[10:])
        _save(ctx, inputs, y)
        return y

    backward = staticmethod(_differentiate)


_apply = routing.direct_apply(FusedChannelNorm)


def channel_norm(
    route: tuple[str, bool],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    activation: str | None,
    out_dtype: torch.dtype,
    running: tuple[Any, Any] = (None, None),
    frozen: bool = False,
    momentum: float | None = None,
    batches: Tensor | None = None,
    ranks: str | None = None,
) -> Tensor:
    """Normalise by `running` if `frozen`; else by x's own statistics, which are blended into `running`."""
    backend, as_op = route
    if as_op:
        if frozen:
            mean, var = (buffer.to(accumulator(x.dtype)) for buffer in running)
            stats = torch.stack([torch.ones_like(mean), mean, torch.zeros_like(mean), var])
        elif running[0] is None:
            stats = _untracked_op(x.detach(), groups, ranks, backend)
        else:
            stats = _statistics_op(x.detach(), *running, momentum, batches, groups, ranks, backend)
        return _forward_op(x, weight, bias, residual, stats, groups, eps, activation, frozen, ranks, backend, out_dtype)
    x, snapshot = densified(x), None
    if frozen:
        # The kernel copies the buffers into `stats`, so a later update cannot change this backward.
        stats, snapshot = _new_stats(x, 0), (running[0].contiguous(), running[1].contiguous())
    else:
        stats = _statistics(x, *running, momentum, batches, groups, ranks, backend)
    operands = (x, weight, bias, residual, stats, groups, eps, activation)
    if routing.wants_grad(x, weight, bias, residual):
        return _apply(*operands, frozen, ranks, backend, out_dtype, snapshot)
    return _normalize(operands, backend, out_dtype, snapshot)

"""BatchNorm and GroupNorm, with an optional residual and activation.

An op that mutates cannot have a derivative. So `channel_statistics` updates the buffers and has none,
and the backward of `channel_norm` carries the terms that come through the statistics.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import kernels, routing
from fusednorm.autograd import given, gradient_dtypes, restored
from fusednorm.kernels import HI, M2, NO_REPORT, ChannelNorm, Report
from fusednorm.kernels.layout import accumulator, densified, laid_out_like, new_like, norm_view, packed
from fusednorm.ops import distributed, reference


class Settings(NamedTuple):
    groups: int  # 0 for BatchNorm
    eps: float
    activation: str | None
    frozen: bool
    ranks: str | None
    backend: str


def _new_stats(x: Tensor, groups: int) -> Tensor:
    return x.new_empty(4, x.shape[0] * groups if groups else x.shape[1], dtype=accumulator(x.dtype))


def _report(mean: Tensor | None, var: Tensor | None, momentum: float | None, batches: Tensor | None) -> Report:
    if mean is None or var is None:
        return NO_REPORT
    return Report(mean.contiguous(), var.contiguous(), 1.0, False, momentum, batches)


def _write_back(report: Report, mean: Any, var: Any) -> None:
    """Strided buffers were updated through copies."""
    if report.mean is not mean or report.spread is not var:
        mean.copy_(report.mean)
        var.copy_(report.spread)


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
    view, report = norm_view(x.shape, x.stride(), groups), _report(running_mean, running_var, momentum, batches)
    if ranks is None:
        stats = primitives.moments(x, view, report)
    else:
        stats = primitives.merge(distributed.gather_states(primitives.moments(x, view, NO_REPORT), ranks), report)
    _write_back(report, running_mean, running_var)
    return stats


def _untracked_statistics(x: Tensor, groups: int, ranks: str | None, backend: str) -> Tensor:
    return _statistics(x, None, None, None, None, groups, ranks, backend)


def _describe(operands: tuple[Any, ...], settings: Settings) -> ChannelNorm:
    x, weight, bias, residual, stats = operands
    x, (weight, bias) = densified(x), packed(weight, bias)
    view = norm_view(x.shape, x.stride(), settings.groups)
    residual = None if residual is None else laid_out_like(residual, x)
    return ChannelNorm(x, view, stats, settings.eps, weight, bias, residual, settings.activation)


def _run_forward(
    operands: tuple[Any, ...],
    settings: Settings,
    out_dtype: torch.dtype,
    report: Report | None = None,
    running: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    norm = _describe(operands, settings)
    y = new_like(norm.x, out_dtype)
    kernels.load(settings.backend).channels_forward(norm, y, report, running)
    return y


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
    settings = Settings(groups, eps, activation, frozen, ranks, backend)
    return _run_forward((x, weight, bias, residual, stats), settings, out_dtype)


def _gradients(x: Tensor, dtypes: Any) -> tuple[Tensor | None, ...]:
    dx, dweight, dbias, dresidual = dtypes
    channels = x.shape[1]
    return (
        dx and torch.empty_like(x),
        dweight and x.new_empty(channels, dtype=dweight),
        dbias and x.new_empty(channels, dtype=dbias),
        dresidual and new_like(x, dresidual),
    )


def _run_backward(saved: Any, dy: Tensor, settings: Settings, dtypes: Any) -> tuple[Tensor | None, ...]:
    norm = _describe(saved, settings)
    gradients = _gradients(norm.x, dtypes)
    sum_over_ranks = None if settings.ranks is None else partial(distributed.sum_in_place, ranks=settings.ranks)
    primitives = kernels.load(settings.backend)
    primitives.channels_backward(norm, laid_out_like(dy, norm.x), gradients, settings.frozen, sum_over_ranks)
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
    settings = Settings(groups, eps, activation, frozen, ranks, backend)
    dtypes = (dx_dtype, dweight_dtype, dbias_dtype, dresidual_dtype)
    return given(_run_backward((x, weight, bias, residual, stats), dy, settings, dtypes))


_statistics_op = torch.library.custom_op(
    "fusednorm::channel_statistics", _statistics, mutates_args=("running_mean", "running_var")
)
# Inductor fails on a mutating op that is given nothing to mutate.
_untracked_op = torch.library.custom_op("fusednorm::untracked_statistics", _untracked_statistics, mutates_args=())
_forward_op = torch.library.custom_op("fusednorm::channel_norm", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fusednorm::channel_norm_backward", _backward, mutates_args=())
_statistics_op.register_fake(lambda x, mean, var, momentum, batches, groups, *rest: _new_stats(x, groups))
_untracked_op.register_fake(lambda x, groups, *rest: _new_stats(x, groups))
_forward_op.register_fake(lambda x, *rest: torch.empty_like(x, dtype=rest[-1]))
_backward_op.register_fake(lambda x, *rest: given(_gradients(x, rest[-4:])))


def _save(ctx: Any, operands: tuple[Any, ...], settings: Settings) -> None:
    x, weight, bias, residual, stats = operands
    ctx.settings = settings, gradient_dtypes((x, weight, bias, residual))
    if settings.activation is None:  # only an activation's slope depends on these
        bias = residual = None
    ctx.save_for_backward(x, weight, bias, residual, stats)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias and residual."""
    x, weight, bias, residual, stats = saved = ctx.saved_tensors
    settings, dtypes = ctx.settings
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
    return gradients


_forward_op.register_autograd(
    lambda ctx, dy: _differentiate(ctx, dy) + (None,) * 8,
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[:5], Settings(*inputs[5:11])),
)


class FusedChannelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, call: tuple[Any, ...]) -> Tensor:
        """`call` holds `_run_forward`'s arguments; the rest repeat the tensors that autograd must see."""
        _save(ctx, call[0], call[1])
        return _run_forward(*call)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, dy), None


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
    settings = Settings(groups, eps, activation, frozen, ranks, backend)
    if as_op:
        if frozen:
            mean, var = (buffer.to(accumulator(x.dtype)) for buffer in running)
            stats = torch.stack([torch.ones_like(mean), mean, torch.zeros_like(mean), var])
        elif running[0] is None:
            stats = _untracked_op(x.detach(), groups, ranks, backend)
        else:
            stats = _statistics_op(x.detach(), *running, momentum, batches, groups, ranks, backend)
        return _forward_op(x, weight, bias, residual, stats, *settings, out_dtype)
    x, report, snapshot = densified(x), None, None
    if frozen:
        # The kernel copies the buffers into `stats`, so a later update cannot change this backward.
        stats, snapshot = _new_stats(x, 0), (running[0].contiguous(), running[1].contiguous())
    elif ranks is None:
        stats, report = _new_stats(x, groups), _report(*running, momentum, batches)
    else:
        stats = _statistics(x, *running, momentum, batches, groups, ranks, backend)
    call = ((x, weight, bias, residual, stats), settings, out_dtype, report, snapshot)
    y = (
        _apply(x, weight, bias, residual, call)
        if routing.wants_grad(x, weight, bias, residual)
        else _run_forward(*call)
    )
    if report is not None:
        _write_back(report, *running)
    return y

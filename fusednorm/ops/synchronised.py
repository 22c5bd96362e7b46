"""BatchNorm over the batches of several ranks.

Every path makes the same two collectives: forward gathers the states, and backward adds up the sums. They stand
between pure passes, because a compiler would reorder an op that hid one, and ranks would then disagree on the order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.kernels.contracts import (
    ChannelBackwardOperands,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    MomentTensors,
    Source,
)
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import channels, checks, dispatch, distributed, rank_maths
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.channels import ANY_LAYOUT, ChannelSpec, Wanted
from fusednorm.ops.define import Binding, Operation, Pass, only_wanted
from fusednorm.ops.dispatch import Path


class _Input(NamedTuple):
    x: Tensor


class _Result(NamedTuple):
    values: Tensor


class _Gathered(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    states: Tensor  # [ranks, planes, channels]


class _Summed(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    dy: Tensor
    sums: Tensor  # over all ranks


def _layout(x: Tensor, spec: ChannelSpec) -> tuple[Any, dict[str, Any]]:
    strides = torch.empty_like(x, device="meta").stride()
    return channels.norm_of(x, strides, spec), dict.fromkeys(("x", "residual", "dy"), strides)


def _allocate_state(given: _Input, spec: ChannelSpec) -> _Result:
    checks.operands(spec.op, given.x, ())
    return _Result(given.x.new_empty(channels.stats_shape(given.x, 0), dtype=accumulator(given.x.dtype)))


def _bind_state(given: _Input, result: _Result, spec: ChannelSpec) -> Binding:
    norm, strides = _layout(given.x, spec._replace(counts=False))
    tensors = MomentTensors(given.x, None, None, None, result.values)
    measure = kernels.load(spec.backend).moments(norm.view, norm.report, tensors)
    return Binding(lambda x, state: measure(x, None, None, None, state), strides)


def _allocate_forward(given: _Gathered, spec: ChannelSpec) -> ChannelResults:
    return channels.allocate_forward(ChannelOperands(*given[:-1]), spec)


def _bind_forward(given: _Gathered, results: ChannelResults, spec: ChannelSpec) -> Binding:
    (norm, strides), backend = _layout(given.x, spec), kernels.load(spec.backend)
    tensors = MomentTensors(given.states, given.batches, given.running_mean, given.running_var, results.stats)
    merge, plain = backend.merge(norm.report, tensors), ChannelOperands(*given[:4])
    normalize = backend.channels_forward(norm._replace(source=Source.STATS, counts=False), plain, results)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
        running_var: Tensor | None, batches: Tensor | None, states: Tensor, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        merge(states, batches, running_mean, running_var, stats)
        normalize(x, residual, weight, bias, None, None, None, y, stats)

    return Binding(launch, strides)


def _allocate_sums(given: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelSums:
    _, *others = channels.allocate_backward(given, spec, Wanted(None, *wanted[1:]))
    return ChannelSums(given.stats.new_empty(2, given.x.shape[1]), *others)


def _bind_sums(given: ChannelBackwardOperands, results: ChannelSums, spec: ChannelSpec, wanted: Wanted) -> Binding:
    norm, strides = _layout(given.x, spec)
    return Binding(kernels.load(spec.backend).channel_sums(norm, given, results), strides)


def _allocate_dx(given: _Summed, spec: ChannelSpec, wanted: Wanted) -> _Result:
    channels.check_backward(ChannelBackwardOperands(*given[:-1]), spec)
    return _Result(torch.empty_like(given.x, dtype=wanted.dx_dtype))


def _bind_dx(given: _Summed, result: _Result, spec: ChannelSpec, wanted: Wanted) -> Binding:
    (norm, strides), operands = _layout(given.x, spec), ChannelBackwardOperands(*given[:-1])
    return Binding(kernels.load(spec.backend).channel_dx(norm, operands, given.sums, result.values), strides)


_STATE = Pass("rank_state", _Input, _Result, [ChannelSpec], _allocate_state, _bind_state, ANY_LAYOUT)
_FORWARD = Pass("rank_norm", _Gathered, ChannelResults, [ChannelSpec], _allocate_forward, _bind_forward, ANY_LAYOUT)
_OPTIONS = [ChannelSpec, Wanted]
_SUMS = Pass(
    "rank_sums_backward", ChannelBackwardOperands, ChannelSums, _OPTIONS, _allocate_sums, _bind_sums, ANY_LAYOUT
)
_DX = Pass("rank_dx_backward", _Summed, _Result, _OPTIONS, _allocate_dx, _bind_dx, ANY_LAYOUT)


def _plan_gradients(path: Path, given: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> Run:
    add_up, ranks = _SUMS.plan(path, given, spec, wanted), str(spec.ranks)
    if wanted.dx_dtype is None:
        return lambda *operands: (None, *add_up(*operands)[1:])
    differentiate = _DX.plan(path, _Summed(*given, given.stats.new_empty(2, given.x.shape[1])), spec, wanted)

    def run(*operands: Any) -> Sequence[Tensor | None]:
        sums, *others = add_up(*operands)
        return *differentiate(*operands, compat.all_reduced(sums, ranks)), *others

    return run


def _plan_backward(
    options: tuple[ChannelSpec, Wanted],
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor | None,
) -> Run:  # fmt: skip
    spec, wanted = options
    if dy is None:  # the other ranks may have one, and wait for this rank's sums
        return lambda x, *others: _backward(options, x, *others[:-1], torch.zeros_like(x, dtype=spec.out_dtype))
    given = ChannelBackwardOperands(x, residual, weight, bias, stats, dy)
    path = dispatch.route_backward(spec.op, spec.backend, *given).path
    if path is Path.REFERENCE:
        channels.check_backward(given, spec)
        return lambda *operands: only_wanted(wanted, rank_maths.gradients(spec, wanted.dx_dtype is not None, *operands))
    return channels.plan_gradients(wanted, spec.activation, lambda some: _plan_gradients(path, given, spec, some))


_backward = planned(_plan_backward)
_OPERATION = Operation("FusedSyncBatchNorm", _FORWARD, channels.saving_of, _backward, differentiable=4)


def plan(path: Path, given: ChannelOperands, spec: ChannelSpec) -> Run:
    """As `channels.OPERATION.plan` does. In plain torch, it leaves the running statistics to the caller."""
    x, ranks = given.x, str(spec.ranks)

    def in_plain_torch(x: Tensor, residual: Any, weight: Any, bias: Any, *_: Any) -> Sequence[Tensor]:
        stats = rank_maths.merged(distributed.gather_states(rank_maths.local_state(x, spec.eps), ranks), spec.eps)
        return rank_maths.Normalized.apply(x, residual, weight, bias, stats, spec), stats

    if path not in (Path.KERNELS, Path.CUSTOM_OP):
        return in_plain_torch
    measure = _STATE.plan(path, _Input(x), spec)
    states = x.new_empty(distributed.size(ranks), *channels.stats_shape(x, 0), dtype=accumulator(x.dtype))
    normalize = _OPERATION.plan(path, _Gathered(*given, states), spec)
    return lambda x, *others: normalize(x, *others, distributed.gather_states(measure(x.detach())[0], ranks))

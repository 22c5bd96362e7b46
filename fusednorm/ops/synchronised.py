"""BatchNorm over the batches of several ranks.

Every path makes the same two collectives: forward gathers the states, and backward adds up the sums. They stand
between pure passes, because a compiler would reorder an op that hid one, and ranks would then disagree on the order.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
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
from fusednorm.kernels.layout import accumulator, norm_view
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


def _layout(x: Tensor, spec: ChannelSpec) -> tuple[Any, Any, dict[str, Any]]:
    strides = channels.new_like_input(x, spec, x.dtype).stride()
    return channels.norm_of(spec), norm_view(x.shape, strides, 0), dict.fromkeys(("x", "residual", "dy"), strides)


def _allocate_state(given: _Input, spec: ChannelSpec) -> _Result:
    checks.operands(spec.op, given.x, ())
    return _Result(given.x.new_empty(channels.stats_shape(given.x, spec), dtype=accumulator(given.x.dtype)))


def _bind_state(given: _Input, result: _Result, spec: ChannelSpec) -> Binding:
    norm, view, strides = _layout(given.x, spec._replace(counts=False))
    tensors = MomentTensors(given.x, None, None, None, result.values)
    measure = kernels.load(spec.backend).moments(norm.report, tensors)
    return Binding(lambda x, state: measure(view, x, None, None, None, state), strides)


def _allocate_forward(given: _Gathered, spec: ChannelSpec) -> ChannelResults:
    return channels.allocate_forward(ChannelOperands(*given[:-1]), spec)


def _bind_forward(given: _Gathered, results: ChannelResults, spec: ChannelSpec) -> Binding:
    (norm, view, strides), backend = _layout(given.x, spec), kernels.load(spec.backend)
    tensors = MomentTensors(given.states, given.batches, given.running_mean, given.running_var, results.stats)
    merge, plain = backend.merge(norm.report, tensors), ChannelOperands(*given[:4])
    normalize = backend.channels_forward(norm._replace(source=Source.STATS, counts=False), plain, results)

    def launch(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
        running_var: Tensor | None, batches: Tensor | None, states: Tensor, y: Tensor, stats: Tensor,
    ) -> None:  # fmt: skip
        merge((len(states), view.channels), states, batches, running_mean, running_var, stats)
        normalize(view, x, residual, weight, bias, None, None, None, y, stats)

    return Binding(launch, strides)


def _allocate_sums(given: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelSums:
    _, *others = channels.allocate_backward(given, spec, Wanted(None, *wanted[1:]))
    return ChannelSums(given.stats.new_empty(2, given.x.shape[1]), *others)


def _bind_sums(given: ChannelBackwardOperands, results: ChannelSums, spec: ChannelSpec, wanted: Wanted) -> Binding:
    norm, view, strides = _layout(given.x, spec)
    return Binding(partial(kernels.load(spec.backend).channel_sums(norm, given, results), view), strides)


def _allocate_dx(given: _Summed, spec: ChannelSpec, wanted: Wanted) -> _Result:
    channels.check_backward(ChannelBackwardOperands(*given[:-1]), spec)
    return _Result(torch.empty_like(given.x, dtype=wanted.dx_dtype))


def _bind_dx(given: _Summed, result: _Result, spec: ChannelSpec, wanted: Wanted) -> Binding:
    (norm, view, strides), operands = _layout(given.x, spec), ChannelBackwardOperands(*given[:-1])
    return Binding(
        partial(kernels.load(spec.backend).channel_dx(norm, operands, given.sums, result.values), view), strides
    )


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
        return lambda given: (None, *add_up(given)[1:])
    differentiate = _DX.plan(path, _Summed(*given, given.stats.new_empty(2, given.x.shape[1])), spec, wanted)

    def run(given: ChannelBackwardOperands) -> Sequence[Tensor | None]:
        sums, *others = add_up(given)
        return *differentiate(_Summed(*given, distributed.all_reduced(sums, ranks))), *others

    return run


def _plan_backward(options: tuple[ChannelSpec, Wanted], given: ChannelBackwardOperands) -> Run:
    spec, wanted = options
    if spec.ranks is None:
        return channels.plan_backward(options, given)
    if given.dy is None:  # the other ranks may have one, and wait for this rank's sums
        return lambda given: _backward(options, given._replace(dy=torch.zeros_like(given.x, dtype=spec.out_dtype)))
    path = dispatch.route_backward(spec.op, spec.backend, given).path
    if path is Path.REFERENCE:
        channels.check_backward(given, spec)
        return lambda given: only_wanted(wanted, rank_maths.gradients(spec, wanted.dx_dtype is not None, given))
    return channels.plan_gradients(wanted, spec.activation, lambda some: _plan_gradients(path, given, spec, some))


_backward = planned(_plan_backward)
_OPERATION = Operation("FusedSyncBatchNorm", _FORWARD, channels.saving_of, _backward, ChannelBackwardOperands, 4)


def _in_plain_torch(spec: ChannelSpec, given: ChannelOperands) -> tuple[Tensor, Tensor]:
    states = distributed.gather_states(rank_maths.local_state(given.x, spec.eps), str(spec.ranks))
    stats = rank_maths.merged(states, spec.eps)
    return rank_maths.Normalized.apply(given.x, given.residual, given.weight, given.bias, stats, spec), stats


def is_rebuilt(given: ChannelOperands) -> bool:
    """With a residual, each block would be rebuilt from the last, and so on down the whole model."""
    return dispatch.is_recomputed_by_a_compiler(given.x) and given.residual is None


def _after_gathering(plan: Callable[..., Run], path: Path, given: ChannelOperands, spec: ChannelSpec) -> Run:
    x, ranks = given.x, spec.ranks
    measure = _STATE.plan(path, _Input(x), spec)
    states = x.new_empty(
        distributed.size(ranks) if ranks else 1, *channels.stats_shape(x, spec), dtype=accumulator(x.dtype)
    )
    normalize = plan(path, _Gathered(*given, states), spec)

    def run(given: ChannelOperands) -> Any:
        (state,) = measure(_Input(given.x.detach()))
        states = distributed.gather_states(state, ranks) if ranks else state[None]
        with compat.recomputed_by_the_partitioner() if is_rebuilt(given) else nullcontext():
            return normalize(_Gathered(*given, states))

    return run


def plan_with_statistics(path: Path, given: ChannelOperands, spec: ChannelSpec) -> Run:
    """Its run gives the result and the statistics, and leaves the running ones to the caller."""
    return (
        _after_gathering(_FORWARD.plan, path, given, spec) if path is Path.CUSTOM_OP else partial(_in_plain_torch, spec)
    )


def plan(path: Path, given: ChannelOperands, spec: ChannelSpec) -> Run:
    if path in (Path.KERNELS, Path.CUSTOM_OP):
        return _after_gathering(_OPERATION.plan, path, given, spec)
    return lambda given: _in_plain_torch(spec, given)[0]

"""BatchNorm over the batches of several ranks.

Every path makes the same two collectives: forward gathers the states, and backward adds up the sums. They stand
between pure passes, because a compiler would reorder an op that hid one, and ranks would then disagree on the order.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import (
    ChannelBackwardOperands,
    ChannelOperands,
    ChannelResults,
    ChannelSums,
    MomentTensors,
    Source,
)
from fusednorm.kernels.layout import accumulator
from fusednorm.ops import channel_autograd, channels, checks, dispatch, distributed, rank_maths
from fusednorm.ops.channel_autograd import ChannelDerivative
from fusednorm.ops.channels import ANY_LAYOUT, ChannelPass, ChannelSpec, Wanted
from fusednorm.ops.custom_ops import CustomOp
from fusednorm.ops.dispatch import Path
from fusednorm.ops.launching import contiguous, examples_of, laid_out, only_wanted, refuse
from fusednorm.ops.positional_plans import Plan


class _Input(NamedTuple):
    x: Tensor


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


def _allocate_state(operands: _Input, spec: ChannelSpec) -> tuple[Tensor]:
    (x,) = operands
    checks.operands(spec.op, x, ())
    return (x.new_empty(channels.stats_shape(x.shape, spec), dtype=accumulator(x.dtype)),)


class _Measure(ChannelPass):
    def __init__(self, operands: _Input, spec: ChannelSpec) -> None:
        (x,) = operands
        checks.operands(spec.op, x, ())
        super().__init__(spec.op, x, spec)
        report = channels.norm_of(spec._replace(counts=False)).report
        state = x.new_empty(0, dtype=self.stats_dtype)
        self.launch = self.backend.moments(report, MomentTensors(x, None, None, None, state))

    def __call__(self, x: Tensor) -> tuple[Tensor]:
        """Returns this rank's state."""
        view, _, strides, stats_shape = self.geometry(x.shape) or refuse(_allocate_state, _Input(x), self.spec)
        with self.scope():
            state = self.empty(stats_shape, (stats_shape[1], 1), self.stats_dtype)
            self.launch(view, laid_out(x, strides), None, None, None, state)
        return (state,)


def _allocate_forward(operands: _Gathered, spec: ChannelSpec) -> ChannelResults:
    return channels.allocate_forward(ChannelOperands(*operands[:-1]), spec)


class _Normalize(ChannelPass):
    def __init__(self, operands: _Gathered, spec: ChannelSpec) -> None:
        x, residual, weight, bias, running_mean, running_var, batches, states = operands
        channels.check_forward(ChannelOperands(*operands[:-1]), spec)
        super().__init__(spec.op, x, spec, weight, bias, running_mean, running_var)
        norm, results = channels.norm_of(spec), ChannelResults(*examples_of(x, (spec.out_dtype, self.stats_dtype)))
        reported = MomentTensors(states, batches, running_mean, running_var, results.stats)
        self.merge, norm = self.backend.merge(norm.report, reported), norm._replace(source=Source.STATS, counts=False)
        self.normalize = self.backend.channels_forward(norm, ChannelOperands(x, residual, weight, bias), results)

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, states: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Returns y and the merged statistics."""
        geometry = self.geometry(x.shape)
        if (
            geometry is None
            or states.shape[1:] != geometry.stats_shape
            or (residual is not None and residual.shape != x.shape)
        ):
            refuse(channels.check_forward, ChannelOperands(x, residual, weight, bias, running_mean), self.spec)
        view, shape, strides, stats_shape = geometry
        with self.scope():
            x, residual = laid_out(x, strides), None if residual is None else laid_out(residual, strides)
            weight, bias, running_mean, running_var = contiguous(weight, bias, running_mean, running_var)
            y = self.empty(shape, strides, self.spec.out_dtype)
            stats = self.empty(stats_shape, (stats_shape[1], 1), self.stats_dtype)
            self.merge((len(states), stats_shape[1]), states.contiguous(), batches, running_mean, running_var, stats)
            self.normalize(view, x, residual, weight, bias, None, None, None, y, stats)
        return y, stats


def _allocate_sums(operands: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> ChannelSums:
    _, *others = channels.allocate_backward(operands, spec, Wanted(None, *wanted[1:]))
    return ChannelSums(operands.stats.new_empty(2, operands.x.shape[1]), *others)


class _AddUp(ChannelPass):
    def __init__(self, operands: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> None:
        channels.check_backward(operands, spec)
        super().__init__(f"{spec.op}_backward", operands.x, spec, operands.weight, operands.bias)
        self.wanted, results = wanted, ChannelSums(*examples_of(operands.x, (self.stats_dtype, *wanted[1:])))
        self.launch = self.backend.channel_sums(channels.norm_of(spec), operands, results)

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Returns this rank's sums, and the gradients of the residual, the weight and the bias."""
        empty, (_, dresidual_dtype, dweight_dtype, dbias_dtype) = self.empty, self.wanted
        with self.scope():
            geometry, x, residual, weight, bias, stats, dy = self.arranged(x, residual, weight, bias, stats, dy)
            view, shape, strides, _ = geometry
            sums = empty((2, shape[1]), (shape[1], 1), self.stats_dtype)
            dresidual = None if dresidual_dtype is None else empty(shape, strides, dresidual_dtype)
            dweight = None if dweight_dtype is None else empty(shape[1:2], (1,), dweight_dtype)
            dbias = None if dbias_dtype is None else empty(shape[1:2], (1,), dbias_dtype)
            self.launch(view, x, residual, weight, bias, stats, dy, sums, dresidual, dweight, dbias)
        return sums, dresidual, dweight, dbias


def _check_summed(operands: _Summed, spec: ChannelSpec) -> None:
    channels.check_backward(ChannelBackwardOperands(*operands[:-1]), spec)
    checks.operands(spec.op, operands.x, (2, operands.x.shape[1]), sums=operands.sums)


def _allocate_dx(operands: _Summed, spec: ChannelSpec, wanted: Wanted) -> tuple[Tensor]:
    _check_summed(operands, spec)
    return (channels.new_like_input(operands.x, spec, wanted.dx_dtype or operands.x.dtype),)


class _Differentiate(ChannelPass):
    def __init__(self, operands: _Summed, spec: ChannelSpec, wanted: Wanted) -> None:
        _check_summed(operands, spec)
        super().__init__(f"{spec.op}_backward", operands.x, spec, operands.weight, operands.bias)
        self.dtype, saved = wanted.dx_dtype or operands.x.dtype, ChannelBackwardOperands(*operands[:-1])
        dx = operands.x.new_empty(0, dtype=self.dtype)
        self.launch = self.backend.channel_dx(channels.norm_of(spec), saved, operands.sums, dx)

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
        sums: Tensor,
    ) -> tuple[Tensor]:  # fmt: skip
        """Returns the gradient of x."""
        if sums.shape != (2, x.shape[1]):
            refuse(_check_summed, _Summed(x, residual, weight, bias, stats, dy, sums), self.spec)
        with self.scope():
            geometry, x, residual, weight, bias, stats, dy = self.arranged(x, residual, weight, bias, stats, dy)
            view, shape, strides, _ = geometry
            dx = self.empty(shape, strides, self.dtype)
            self.launch(view, x, residual, weight, bias, stats, dy, sums.contiguous(), dx)
        return (dx,)


_OPTIONS = [ChannelSpec, Wanted]
_STATE = CustomOp("rank_state", _Input, [ChannelSpec], 1, _allocate_state, _Measure, ANY_LAYOUT)
_FORWARD = CustomOp("rank_norm", _Gathered, [ChannelSpec], 2, _allocate_forward, _Normalize, ANY_LAYOUT)
_SUMS = CustomOp("rank_sums_backward", ChannelBackwardOperands, _OPTIONS, 4, _allocate_sums, _AddUp, ANY_LAYOUT)
_DX = CustomOp("rank_dx_backward", _Summed, _OPTIONS, 1, _allocate_dx, _Differentiate, ANY_LAYOUT)


def _gradients_over_ranks(
    add_up: Plan, differentiate: Plan | None, ranks: str,
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dy: Tensor,
) -> Sequence[Tensor | None]:  # fmt: skip
    sums, dresidual, dweight, dbias = add_up(x, residual, weight, bias, stats, dy)
    if differentiate is None:
        return None, dresidual, dweight, dbias
    (dx,) = differentiate(x, residual, weight, bias, stats, dy, distributed.all_reduced(sums, ranks))
    return dx, dresidual, dweight, dbias


def _plan_gradients(path: Path, operands: ChannelBackwardOperands, spec: ChannelSpec, wanted: Wanted) -> Plan:
    summed = _Summed(*operands, operands.stats.new_empty(2, operands.x.shape[1]))
    differentiate = None if wanted.dx_dtype is None else _DX.plan(path, summed, spec, wanted)
    return partial(_gradients_over_ranks, _SUMS.plan(path, operands, spec, wanted), differentiate, str(spec.ranks))


def _gradients_in_plain_torch(spec: ChannelSpec, wanted: Wanted, *operands: Any) -> Sequence[Tensor | None]:
    gradients = rank_maths.gradients(spec, wanted.dx_dtype is not None, ChannelBackwardOperands(*operands))
    return only_wanted(wanted, gradients)


class _SynchronisedDerivative(ChannelDerivative):
    def plan(self, _: None, operands: ChannelBackwardOperands) -> Plan:
        spec, wanted = self.spec, self.wanted
        if spec.ranks is None:
            return super().plan(None, operands)
        path = dispatch.route_backward(spec.op, spec.backend, operands).path
        if path is Path.REFERENCE:
            channels.check_backward(operands, spec)
            return partial(_gradients_in_plain_torch, spec, wanted)
        return channel_autograd.plan_on_kernels(wanted, spec.activation, partial(_plan_gradients, path, operands, spec))


channel_autograd.register_derivative(_FORWARD, _SynchronisedDerivative)


def _in_plain_torch(
    spec: ChannelSpec, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    states = distributed.gather_states(rank_maths.local_state(x, spec.eps), str(spec.ranks))
    stats = rank_maths.merged(states, spec.eps)
    return rank_maths.Normalized.apply(x, residual, weight, bias, stats, spec), stats


def is_rebuilt(x: Tensor, residual: Tensor | None) -> bool:
    """With a residual, each block would be rebuilt from the last, and so on down the whole model."""
    return dispatch.is_recomputed_by_a_compiler(x) and residual is None


def _after_gathering(
    measure: Plan, normalize: Plan, ranks: str | None,
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *buffers: Tensor | None,
) -> Any:  # fmt: skip
    (state,) = measure(x.detach())
    states = distributed.gather_states(state, ranks) if ranks else state[None]
    with compat.recomputed_by_the_partitioner() if is_rebuilt(x, residual) else nullcontext():
        return normalize(x, residual, weight, bias, *buffers, states)


def _plan_two_passes(plan: Callable[..., Plan], path: Path, operands: ChannelOperands, spec: ChannelSpec) -> Plan:
    x, ranks = operands.x, spec.ranks
    shape = (distributed.size(ranks) if ranks else 1, *channels.stats_shape(x.shape, spec))
    normalize = plan(path, _Gathered(*operands, x.new_empty(shape, dtype=accumulator(x.dtype))), spec)
    return partial(_after_gathering, _STATE.plan(path, _Input(x), spec), normalize, ranks)


def plan_with_statistics(path: Path, operands: ChannelOperands, spec: ChannelSpec) -> Plan:
    """The plan returns y and the statistics, and leaves the running ones to the caller."""
    if path is Path.CUSTOM_OP:
        return _plan_two_passes(_FORWARD.plan, path, operands, spec)
    return partial(_in_plain_torch, spec)


def plan(path: Path, operands: ChannelOperands, spec: ChannelSpec) -> Plan:
    """The plan returns y."""
    if path not in (Path.KERNELS, Path.CUSTOM_OP):
        return partial(channel_autograd.first_result, partial(_in_plain_torch, spec))
    differentiable = partial(channel_autograd.plan_differentiable, _FORWARD, _SynchronisedDerivative)
    return _plan_two_passes(differentiable, path, operands, spec)

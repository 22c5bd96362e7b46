"""BatchNorm over the batches of several ranks.

Every path makes the same two collectives: forward gathers the states, and backward adds up the sums. They stand
between pure passes, because a compiler would reorder an op that hid one, and ranks would then disagree on the order.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelBackwardOperands, ChannelNorm, ChannelOperands
from fusednorm.ops import channel_autograd, dispatch, distributed, rank_maths, rank_passes
from fusednorm.ops.channel_autograd import ChannelDerivative, ChannelPlan
from fusednorm.ops.channels import Wanted
from fusednorm.ops.dispatch import Path
from fusednorm.ops.plans import Detour, Plan
from fusednorm.ops.saving import Gradients, only_wanted


@dataclass
class _GradientsOverRanks(Plan):
    add_up: Plan
    differentiate: Plan | None
    ranks: str

    def __call__(self, operands: ChannelBackwardOperands) -> Gradients:
        sums, dresidual, dweight, dbias = self.add_up(operands)
        if self.differentiate is None:
            return None, dresidual, dweight, dbias
        (dx,) = self.differentiate(rank_passes.Summed(*operands, distributed.all_reduced(sums, self.ranks)))
        return dx, dresidual, dweight, dbias


class _SynchronisedDerivative(ChannelDerivative):
    def plan_on_kernels(self, path: Path, wanted: Wanted) -> Plan:
        if self.norm.ranks is None:
            return super().plan_on_kernels(path, wanted)
        differentiate = None if wanted.dx_dtype is None else rank_passes.DX.plan(path, self.norm, wanted)
        return _GradientsOverRanks(rank_passes.SUMS.plan(path, self.norm, wanted), differentiate, self.norm.ranks)

    def plan_differentiable(self, operands: ChannelBackwardOperands) -> Plan:
        if self.norm.ranks is None:
            return super().plan_differentiable(operands)
        return Detour(_SynchronisedDerivative._over_ranks_in_plain_torch, self)

    def _over_ranks_in_plain_torch(self, operands: ChannelBackwardOperands) -> Gradients:
        return only_wanted(self.wanted, rank_maths.gradients(self.norm, self.wanted.dx_dtype is not None, operands))


channel_autograd.register_derivative(rank_passes.FORWARD, _SynchronisedDerivative)


def _in_plain_torch(norm: ChannelNorm, operands: ChannelOperands) -> tuple[Tensor, Tensor]:
    states = distributed.gather_states(rank_maths.local_state(operands.x, norm.eps), str(norm.ranks))
    stats = rank_maths.merged(states, norm.eps)
    return rank_maths.Normalized.apply(*operands[:4], stats, norm), stats


@dataclass
class _AfterGathering(Plan):
    measure: Plan
    normalize: Plan
    ranks: str | None

    def __call__(self, operands: ChannelOperands) -> Any:
        (state,) = self.measure(rank_passes.Measured(operands.x.detach()))
        states = distributed.gather_states(state, self.ranks) if self.ranks else state[None]
        is_rebuilt = dispatch.is_recomputed_by_a_compiler(operands.x)
        with compat.recomputed_by_the_partitioner() if is_rebuilt else nullcontext():
            return self.normalize(rank_passes.Gathered(*operands, states))


def plan_with_statistics(path: Path, norm: ChannelNorm) -> Plan:
    """The plan returns y and the statistics, and leaves the running ones to the caller."""
    if path is not Path.CUSTOM_OP:
        return Detour(_in_plain_torch, norm)
    return _AfterGathering(rank_passes.STATE.plan(path, norm), rank_passes.FORWARD.plan(path, norm), norm.ranks)


def plan(path: Path, norm: ChannelNorm, operands: ChannelOperands) -> Plan:
    """The plan returns y."""
    if path not in (Path.KERNELS, Path.CUSTOM_OP):
        return ChannelPlan(Detour(_in_plain_torch, norm))
    normalize = channel_autograd.plan(
        path, norm, operands, rank_passes.FORWARD.plan(path, norm), _SynchronisedDerivative
    )
    return _AfterGathering(rank_passes.STATE.plan(path, norm), normalize, norm.ranks)

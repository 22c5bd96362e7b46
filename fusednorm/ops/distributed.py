"""Statistics across ranks, and row norms on the local shard of a DTensor.

A process group goes by its name, `ranks`, since custom ops cannot take the object.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusednorm import compat


def ranks_to_sync(group: Any) -> str | None:
    """The group's name, or None if this process is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = group or dist.group.WORLD
    return group.group_name if dist.get_world_size(group) > 1 else None


def size(ranks: str) -> int:
    return compat.process_group(ranks).size()


def gather_states(state: Tensor, ranks: str) -> Tensor:
    """Every rank's Welford state, [ranks, planes, channels], in rank order: all merge them to the same bits."""
    group = compat.process_group(ranks)
    states = state.new_empty((group.size() * state.shape[0], state.shape[1]))
    # Renamed in torch 2.14, where the old name warns.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(states, state, group=group)
    return states.view(-1, *state.shape)


def sum_in_place(values: Tensor, ranks: str) -> None:
    dist.all_reduce(values, group=compat.process_group(ranks))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, ranks: str) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        sum_in_place(total, ranks)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.ranks = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.ranks), None


def summed(values: Tensor, ranks: str) -> Tensor:
    """The sum over ranks, differentiable to any order."""
    return _Summed.apply(values, ranks)


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and needless if nobody has
    return module is not None and isinstance(x, module.DTensor)


def on_local_rows(
    norm: Callable[..., Sequence[Any]], rank: int, x: Any, residual: Any, weight: Any, bias: Any
) -> tuple[Tensor, Tensor]:
    """Run a row norm over the last `rank` dimensions; shards of the others stay where they are."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = x.device_mesh
    keeps = [hasattr(placement, "dim") and placement.dim % x.dim() < x.dim() - rank for placement in x.placements]
    placements = [placement if keep else Replicate() for placement, keep in zip(x.placements, keeps, strict=True)]
    # A rank sees only its own rows, so its parameter gradients are partial sums.
    partial = [Partial() if keep else Replicate() for keep in keeps]

    def local(tensor: Any, wanted: list[Any], gradient: list[Any]) -> Tensor | None:
        if tensor is None:
            return None
        if list(tensor.placements) != wanted:
            tensor = tensor.redistribute(mesh, wanted)
        return compat.awaited(tensor.to_local(grad_placements=gradient))

    whole = [Replicate()] * mesh.ndim
    y, total, _ = norm(
        local(x, placements, placements),
        local(residual, placements, placements),
        local(weight, whole, partial),
        local(bias, whole, partial),
    )
    stride = torch.empty(x.shape, device="meta").stride()

    def spread(shard: Tensor) -> Tensor:
        return DTensor.from_local(shard, mesh, placements, shape=x.shape, stride=stride)

    return spread(y), x if residual is None else spread(total)

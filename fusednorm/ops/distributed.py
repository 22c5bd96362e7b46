"""Statistics across ranks, and row norms on the local shard of a DTensor.

A process group goes by a string, `ranks`, since custom ops cannot take the object. It has the size as well as the name,
because a later group may have the same name, and plans and compilers' caches are found by it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import RowNorm, RowOperands


def ranks_to_sync(group: Any) -> str | None:
    """Returns the string for the group, or None if this process is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = group or dist.group.WORLD
    if not torch.compiler.is_dynamo_compiling():
        compat.known_groups[group.group_name] = group
    return f"{group.group_name}/{dist.get_world_size(group)}" if dist.get_world_size(group) > 1 else None


def size(ranks: str) -> int:
    return int(ranks.rpartition("/")[2])


def all_reduced(values: Tensor, ranks: str) -> Tensor:
    return compat.all_reduced(values, ranks.rpartition("/")[0])


def gather_states(state: Tensor, ranks: str) -> Tensor:
    """Every rank's Welford state, [ranks, planes, channels], in rank order: all merge them to the same bits."""
    return compat.all_gathered(state, size(ranks), ranks.rpartition("/")[0]).unflatten(0, (size(ranks), len(state)))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, ranks: str, known: Tensor | None) -> Tensor:
        return all_reduced(values.contiguous(), ranks) if known is None else known.view_as(values).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str, Tensor | None], output: Tensor) -> None:
        ctx.ranks = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return summed(gradient, ctx.ranks), None, None


def summed(values: Tensor, ranks: str, known: Tensor | None = None) -> Tensor:
    """The sum over ranks, differentiable to any order. If it is `known`, only its derivatives take a collective."""
    return _Summed.apply(values, ranks, known)


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and needless if nobody has
    return module is not None and isinstance(x, module.DTensor)


def on_local_rows(run: Callable[[RowNorm, RowOperands], Any], norm: RowNorm, operands: Any) -> Any:
    """Runs a row norm on DTensors. Shards of the dimensions that it does not normalise stay where they are."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    x, residual, weight, bias, _ = operands
    mesh, rank = x.device_mesh, len(norm.normalized_shape)
    keeps = [hasattr(placement, "dim") and placement.dim % x.dim() < x.dim() - rank for placement in x.placements]
    placements = [placement if keep else Replicate() for placement, keep in zip(x.placements, keeps, strict=True)]
    # A rank sees only its own rows, so its parameter gradients are partial sums.
    partial = [Partial() if keep else Replicate() for keep in keeps]

    def local(tensor: Any, wanted: list[Any], gradient: list[Any]) -> Any:
        if tensor is None:
            return None
        if list(tensor.placements) != wanted:
            tensor = tensor.redistribute(mesh, wanted)
        return compat.awaited(tensor.to_local(grad_placements=gradient))

    whole = [Replicate()] * mesh.ndim
    shards = RowOperands(
        x=local(x, placements, placements),
        residual=local(residual, placements, placements),
        weight=local(weight, whole, partial),
        bias=local(bias, whole, partial),
    )
    stride = torch.empty(x.shape, device="meta").stride()

    def spread(shard: Tensor) -> Tensor:
        return DTensor.from_local(shard, mesh, placements, shape=x.shape, stride=stride)

    return spread(run(norm, shards)) if residual is None else tuple(map(spread, run(norm, shards)))

"""Remembers a plan for each kind of call. Every tensor that reaches a kernel passes through here."""

import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.layout import picker
from fusednorm.ops import checks, traced
from fusednorm.ops.dispatch import VARIABLE, choice

# For each planner. Bounded, so that ever-changing sizes do not grow memory.
SHAPES_KEPT = 512
# Of one shape: plans for other dtypes, strides, devices and autocast states.
VARIANTS_KEPT = 16

Run = Callable[..., Sequence[Any]]

# os.environ.get of a name that is not set takes a tenth of a small call.
_environment, _VARIABLE = getattr(os.environ, "_data"), os.environ.encodekey(VARIABLE)  # noqa: B009
_is_dynamo_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_forward_ad_active = compat.forward_ad_active
_forgetters: list[Callable[[], None]] = []


# What picks the operands that are present, and their guard; for each, its place, and the bytes of one element and
# from its first to past its last; and the run. A named tuple would be slower to unpack.
Plan = tuple[Callable[..., Sequence[Tensor]], Callable[..., bool], list[tuple[int, int, int]], Run]


def forget_plans() -> None:
    for forget in _forgetters:
        forget()


def can_be_kept(tensors: Sequence[Tensor], options: Sequence[object]) -> bool:
    if compat.dispatch_modes() or compat.transforms_active() or compat.is_jit_tracing():
        return False
    if torch.compiler.is_compiling() or any(isinstance(option, Tensor) for option in options):
        return False
    return all(isinstance(tensor, Tensor) and compat.with_memory(tensor) is tensor for tensor in tensors)


def planned(
    planner: Callable[..., Run], names: Sequence[str] | None = None, node: str | None = None
) -> Callable[..., Sequence[Any]]:
    """From `planner(options, *operands) -> run`, make `call(options, *operands) -> run(*operands)`.

    Options are a tuple, and operands are tensors or None, which messages call by `names` or as the planner does.
    A plan serves later calls with the same options and the same kind of operands. Only what no such test can
    see is checked again: that each operand still has its memory. With a `node` name, Dynamo keeps a call whole.
    """
    names = names or ["input" if name == "x" else name for name in inspect.signature(planner).parameters][1:]

    @lru_cache(SHAPES_KEPT)
    def plans_for(*key: Hashable) -> list[Plan]:
        return []

    def plan_anew(plans: list[Plan] | None, options: tuple[Any, ...], operands: Sequence[Tensor | None]) -> Run:
        for name, operand in zip(names, operands, strict=True):
            checks.has_memory(name, operand)
        run, present = planner(options, *operands), picker(operands)
        tensors = present(operands)
        if plans is not None and can_be_kept(tensors, options) and (matches := compat.guard_for(tensors))(*tensors):
            extents = [(place, t.itemsize, checks.extent(t)) for place, t in enumerate(operands) if t is not None]
            # One step, so other threads need no lock.
            plans[:] = (present, matches, extents, run), *plans[: VARIANTS_KEPT - 1]
        return run

    def call(options: tuple[Any, ...], *operands: Any) -> Sequence[Any]:
        if _is_dynamo_compiling():
            if node is not None and traced.can_be_whole(operands):
                return traced.as_one_node(node, options, operands)
            return planner(options, *operands)(*operands)
        backend = choice.name or _environment.get(_VARIABLE)
        try:
            plans = plans_for(
                operands[0].shape, options, backend, _is_grad_enabled(), _forward_ad_active(), *map(type, operands)
            )
        except (AttributeError, TypeError, RuntimeError):  # no tensor, symbolic sizes, or a nested tensor
            return plan_anew(None, options, operands)(*operands)
        for present, matches, extents, run in plans:
            if matches(*present(operands)):
                for place, itemsize, extent in extents:
                    tensor = operands[place]
                    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + extent:
                        break
                else:
                    return run(*operands)
        return plan_anew(plans, options, operands)(*operands)

    if node is not None:
        traced.CALLS[node] = call
    _forgetters.append(plans_for.cache_clear)
    return call

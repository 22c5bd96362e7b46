"""Remembers a plan for each kind of call. Every tensor that reaches a kernel passes through here."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import SIZED_BY_THE_INPUT
from fusednorm.kernels.layout import picker
from fusednorm.ops import checks, subclasses, traced
from fusednorm.ops.dispatch import requested_backend

# These bound what each planner keeps, so that ever-changing sizes do not grow memory.
SHAPES_KEPT = 512
VARIANTS_KEPT = 16  # of one shape: for other dtypes, strides, devices and autocast states

_SAVED_OPERANDS = ("x", "residual", "weight", "bias", "gate")

# A run takes the record of operands.
Run = Callable[[Any], Any]
Planner = Callable[[Any, Any], Run]


@dataclass
class Resizable:
    """A run whose plan holds for other leading sizes. `resized` gives None for operands that it does not suit."""

    run: Run
    resized: Callable[[Any], Run | None]

    def __call__(self, given: Any) -> Any:
        return self.run(given)


def wrapped(run: Run, wrap: Callable[[Run], Run]) -> Run:
    """`wrap(run)`, for each size that `run` can take."""
    if not isinstance(run, Resizable):
        return wrap(run)
    return Resizable(wrap(run.run), lambda given: (other := run.resized(given)) and wrap(other))


_is_dynamo_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_forward_ad_active = compat.forward_ad_active
_forgetters: list[Callable[[], None]] = []


def forget_plans() -> None:
    for forget in _forgetters:
        forget()


def can_be_kept(tensors: Sequence[Tensor], call: Sequence[object]) -> bool:
    if compat.dispatch_modes() or compat.transforms_active() or compat.is_jit_tracing():
        return False
    if torch.compiler.is_compiling() or any(isinstance(option, Tensor) for option in call):
        return False
    return all(isinstance(tensor, Tensor) and compat.with_memory(tensor) is tensor for tensor in tensors)


def _new_table() -> Callable[..., list[Any]]:
    """It maps a key to a list of plans, which is only ever replaced in one step, so that threads need no lock."""
    table = lru_cache(SHAPES_KEPT)(lambda *key: [])
    _forgetters.append(table.cache_clear)
    return table


def _extents(given: Any) -> list[tuple[int, int, int]]:
    """For each operand that is present: its place, the bytes of one element, and those from its first to its end."""
    return [(place, t.itemsize, checks.extent(t)) for place, t in enumerate(given) if t is not None]


def _has_inference_tensors(given: Any) -> bool:
    """Autograd cannot save one, but a norm that was written by hand may have saved only what it made from it."""
    tensors = {name: tensor for name, tensor in given._asdict().items() if type(tensor) in compat.PLAIN_TENSORS}
    if not (_is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())):
        return False
    return any(tensor.is_inference() for name, tensor in tensors.items() if name in _SAVED_OPERANDS)


def _saveable(given: Any) -> Any:
    operands = {name: getattr(given, name, None) for name in _SAVED_OPERANDS}
    return given._replace(**{name: t.clone() for name, t in operands.items() if t is not None and t.is_inference()})


def planned(planner: Planner, channel_dim: int | None = None, is_a_node: bool = False) -> Callable[[Any, Any], Any]:
    """From `planner(call, given) -> run`, makes a function of the same arguments that gives `run(given)`.

    A plan serves later calls that are equal and have the same kind of operands. Only what no such test can see is
    checked again: that each operand still has its memory. If the function `is_a_node`, Dynamo keeps its calls whole.
    """
    by_shape, by_kind = _new_table(), _new_table()

    def kin_of(given: Any, kind: Hashable) -> list[Any]:
        shape = given.x.shape
        return by_kind(kind, len(shape) > 1 and channel_dim is not None and shape[channel_dim])

    def plan_anew(call: Any, given: Any, kind: Hashable = None) -> Run:
        if subclasses.are_among(given) and requested_backend() != "torch":
            return partial(subclasses.on_plain_tensors, partial(function, call))
        checks.memory(given)
        if is_a_node and _has_inference_tensors(given):
            return lambda given: function(call, _saveable(given))
        run, present = planner(call, given), picker(given)
        tensors = present(given)
        # A guard fails where one tensor is given twice.
        if kind is None or not can_be_kept(tensors, call) or not (accepts := compat.guard_for(tensors))(*tensors):
            return run
        if isinstance(run, Resizable):
            kin = kin_of(given, kind)
            any_size = present([name in SIZED_BY_THE_INPUT for name in given._fields])
            kin[:] = (present, compat.guard_for(tensors, any_size), run.resized), *kin[: VARIANTS_KEPT - 1]
            run = run.run
        plans = by_shape(given.x.shape, kind)
        plans[:] = (present, accepts, _extents(given), run), *plans[: VARIANTS_KEPT - 1]
        return run

    def plan_resized(given: Any, kind: Hashable) -> Any:
        for present, accepts, resized in kin_of(given, kind):
            if accepts(*(tensors := present(given))) and (run := resized(given)):
                return present, compat.guard_for(tensors), _extents(given), run
        return None

    def function(call: Any, given: Any) -> Any:
        if _is_dynamo_compiling():
            if is_a_node and traced.can_be_whole(given):
                return traced.as_one_node(call, given)
            return planner(call, given)(given)
        kind = (call, requested_backend(), _is_grad_enabled(), _forward_ad_active(), *map(type, given))
        try:
            plans = by_shape(given.x.shape, kind)
        except (AttributeError, TypeError, RuntimeError):  # no tensor, symbolic sizes, or a nested tensor
            return plan_anew(call, given)(given)
        for present, accepts, extents, run in plans:  # noqa: B007
            if accepts(*present(given)):
                break
        else:
            if (plan := plan_resized(given, kind)) is None:
                return plan_anew(call, given, kind)(given)
            _, _, extents, run = plan
            plans[:] = plan, *plans[: VARIANTS_KEPT - 1]
        for place, itemsize, extent in extents:
            tensor = given[place]
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + extent:
                checks.memory(given)
        return run(given)

    return function

"""Finds how a call is to run, and remembers it. Every tensor that reaches a kernel passes through here.

A plan serves a kind of call, whatever its sizes. From that it prepares a call for exact sizes, which one guard finds.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.compat import PLAIN_TENSORS, forward_ad_active
from fusednorm.kernels.layout import picker
from fusednorm.ops import checks, subclasses
from fusednorm.ops.dispatch import requested_backend

# These bound what each cache keeps, so that ever-changing sizes, options or layouts do not grow memory.
KEYS_KEPT = 512
VARIANTS_KEPT = 16  # of one key: for other dtypes, strides, parameters, devices and autocast states
# The guard of a plan leaves the sizes of the operands with these names open. Preparing a call checks them.
_SIZED_BY_THE_INPUT = {"x", "residual", "gate", "stats", "dy", "second_dy", "dtotal", "dspread", "dmean"}
_SAVED_OPERANDS = ("x", "residual", "weight", "bias", "gate")

Options = TypeVar("Options")
Operands = TypeVar("Operands", bound=tuple[Any, ...])
_is_dynamo_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_tables: WeakSet[Any] = WeakSet()


class Plan:
    """It takes a record of operands, and returns the call's results."""

    def __call__(self, operands: Any) -> Any:
        raise NotImplementedError

    def prepare(self, operands: Any) -> "Plan":
        """Returns a plan that serves only operands of just these sizes and strides, and has less left to do."""
        return self


@dataclass
class Detour(Plan, Generic[Options, Operands]):
    """A way that does not lead straight to the kernels: torch's operators, or a step in torch and then another call."""

    function: Callable[[Options, Operands], Any]
    options: Options

    def __call__(self, operands: Operands) -> Any:
        return self.function(self.options, operands)


class _Variant(NamedTuple):
    present: Callable[[Sequence[Any]], Sequence[Tensor]]  # picks the operands that are not None
    fits: Callable[..., bool]  # the native guard
    extents: list[tuple[int, int]]  # in bytes, each operand's element and its reach from the first to the last
    plan: Plan


Known = tuple[list[_Variant], list[_Variant]]


def nothing_known() -> Known:
    return [], []


def new_table() -> Callable[..., list[Any]]:
    """It gives each key a list to fill, and keeps those of the keys that were used last."""
    _tables.add(table := lru_cache(KEYS_KEPT)(lambda *key: []))
    return table


def forget_plans() -> None:
    for table in list(_tables):
        table.cache_clear()


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def any_sizes(options: object, operands: object) -> None:
    """The key of plans that take nothing from their operands' sizes."""


def _can_be_kept(options: object, operands: Sequence[Any]) -> bool:
    if compat.dispatch_modes() or compat.transforms_active() or compat.is_jit_tracing():
        return False
    if torch.compiler.is_compiling():
        return False
    if isinstance(options, tuple) and any(isinstance(option, Tensor) for option in options):
        return False
    return all(t is None or (isinstance(t, Tensor) and compat.with_memory(t) is t) for t in operands)


def _modes() -> tuple[Hashable, ...]:
    """Those that a native guard does not see."""
    return requested_backend(), _is_grad_enabled(), forward_ad_active()


def _fitting(variants: list[_Variant], operands: Any) -> Plan | None:
    """Returns the prepared call for these operands, which it has seen to have their memory."""
    for present, fits, extents, plan in variants:
        tensors = present(operands)
        if fits(*tensors):
            for tensor, (itemsize, extent) in zip(tensors, extents):  # noqa: B905 (which would be slower)
                if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + extent:
                    checks.memory(operands)
            return plan
    return None


def _variant(present: Any, operands: Any, plan: Plan, any_size: Sequence[bool] = ()) -> _Variant:
    tensors = present(operands)
    extents = [(tensor.itemsize, checks.extent(tensor)) for tensor in tensors]
    return _Variant(present, compat.guard_for(tensors, any_size), extents, plan)


def _keep(variants: list[_Variant], variant: _Variant) -> None:
    """The list is replaced in one step, so threads need no lock."""
    variants[:] = variant, *variants[: VARIANTS_KEPT - 1]


def _has_inference_tensors(operands: Any) -> bool:
    """Autograd cannot save one, but a norm that was written by hand may have saved only what it made from it."""
    tensors = {name: tensor for name, tensor in operands._asdict().items() if type(tensor) in PLAIN_TENSORS}
    return wants_grad(*tensors.values()) and any(tensors[n].is_inference() for n in _SAVED_OPERANDS if n in tensors)


class Plans(Generic[Options, Operands]):
    """`planner(options, operands)` makes a plan. It may look only at what finds that plan again.

    That is the options, the modes, what a native guard compares, and `key_of(options, operands)`, which stands for the
    operands that are sized by the input. With no `key_of`, each plan is for exact sizes.
    """

    def __init__(
        self,
        planner: Callable[[Options, Operands], Plan],
        key_of: Callable[[Options, Operands], Hashable] | None = None,
        is_a_norm: bool = False,
    ) -> None:
        self.planner, self.key_of, self.is_a_norm = planner, key_of, is_a_norm
        self.prepared, self.by_kind = new_table(), new_table()

    def run(self, options: Options, operands: Operands) -> Any:
        if _is_dynamo_compiling():  # as it is in backward too, under compiled autograd
            return self.planner(options, operands)(operands)
        x = operands[0]
        if type(x) not in PLAIN_TENSORS:  # its sizes may be symbols
            return self._new_plan(options, operands).prepare(operands)(operands)
        try:
            variants = self.prepared(options, x.shape, *_modes(), *map(type, operands))
        except (TypeError, RuntimeError):  # the planner will name the fault
            variants = []
        return (_fitting(variants, operands) or self._prepare(options, operands, variants))(operands)

    def run_backward(self, known: Known, options: Options, operands: Operands) -> Any:
        """`known` belongs to one prepared forward, which settles what operands there are, but for the last."""
        if _is_dynamo_compiling() or _is_grad_enabled() or forward_ad_active():
            return self.run(options, operands)
        variants = known[operands[-1] is None]
        return (_fitting(variants, operands) or self._prepare(options, operands, variants))(operands)

    def _prepare(self, options: Options, operands: Operands, variants: list[_Variant]) -> Plan:
        """The full path, with every check."""
        try:
            kinds = (
                []
                if self.key_of is None
                else self.by_kind(options, self.key_of(options, operands), *_modes(), *map(type, operands))
            )
        except (AttributeError, IndexError, TypeError, RuntimeError):
            kinds = []
        for present, fits, _, plan in kinds:
            if fits(*present(operands)):
                _keep(variants, variant := _variant(present, operands, plan.prepare(operands)))
                return _fitting([variant], operands) or variant.plan
        plan = self._new_plan(options, operands)
        prepared = plan.prepare(operands)
        if _can_be_kept(options, operands):
            variant = _variant(present := picker(operands), operands, prepared)
            if variant.fits(*present(operands)):  # it fails where one tensor is given twice
                _keep(variants, variant)
                if self.key_of is not None:
                    any_size = present([name in _SIZED_BY_THE_INPUT for name in operands._fields])  # type: ignore[attr-defined]
                    _keep(kinds, _variant(present, operands, plan, any_size))
        return prepared

    def _new_plan(self, options: Options, operands: Operands) -> Plan:
        if subclasses.are_among(operands) and requested_backend() != "torch":
            return Detour(self._on_plain_tensors, options)
        checks.memory(operands)
        if self.is_a_norm and _has_inference_tensors(operands):
            return Detour(self._on_copies, options)
        return self.planner(options, operands)

    def _on_plain_tensors(self, options: Options, operands: Any) -> Any:
        return subclasses.on_plain_tensors(lambda *plain: self.run(options, operands._make(plain)), *operands)

    def _on_copies(self, options: Options, operands: Any) -> Any:
        saved = {name: getattr(operands, name, None) for name in _SAVED_OPERANDS}
        copies = {
            name: tensor.clone() for name, tensor in saved.items() if tensor is not None and tensor.is_inference()
        }
        return self.run(options, operands._replace(**copies))

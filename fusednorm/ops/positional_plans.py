"""Remembers a plan for each kind of call. Every tensor that reaches a kernel passes through here.

A plan takes the operands by position, and serves any sizes that its key leaves open.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.compat import PLAIN_TENSORS, forward_ad_active
from fusednorm.kernels.layout import Strides, order_in_memory, picker, strides_in_order
from fusednorm.ops import checks, subclasses
from fusednorm.ops.dispatch import requested_backend
from fusednorm.ops.plans import _caches, wants_grad

# These bound what each cache keeps, so that ever-changing options or layouts do not grow memory.
KEYS_KEPT = 512
VARIANTS_KEPT = 16  # of one key: for other dtypes, parameters, devices and autocast states
# A guard leaves the sizes of the operands with these names open. The plan itself checks them.
_SIZED_BY_THE_INPUT = {"x", "residual", "gate", "stats", "dy", "dtotal", "dspread", "dmean"}
_SAVED_OPERANDS = ("x", "residual", "weight", "bias", "gate")

Plan = Callable[..., Any]
_is_dynamo_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


def can_be_kept(tensors: Sequence[Tensor], call: Sequence[object]) -> bool:
    if compat.dispatch_modes() or compat.transforms_active() or compat.is_jit_tracing():
        return False
    if torch.compiler.is_compiling() or any(isinstance(option, Tensor) for option in call):
        return False
    return all(isinstance(tensor, Tensor) and compat.with_memory(tensor) is tensor for tensor in tensors)


@lru_cache(KEYS_KEPT)
def _layout_key(shape: tuple[int, ...], strides: Strides) -> Hashable:
    order = order_in_memory(shape, strides)
    if strides != strides_in_order(shape, order):
        return "exact", shape, strides
    classes = [min(size, 2) for size in shape]
    if order[:1] == (0,) and shape[0]:
        classes[0] = 2
    return order, tuple(classes)


def _is_a_batch_of_one(shape: tuple[int, ...], strides: Strides) -> bool:
    return len(shape) > 1 and 1 not in shape[1:] and strides[0] == shape[1] * strides[1]


def layout_key(x: Tensor, shape: tuple[int, ...]) -> Hashable:
    """Returns a key that dense tensors share if their dimensions lie in one order, and are empty or of size 1 alike.

    A batch of one counts as any other.
    """
    strides = x.stride()
    if x.is_contiguous() and 0 not in shape and (1 not in shape or _is_a_batch_of_one(shape, strides)):
        return len(shape)
    return _layout_key(shape, strides)


def _has_inference_tensors(operands: Any) -> bool:
    """Autograd cannot save one, but a norm that was written by hand may have saved only what it made from it."""
    tensors = {name: tensor for name, tensor in operands._asdict().items() if type(tensor) in PLAIN_TENSORS}
    return wants_grad(*tensors.values()) and any(tensors[n].is_inference() for n in _SAVED_OPERANDS if n in tensors)


class Plans:
    """`planner(call, operands)` makes a plan from a `record` of operands. It may look only at what the key holds.

    That is the call, the modes, what a native guard compares, and `key_of(call, *operands)`. The last stands for the
    sizes and the layouts of the operands that are sized by the input.
    """

    def __init__(
        self, planner: Callable[[Any, Any], Plan], key_of: Callable[..., Hashable], record: Any, is_a_norm: bool = False
    ) -> None:
        self.planner, self.key_of, self.record, self.is_a_norm = planner, key_of, record, is_a_norm
        # A key's list of plans is only ever replaced in one step, so threads need no lock.
        self.table = lru_cache(KEYS_KEPT)(lambda *key: [])
        _caches.add(self)

    def forget(self) -> None:
        self.table.cache_clear()

    def find(self, call: Any, *operands: Any) -> Plan:
        """Returns the plan for a call, whose operands it has seen to have their memory."""
        if _is_dynamo_compiling():  # as it is in backward too, under compiled autograd
            return self.planner(call, self.record(*operands))
        if type(operands[0]) not in PLAIN_TENSORS:  # its sizes may be symbols
            return self._new_plan(call, operands, None)
        try:
            key = self.key_of(call, *operands)
            variants = self.table(call, key, _is_grad_enabled(), forward_ad_active(), *map(type, operands))
        except (AttributeError, IndexError, TypeError, RuntimeError):  # the planner will name the fault
            return self._new_plan(call, operands, None)
        for present, guard, plan in variants:
            tensors = present(operands)
            if guard(*tensors):
                for tensor in tensors:
                    needed = tensor.nbytes if tensor.is_contiguous() else checks.extent(tensor)
                    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + needed:
                        checks.memory(self.record(*operands))
                return plan
        return self._new_plan(call, operands, variants)

    def _new_plan(self, call: Any, values: Sequence[Any], variants: list[Any] | None) -> Plan:
        operands = self.record(*values)
        if subclasses.are_among(operands) and requested_backend() != "torch":
            return partial(subclasses.on_plain_tensors, partial(self._run, call))
        checks.memory(operands)
        if self.is_a_norm and _has_inference_tensors(operands):
            return partial(self._run_on_copies, call)
        plan, present = self.planner(call, operands), picker(operands)
        tensors = present(operands)
        if variants is not None and can_be_kept(tensors, call or ()):
            guard = compat.guard_for(tensors, present([name in _SIZED_BY_THE_INPUT for name in operands._fields]))
            if guard(*tensors):  # it fails where one tensor is given twice
                variants[:] = (present, guard, plan), *variants[: VARIANTS_KEPT - 1]
        return plan

    def _run(self, call: Any, *operands: Any) -> Any:
        return self.find(call, *operands)(*operands)

    def _run_on_copies(self, call: Any, *operands: Any) -> Any:
        copies = [
            tensor.clone() if name in _SAVED_OPERANDS and tensor is not None and tensor.is_inference() else tensor
            for name, tensor in zip(self.record._fields, operands, strict=True)
        ]
        return self._run(call, *copies)


def key_of_layout(call: Any, x: Tensor, *others: Any) -> Hashable:
    """For plans that check all sizes themselves."""
    return layout_key(x, x.shape)


def key_of_layout_and_batch(call: Any, x: Tensor, *others: Any) -> Hashable:
    """For such plans, if they treat a batch of one apart."""
    return layout_key(x, x.shape), x.shape[:1] == (1,)

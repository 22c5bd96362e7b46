"""Walks back through the part of autograd's graph that is new, and drops the saved tensors that can be rebuilt."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.ops.checks import FLOATS
from fusednorm.ops.rebuilding import NORM_NODES
from fusednorm.recompute import nodes
from fusednorm.recompute.concatenations import share_pieces
from fusednorm.recompute.contexts import Context
from fusednorm.recompute.lineage import lineage_of, of_a_held_copy, was_written_unseen
from fusednorm.recompute.norms import record_of
from fusednorm.recompute.notes import VISITED, borrow, held_at, note_held, note_value, value_at
from fusednorm.recompute.values import Borrowed, Reader, Value

_NOTED = {*nodes.OTHER_NORMS, nodes.REENTRANT_CHECKPOINT}


def new_nodes(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Returns the listed nodes behind the tensors that no earlier walk has passed, oldest first."""
    found = []
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor is not None]
    while pending:
        node = pending.pop()
        if node is None or not (edges := node.next_functions) or VISITED in (metadata := node.metadata):
            continue
        metadata[VISITED] = True
        for earlier, _ in edges:
            pending.append(earlier)
        if type(node) in nodes.SLOTS or type(node) in NORM_NODES or type(node) in _NOTED:
            found.append(node)
    return sorted(found, key=compat.age_of)


@compat.never_compiled
def _hand_over(readers: list[Reader], _: Tensor) -> Reader:
    """Autograd keeps a slot's pack hook after it has let go of what the hook gave, so the hook must not hold that."""
    return readers.pop()


def _replace(slot: Any, value: Value, tensor: Tensor, is_a_backup: bool) -> Reader:
    reader = Reader(value, tensor, is_a_backup)
    slot.register_hooks(partial(_hand_over, [reader]), Reader.unpack)
    return reader


def _has_only_views_behind(view: Tensor, base: Tensor) -> bool:
    """An autograd Function may have a kernel write over its input, and return a view of that, as Liger's do."""
    node: Any = view.grad_fn
    while node is not base.grad_fn and type(node) in nodes.VIEWS:
        node = node.next_functions[0][0]
    return node is base.grad_fn


def _is_a_cast_weight(node: Any) -> bool:
    """Under autocast these are a quarter of all that is saved, and nothing can be made of them."""
    is_a_cast = type(node) is nodes.CAST
    return is_a_cast and hasattr(node.next_functions[0][0], "variable")


def _holds_exactly(dtype: torch.dtype, number: float) -> bool:
    is_small_integer = number % 1 == 0 and abs(number) <= 256
    return is_small_integer or torch.tensor(number, dtype=dtype, device="cpu").item() == number


def _equal_cast(node: Any, value: Value) -> Value | None:
    """Autocast makes a copy of a norm's result for each layer that reads it. One rebuild serves them all."""
    source, place = node.next_functions[0]
    key = (place, value.dtype, value.strides)
    if (first := value_at(source, key)) is not None and first.is_intact():
        return first
    note_value(source, key, value)
    return None


def _kept(slot: Any, x: Tensor) -> Borrowed | None:
    """A norm may have saved a transposed copy. A shortcut that saves the original can then rebuild it from that."""
    maker: Any = x.grad_fn
    is_a_copy = type(maker) is nodes.CLONE and compat.version_of(x) == 0
    if is_a_copy and held_at(original := maker.next_functions[0]) is None:
        note_held(original, slot.data)
    return borrow(x)


def _is_left_alone(node: Any) -> bool:
    return type(node) in nodes.OTHER_NORMS or (type(node) in NORM_NODES and not hasattr(node, "record"))


class Walk:
    """One norm's walk. A tensor under `fewest_bytes` would cost more in launches than it saves.

    If it `needs_a_norm`, it drops only what follows from the result of one that is recomputed.
    """

    def __init__(self, context: Context, fewest_bytes: int, needs_a_norm: bool, is_private: bool) -> None:
        self.context, self.fewest_bytes, self.needs_a_norm = context, fewest_bytes, needs_a_norm
        self.is_private, self.dropped, self.saw_checkpoints = is_private, 0, False

    def visit(self, found: list[Any]) -> None:
        # The graph does not say which module made a node. A norm that was left alone may be in a block that was too.
        self.needs_a_norm |= any(map(_is_left_alone, found))
        clamps, norms = [], []
        for node in found:
            if type(node) in NORM_NODES:
                self._visit_norm(node)
                norms.append(node)
            elif type(node) is nodes.CLAMP:  # it comes last, since it can share what its readers have dropped
                clamps.append(node)
            elif type(node) is nodes.REENTRANT_CHECKPOINT:
                self.saw_checkpoints = True
            else:
                for name in nodes.SLOTS.get(type(node), ()):
                    if (tensor := compat.saved_tensor(node, name)) is not None:
                        self._drop(node, compat.slot_of(node, name), tensor)
        for node in clamps:
            self._visit_clamp(node)
        for record in filter(None, map(record_of, norms)):
            record.end_of_visit()

    def _visit_norm(self, node: Any) -> None:
        saved = dict(enumerate(compat.saved_tensors_with_slots(node)))
        # The record needs its sources first, since the node may have saved its own result too.
        if saved and (record := record_of(node)) is not None:
            read = [saved.pop(place) for place in record.rebuilder.reads]
            sources = [None if x is None else self._drop(node, slot, x) or _kept(slot, x) for slot, x in read]
            if all(x is None or source is not None for (_, x), source in zip(read, sources, strict=True)):
                record.sources = sources
        for slot, tensor in saved.values():
            if tensor is not None:
                self._drop(node, slot, tensor)

    def _visit_clamp(self, node: Any) -> None:
        """A clamp's backward only asks which values lay between its bounds, and its result shows that as well."""
        if (tensor := compat.saved_tensor(node, "self")) is None:
            return
        slot, result = compat.slot_of(node, "self"), value_at(node, 0)
        bounds = compat.saved_option(node, "min_val"), compat.saved_option(node, "max_val")
        if (
            result is not None
            and compat.is_ordinary(tensor)
            and (tensor.stride(), tensor.storage_offset(), tensor.dtype) == (result.strides, 0, result.dtype)
            and all(_holds_exactly(result.dtype, bound) for bound in bounds)
        ):
            reader = _replace(
                slot, Value(tensor, self.context, self.is_private), tensor, nodes.is_a_backup(tensor, node)
            )
            if result.storage is None:
                reader.read_from(result)
            else:  # the program could still write to the result
                result.clamps += (reader,)
        else:
            self._drop(node, slot, tensor)

    def _drop(self, saver: Any, slot: Any, tensor: Tensor) -> Reader | None:
        """Returns what the slot holds instead, or None if it keeps its tensor."""
        base = compat.base_of(tensor)
        if (node := base.grad_fn) is None or _is_a_cast_weight(node) or not compat.is_ordinary(tensor):
            return None
        if base is not tensor and not (compat.is_plain_view(tensor, base) and _has_only_views_behind(tensor, base)):
            return None
        is_a_backup = nodes.is_a_backup(base, saver)
        if (value := value_at(node, base.output_nr)) is not None:
            return _replace(slot, value, tensor, is_a_backup) if value.holds(base) else None
        if (value := self._new_value(node, base, is_a_backup)) is not None:
            return _replace(slot, value, tensor, is_a_backup)
        note_held((node, base.output_nr), slot.data if base is tensor else base)
        return None

    def _new_value(self, node: Any, tensor: Tensor, is_a_backup: bool) -> Value | None:
        """For a result of this node."""
        fills_its_storage = self.fewest_bytes <= tensor.nbytes == tensor.untyped_storage().nbytes()
        if not (fills_its_storage and tensor.dtype in FLOATS and tensor.device == self.context.device):
            return None
        place, kind = tensor.output_nr, type(node)
        lineage = lineage_of((node, place)) or of_a_held_copy(tensor)
        if lineage is None and kind is nodes.CAT and not self.needs_a_norm and compat.version_of(tensor) == 0:
            note_value(node, place, value := Value(tensor, self.context, self.is_private))
            share_pieces(node, value)
            self.dropped += len(value.parts)
            return value
        if lineage is None or (self.needs_a_norm and not lineage.has_norm):
            return None
        if was_written_unseen(lineage, tensor, is_a_backup):
            return None
        note_value(node, place, value := Value(tensor, self.context, self.is_private))
        value.depth, value.has_norm = lineage.depth, lineage.has_norm
        twin = _equal_cast(node, value) if kind is nodes.CAST else None
        value.rebuild_by(twin or lineage.recipe)
        self.dropped += 1
        return value

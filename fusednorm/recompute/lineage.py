"""Reads from autograd's graph how a tensor was made, if that was by cheap steps from tensors that are held anyway."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation
from fusednorm.ops.checks import FLOATS
from fusednorm.ops.rebuilding import NORM_NODES
from fusednorm.recompute import nodes
from fusednorm.recompute.nodes import Edge
from fusednorm.recompute.norms import NormRecord, record_of
from fusednorm.recompute.notes import borrow, held_at, result_number, value_at
from fusednorm.recompute.recipes import VIEW_STEPS, Norm, Recipe, Source, Step
from fusednorm.recompute.values import Reader, Value

# Residual blocks are rebuilt each from the last, and all are then held. So every so many, one is kept.
MOST_DEPTH = 8
# Of nodes, one behind another, in a recipe.
MOST_NODES = 8
# A CPU's `native_dropout` rounds otherwise in forward than in backward.
DROPOUT_DEVICES = ("cuda",)


class Lineage(NamedTuple):
    recipe: Recipe
    depth: int = 0
    has_norm: bool = False
    origin: NormRecord | None = None  # the norm that its first operands lead back to
    steps: int = 0  # since then, not counting views
    writes: int = 0  # to the result's memory, that the graph can explain. A sum or product does not show if it made one


def _of_source(source: Source) -> Lineage | None:
    value = source.value if isinstance(source, Reader) else source
    if not isinstance(value, Value):
        return Lineage(source)
    is_usable = value.depth < MOST_DEPTH and value.is_intact()
    return Lineage(source, value.depth + 1, value.has_norm) if is_usable else None


def _of_slot(node: Any, name: str) -> Lineage | None:
    """An operand that the node has saved."""
    slot = compat.slot_of(node, name)
    if isinstance(slot.data, Reader):
        return _of_source(slot.data)
    is_only_saved = compat.is_only_saved(node, name)
    if (tensor := compat.saved_tensor(node, name)) is None or not compat.is_ordinary(tensor):
        return None
    # Unless it was computed, the program may change it unseen, as it does a buffer. A mask has no other user.
    if tensor.grad_fn is None and not is_only_saved:
        return None
    borrowed = borrow(tensor)
    return None if borrowed is None else Lineage(borrowed)


def _of_operand(edge: Edge, nodes_left: int) -> Lineage | None:
    node, place = edge
    if node is None:
        return None
    if (value := value_at(node, place)) is not None and value.is_intact():
        return _of_source(value)
    if (held := held_at(edge)) is not None:
        return Lineage(held)
    return lineage_of(edge, nodes_left - 1) if nodes_left else None


def _of_norm(node: Any, nodes_left: int) -> Lineage | None:
    if (record := record_of(node)) is None or record.sources is None:
        return None
    operands = [_of_source(source) for source in record.sources if source is not None]
    if record.rebuilder.needs_residual:
        operands.append(_of_operand(node.next_functions[1], nodes_left))
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands) or (norm := record.recipe()) is None:
        return None
    if record.rebuilder.needs_residual:
        norm = norm._replace(residual=known[-1].recipe)
    return Lineage(norm, max(operand.depth for operand in known), True, record)


def _takes_an_activation(recipe: Recipe) -> bool:
    return isinstance(recipe, Norm) and recipe.rebuilder.takes_steps and recipe.activation == NO_ACTIVATION


def _as_one_launch(node: Any, first: Recipe, second: Recipe) -> Norm | None:
    """The sum of a norm and a residual of the same shape and dtype."""
    for norm, residual in (first, second), (second, first):
        if isinstance(norm, Norm) and _takes_an_activation(norm) and norm.residual is None:
            left, right = (compat.result_of(*edge) for edge in node.next_functions)
            is_alike = (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
            return norm._replace(residual=residual) if is_alike else None
    return None


def _has_unexplained_writes(operand: Lineage) -> bool:
    return operand.origin is not None and compat.version_of(operand.origin.witness) > operand.steps


def _joined(node: Any, first: Lineage, second: Lineage) -> Lineage | None:
    if _has_unexplained_writes(second):
        return None
    operands = first.recipe, second.recipe
    recipe: Recipe | None = _as_one_launch(node, *operands) if type(node) is nodes.ADD else None
    if recipe is None:
        wide = Step(torch.add if type(node) is nodes.ADD else torch.mul, operands, {})
        recipe = Step(Tensor.to, (wide,), {"dtype": compat.result_of(node).dtype})  # a step in place may narrow
    depth, has_norm = max(first.depth, second.depth), first.has_norm or second.has_norm
    return Lineage(recipe, depth, has_norm, first.origin, first.steps + 1)


def _of_sum(node: Any, nodes_left: int) -> Lineage | None:
    left, right = node.next_functions
    if compat.saved_option(node, "alpha") != 1 or (second := _of_operand(right, nodes_left)) is None:
        return None
    first = _of_operand(left, nodes_left)
    return None if first is None else _joined(node, first, second)


def _of_product(node: Any, nodes_left: int) -> Lineage | None:
    left, right = node.next_functions
    if (second := _of_operand(right, nodes_left) or _of_slot(node, "other")) is None:
        return None
    first = _of_operand(left, nodes_left) or _of_slot(node, "self")
    return None if first is None else _joined(node, first, second)


def _dropped_out(x: Tensor, mask: Tensor, p: float) -> Tensor:
    """Backward's operator takes the steps that forward's did, but that one first rounds the share that it keeps."""
    kept = 1 - p if x.dtype is torch.float64 else ctypes.c_float(1 - p).value
    return torch.ops.aten.native_dropout_backward.default(x, mask, 1 / kept)


def _of_dropout(node: Any, nodes_left: int) -> Lineage | None:
    """A GPU's, which saves a mask of bytes. A CPU's dropout is a product."""
    p = compat.saved_option(node, "p")
    if not 0 < p < 1 or compat.result_of(node).device.type not in DROPOUT_DEVICES:
        return None
    source, mask = _of_operand(node.next_functions[0], nodes_left), compat.saved_tensor(node, "result1")
    if source is None or mask is None or (borrowed := borrow(mask)) is None:
        return None
    step = Step(_dropped_out, (source.recipe, borrowed), {"p": p})
    return source._replace(recipe=step, steps=source.steps + 1, writes=0)


def _kernel_activation(step: Step) -> Activation | None:
    """Returns the activation of the kernels' that has the same bits."""
    if step.function is F.hardtanh:
        return Activation("relu6") if step.options == {"min_val": 0, "max_val": 6} else None
    if step.function is F.leaky_relu:
        return Activation("leaky_relu", float(step.options["negative_slope"]))
    return Activation("relu") if step.function is torch.relu else None


def _writes_after(node: Any, operand: Lineage) -> int:
    """A node that saves its result would itself refuse a later write. Any other saves a backup if it works in place."""
    if not compat.has_slot(type(node), "self"):
        return operand.steps + 1
    if isinstance(saved := compat.slot_of(node, "self").data, Reader):
        is_in_place = saved.is_a_backup
    else:
        is_in_place = (saved := compat.saved_tensor(node, "self")) is not None and nodes.is_a_backup(saved, node)
    return operand.writes + 1 if is_in_place else 0


def _of_activation(node: Any, nodes_left: int) -> Lineage | None:
    function, option_names, is_exact = nodes.ACTIVATIONS[type(node)]
    source = _of_operand(node.next_functions[0], nodes_left)
    if not is_exact:
        if (saved := _of_slot(node, "self")) is None:
            return None
        # If the node saved a copy, it worked in place, and its result has the history of the original.
        history = source or Lineage(saved.recipe, steps=1)
        source = saved._replace(origin=history.origin, steps=history.steps, writes=history.writes)
    if source is None:
        return None
    source = source._replace(steps=source.steps + 1, writes=_writes_after(node, source))
    step = Step(function, (source.recipe,), {name: compat.saved_option(node, name) for name in option_names})
    if isinstance(source.recipe, Norm) and _takes_an_activation(source.recipe) and (own := _kernel_activation(step)):
        return source._replace(recipe=source.recipe._replace(activation=own))
    return source._replace(recipe=step)


def _written_as(recipe: Recipe, dtype: torch.dtype) -> Recipe | None:
    """Returns the recipe with its norm writing this dtype at once, if nothing but views follows that."""
    if isinstance(recipe, Step) and recipe.function in VIEW_STEPS:
        operand = _written_as(recipe.operands[0], dtype)
        return operand and recipe._replace(operands=(operand,))
    if isinstance(recipe, Norm) and recipe.rebuilder.takes_a_dtype and recipe.dtype is None:
        return recipe._replace(dtype=dtype)
    return None


def _of_copy(node: Any, nodes_left: int) -> Lineage | None:
    edge = node.next_functions[0]
    if (source := _of_operand(edge, nodes_left)) is None:
        return None
    source = source._replace(steps=source.steps + 1, writes=0)
    if type(node) is nodes.CLONE:
        return source
    operand, result = compat.result_of(*edge), compat.result_of(node)
    if result.device != operand.device or operand.dtype not in FLOATS or result.dtype not in FLOATS:
        return None
    narrows = operand.dtype is torch.float32 and result.dtype.itemsize == 2
    narrowed = _written_as(source.recipe, result.dtype) if narrows else None
    return source._replace(recipe=narrowed or Step(Tensor.to, (source.recipe,), {"dtype": result.dtype}))


def _of_view(node: Any, nodes_left: int) -> Lineage | None:
    if (source := _of_operand(node.next_functions[0], nodes_left)) is None:
        return None
    if type(node) is nodes.TRANSPOSE:
        dims = {name: compat.signed(compat.saved_option(node, name)) for name in ("dim0", "dim1")}
        return source._replace(recipe=Step(torch.transpose, (source.recipe,), dims))
    if type(node) is nodes.PERMUTE:
        order = [compat.signed(dim) for dim in compat.saved_option(node, "dims")]
        return source._replace(recipe=Step(torch.permute, (source.recipe,), {"dims": order}))
    return source._replace(recipe=Step(torch.reshape, (source.recipe,), {"shape": compat.result_of(node).shape}))


def _concatenated(*pieces: Tensor, dim: int) -> Tensor:
    return torch.cat(pieces, dim)


def _of_concatenation(node: Any, nodes_left: int) -> Lineage | None:
    pieces, dtype = [], compat.result_of(node).dtype
    for edge in reversed(node.next_functions):  # the newest is the likeliest to be out of reach
        if (piece := _of_operand(edge, nodes_left)) is None or compat.result_of(*edge).dtype != dtype:
            return None
        if _has_unexplained_writes(piece):
            return None
        pieces.append(piece)
    operands = tuple([piece.recipe for piece in reversed(pieces)])
    step = Step(_concatenated, operands, {"dim": compat.signed(compat.saved_option(node, "dim"))})
    return Lineage(step, max(piece.depth for piece in pieces), any(piece.has_norm for piece in pieces), steps=1)


_READERS = {
    nodes.CAT: _of_concatenation,
    nodes.ADD: _of_sum,
    nodes.DROPOUT: _of_dropout,
    nodes.MUL: _of_product,
    **dict.fromkeys(nodes.ACTIVATIONS, _of_activation),
    **dict.fromkeys((nodes.CAST, nodes.CLONE), _of_copy),
    **dict.fromkeys((*nodes.RESHAPES, nodes.TRANSPOSE, nodes.PERMUTE), _of_view),
}


def lineage_of(edge: Edge, nodes_left: int = MOST_NODES) -> Lineage | None:
    node, place = edge
    if type(node) in NORM_NODES:
        return _of_norm(node, nodes_left) if result_number(node, place) == 0 else None
    read = _READERS.get(type(node))
    return None if read is None else read(node, nodes_left)


def of_a_held_copy(tensor: Tensor) -> Lineage | None:
    held = held_at((tensor.grad_fn, tensor.output_nr))
    return None if held is None or held.tensor.untyped_storage() is tensor.untyped_storage() else Lineage(held)


def was_written_unseen(lineage: Lineage, tensor: Tensor, is_a_backup: bool) -> bool:
    """Whether there were more writes than the graph explains, as under `no_grad`. The checksum finds any others.

    A backup is the copy of its operand that a node saves before it writes over the original.
    """
    origin, writes_seen = lineage.origin, compat.version_of(tensor)
    if origin is not None and origin.storage() is tensor.untyped_storage():
        return writes_seen != lineage.steps  # each step was in place
    if writes_seen > lineage.writes:
        return True
    if origin is not None:
        writes_seen += compat.version_of(origin.witness)
    # One step at least made new memory.
    writes_expected = lineage.steps if is_a_backup else lineage.steps - 1
    return writes_seen > max(writes_expected, 0) or (origin is not None and lineage.steps == 0)

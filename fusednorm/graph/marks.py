"""Tells AOTAutograd's partitioner what `recompute=True` drops. Left alone, it saves whatever a matrix product reads."""

import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.graph import effects
from fusednorm.graph.from_fx import fake_of
from fusednorm.graph.fusing import FusedCall
from fusednorm.graph.nodes import NAMES, Node
from fusednorm.graph.readers import ROUNDING
from fusednorm.recompute.lineage import MOST_DEPTH

# Backward needs their arguments anyway.
_SMOOTH = (F.gelu, F.silu, F.mish, F.hardswish)


def within_depth(calls: Sequence[FusedCall]) -> set[fx.Node]:
    """Each residual block is rebuilt from the one before, so every so many must keep their result."""
    depths: dict[Node | None, int] = {}
    for match, _, _ in calls:
        depth = 1 if match.dims else depths.get(match.residual, 0) + 1
        depths[match.last] = depth if depth <= MOST_DEPTH else 0
    return {call for match, _, call in calls if depths[match.last]}


def with_a_cheaper_sum(calls: Sequence[FusedCall]) -> set[fx.Node]:
    """A float32 sum can be rebuilt from the last one and a half branch, which is smaller. Every other one is."""
    rebuilt: dict[Node | None, fx.Node] = {}
    for match, _, call in calls:
        if match.total is not None and match.residual is not None:
            branch, stream = sorted((match.x, match.residual), key=lambda addend: addend.value.itemsize)
            if branch.value.itemsize < stream.value.itemsize and stream not in rebuilt:
                rebuilt[match.total] = call
    return set(rebuilt.values())


def _follows_cheaply(node: fx.Node, marked: set[fx.Node], takes_activations: bool) -> bool:
    function, operands = effects.function_of(node), node.all_input_nodes
    if not node.op.startswith("call") or effects.written_over(node) is not None or not operands:
        return False
    if function in _SMOOTH:
        return takes_activations or operands[0] in marked
    if NAMES.get(function) == "mul" or function is operator.mul:  # backward needs both factors
        return not marked.isdisjoint(operands) and all(getattr(fake_of(n), "requires_grad", False) for n in operands)
    is_idle = function is F.dropout and (node.args[1:2] == (0,) or node.args[2:3] == (False,))
    is_a_slice = function is operator.getitem and len(operands) == 1
    return operands[0] in marked and (is_idle or is_a_slice or NAMES.get(function) in ("cast", "reshape", "permute"))


def _cast_for(reader: fx.Node, operand: fx.Node) -> None:
    """Autocast's own copy would be part of the reader, and so carry no mark."""
    dtype = getattr(fake_of(reader), "dtype", torch.float32)
    if dtype.itemsize == 2 and fake_of(operand).dtype is torch.float32 and not reader.kwargs.keys() & {"out_dtype"}:
        with reader.graph.inserting_before(reader):
            reader.replace_input_with(operand, cast := reader.graph.call_method("to", (operand, dtype)))
        compat.mark_as_recomputed(cast)


def mark_what_follows(graph: fx.Graph, results: set[fx.Node], takes_activations: bool) -> None:
    """The `results` are those of norms that are recomputed. If it `takes_activations`, those need follow no norm."""
    marked = {call for call in results if not isinstance(fake_of(call), tuple)}
    # A row norm's second result is the sum, which is kept.
    marked |= {user for call in results - marked for user in call.users if user.args[1] == 0}
    for node in list(graph.nodes):
        if node.op.startswith("call") and effects.function_of(node) in ROUNDING:
            for operand in [operand for operand in node.all_input_nodes if operand in marked]:
                _cast_for(node, operand)
        elif _follows_cheaply(node, marked, takes_activations):
            marked.add(node)
            compat.mark_as_recomputed(node)

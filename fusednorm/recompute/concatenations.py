"""Concatenations that share their pieces, as DenseNet's do. Each is part of the next, so only the last is kept."""

import weakref
from typing import Any

from fusednorm import compat
from fusednorm.recompute.notes import name_of, note_value, value_at
from fusednorm.recompute.values import Part, Value


def _cover(earlier: Value | None, whole: Value, dim: int, start: int) -> None:
    if earlier is None or earlier.recipe is not None or earlier.storage is None or earlier.dtype != whole.dtype:
        return
    earlier.is_private &= whole.is_private
    earlier.rebuild_by(Part(whole, dim, start, earlier.shape[dim]))
    whole.parts += (weakref.ref(earlier),)


def share_pieces(node: Any, whole: Value) -> None:
    """`whole` stands for this node's result, and has no recipe. Earlier concatenations that it holds get one."""
    edges, dim = node.next_functions, compat.signed(compat.saved_option(node, "dim")) % len(whole.shape)
    # A piece is known by the node that made it. A leaf has none, and may change between two concatenations.
    if any(maker is None or not maker.next_functions for maker, _ in edges):
        return
    shapes = [compat.result_of(*edge).shape for edge in edges]
    if any(len(shape) != len(whole.shape) for shape in shapes):  # torch skips an empty piece of any rank
        return
    whole.pieces = tuple([(dim, name_of(maker), place) for maker, place in edges])
    start = 0
    for index, (maker, place) in enumerate(edges):
        if (piece := value_at(maker, place)) is not None and piece.pieces:
            _cover(piece, whole, dim, start)
        earlier = value_at(maker, ("starts", place))
        if earlier is not None and earlier.pieces == whole.pieces[index : index + len(earlier.pieces)]:
            _cover(earlier, whole, dim, start)
        start += shapes[index][dim]
    first, place = edges[0]
    note_value(first, ("starts", place), whole)

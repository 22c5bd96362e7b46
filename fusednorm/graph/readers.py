"""Fits a fused result to its readers: it may have a narrower dtype or another layout wherever none of them can tell.

Only the operators that are named here are trusted not to.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.graph.match import Match, is_float
from fusednorm.graph.nodes import Node
from fusednorm.kernels.layout import is_channels_last, order_of

_CONVOLUTIONS = {getattr(F, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)}
_PRODUCTS = {getattr(space, name) for space in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm")}
# Autocast rounds each of their operands, and they then give a result in its dtype.
ROUNDING = {F.linear, operator.matmul, *_PRODUCTS, *_CONVOLUTIONS}
_SIZES = (Tensor.size, Tensor.dim)


def _argument(node: Node, place: int, name: str, default: object) -> object:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def _is_idle_dropout(node: Node) -> bool:
    return node.function is F.dropout and (
        _argument(node, 1, "p", 0.5) == 0 or not _argument(node, 2, "training", True)
    )


def _only_moves_values(node: Node) -> bool:
    """Each value goes to one place, so its gradient is no sum. A slice would keep all of the result alive."""
    if node.function in (F.pad, compat.pad_in_a_graph):
        return _argument(node, 2, "mode", "constant") == "constant" and _argument(node, 3, "value", None) in (None, 0)
    is_a_bit_cast = any(isinstance(option, torch.dtype) for option in (*node.args, *node.kwargs.values()))
    moves = node.name in ("reshape", "permute") or node.function in (torch.roll, Tensor.roll)
    return (moves and not is_a_bit_cast) or _is_idle_dropout(node)


def _takes_any_layout(node: Node) -> bool:
    """`view` may refuse one. A reshape may copy instead, which only a write could show."""
    return (node.name in ("reshape", "permute") and node.function is not Tensor.view) or _is_idle_dropout(node)


def _paths(result: Node, passes: Callable[[Node], bool]) -> Iterator[tuple[Node, ...]]:
    """Yields each way from the result to a reader, through calls that it `passes`. The reader comes last."""
    for user in result.users:
        if user.function in _SIZES:
            continue
        if not user.writes and is_float(user) and user.args and user.args[0] is result and passes(user):
            yield from ((user, *rest) for rest in _paths(user, passes))
        else:
            yield (user,)


def _with_the_readers_dtype(match: Match) -> Match:
    """Several readers' gradients would be added in the half type, so those keep the float32 result."""
    saves_its_result = match.call is not None and (match.residual is not None or not match.call.from_input)
    paths = list(_paths(match.last, _only_moves_values))
    if match.last.value.dtype is not torch.float32 or len(paths) != 1 or saves_its_result:
        return match
    ((*between, reader),) = paths
    rounds = reader.function in ROUNDING and not reader.writes and "out_dtype" not in reader.kwargs
    if not (rounds and is_float(reader) and reader.value.dtype.itemsize == 2):
        return match
    if any(isinstance(option, torch.dtype) for option in reader.args):
        return match
    return replace(match, out_dtype=reader.value.dtype, read_through=(*match.read_through, *between))


def _gives_the_same_layout(path: tuple[Node, ...]) -> bool:
    """A convolution's result is channels_last if either its input or its weight is, and a linear's is contiguous."""
    *between, reader = path
    if reader.writes or not is_float(reader):
        return False
    if reader.function in _CONVOLUTIONS:
        return is_channels_last(reader.value) and all(map(_is_idle_dropout, between))
    return reader.function is F.linear and reader.value.is_contiguous()


def _with_the_inputs_layout(match: Match) -> Match:
    """torch's GroupNorm and InstanceNorm may transpose a channels_last input, for the next layer to transpose back."""
    x, norm = match.x.value, match.call
    if norm is None or match.op not in ("group_norm", "instance_norm") or not is_channels_last(x):
        return match
    paths = list(_paths(match.last, _takes_any_layout))
    if not (paths and match.residual is None and all(map(_gives_the_same_layout, paths))):
        return match
    between = [node for path in paths for node in path[:-1]]
    return replace(match, call=norm._replace(order=order_of(x)), read_through=(*match.read_through, *between))


def _with_a_result_for_each_reader(match: Match) -> Match:
    """Backward then reads both gradients, which autograd would first add in a pass of its own."""
    result, norm = match.last, match.call
    if norm is None or not result.needs_gradient or len(set(result.users)) != 2 or len(result.users) != 2:
        return match
    for user in result.users:
        adds_it_to_another = user.name == "add" and result.memory not in user.overwrites
        if user.function is None or user.memory == result.memory or (user.writes and not adds_it_to_another):
            return match
    return replace(match, call=norm._replace(has_two_readers=True))


def fitted_to_its_readers(match: Match) -> Match:
    if match.op in ("var", "std"):
        return match
    return _with_a_result_for_each_reader(_with_the_inputs_layout(_with_the_readers_dtype(match)))

"""Finds the norms in a graph, and grows each over the calls around it that its kernel can do. It changes nothing."""

from dataclasses import replace
from typing import Any

import torch

from fusednorm.graph.match import (
    Match,
    is_cast,
    is_float,
    is_number,
    is_operand,
    is_parameter,
    is_variance,
    norm_ending_at,
    term_of,
    unwidened,
)
from fusednorm.graph.nodes import Graph, Node
from fusednorm.kernels.contracts import Activation


def activation_of(node: Any) -> tuple[Node, Activation] | None:
    """The argument and the activation, if this is one that the kernels have."""
    if not (is_float(node) and node.args and is_float(z := node.args[0])):
        return None
    name, positional = node.name, {"leaky_relu": ("negative_slope",), "hardtanh": ("min_val", "max_val")}
    options = dict(zip((*positional.get(name or "", ()), "inplace"), node.args[1:], strict=False)) | node.kwargs
    options.pop("inplace", None)
    if name in ("relu", "relu6", "hardswish", "sigmoid", "silu") and not options:
        return z, Activation(name)
    if name == "hardtanh" and options == {"min_val": 0, "max_val": 6}:
        return z, Activation("relu6")
    if name == "leaky_relu" and is_number(slope := options.pop("negative_slope", 0.01)) and not options:
        return z, Activation(name, slope)
    if name == "gelu" and options in ({}, {"approximate": "none"}, {"approximate": "tanh"}):
        return z, Activation("gelu_tanh" if options.get("approximate") == "tanh" else "gelu")
    return None


def _other_operand(user: Node, name: str, own: Node) -> Any:
    """Of a sum or a product, which may be written over `own` but not over the other operand."""
    if user.name != name or len(user.args) != 2 or user.kwargs or (user.writes and user.args[0] is not own):
        return None
    return user.args[user.args[0] is own]


def _absorb(match: Match, user: Node) -> bool:
    """Take in the one call that uses the result so far."""
    is_open = match.activation.name is None and match.gate is None
    if not is_float(user) or user.value.shape != match.x.value.shape:
        return False
    if (applied := activation_of(user)) and is_open:
        match.activation = applied[1]
        return True
    if not match.dims:
        return False
    if is_cast(user):
        return True
    factor, addend = (_other_operand(user, name, match.last) for name in ("mul", "add"))
    if is_open and match.shift is None and is_parameter(match, addend):
        setattr(match, "bias" if match.bias is None and match.scale is None else "shift", unwidened(addend))
    elif (
        is_open
        and match.scale is None
        and match.shift is None
        and is_parameter(match, factor)
        and not activation_of(factor)
    ):
        setattr(match, "weight" if match.weight is None and match.bias is None else "scale", term_of(factor))
    elif (
        is_open
        and is_operand(match, factor)
        and factor.value.shape == user.value.shape
        and (opened := activation_of(factor))
    ):
        if factor.writes:
            return False
        match.gate, match.activation = unwidened(opened[0]), opened[1]
    else:
        return False
    return True


def _keeps_precision(match: Match, node: Node) -> bool:
    """The kernels compute in float64 only for float64 input."""
    return node.value.dtype is not torch.float64 or match.x.value.dtype is torch.float64


def _can_walk(match: Match) -> bool:
    rank = match.x.value.dim()
    return rank > 0 and (len(match.dims) <= 1 or match.dims == tuple(range(rank - len(match.dims), rank)))


def _crosses_a_write(graph: Graph, match: Match) -> bool:
    """The fused call reads its operands later than the forward did, so nothing may be written in between."""
    operands, replaced, pending = match.operands, set[Node](), [match.last]
    while pending:
        if (node := pending.pop()) not in operands and node not in replaced and node.function is not None:
            replaced.add(node)
            pending += node.operands
    places = [place for place, node in enumerate(graph.calls) if node in replaced]
    others = [
        node for node in graph.calls[places[0] : places[-1]] if node not in match.absorbed and node is not match.core
    ]
    # Nor may a norm that updates statistics move past anything that could read them.
    return bool(others) if match.core.writes else any(node.writes for node in others)


def _is_sound(graph: Graph, match: Match, earlier: list[Match]) -> bool:
    """No match may need a value that another one no longer computes."""

    def hidden(one: Match) -> set[Node]:
        return {one.core, *one.absorbed} - {one.last}

    clashes = (
        match.last in other.absorbed or match.operands & hidden(other) or other.operands & hidden(match)
        for other in earlier
    )
    return _keeps_precision(match, match.last) and not any(clashes) and not _crosses_a_write(graph, match)


def _grown(match: Match) -> Match | None:
    if len(match.last.users) != 1 or not _absorb(grown := replace(match), user := match.last.users[0]):
        return None
    in_parent = match.in_parent or not (user.in_child or is_cast(user))
    return replace(grown, last=user, absorbed=match.absorbed | {user}, in_parent=in_parent)


def find_norms(graph: Graph) -> list[Match]:
    """Or, if there are none, its variances: some norms divide by one in a formula of their own."""
    matches: list[Match] = []
    for node in graph.calls:
        match = norm_ending_at(node)
        if match is not None and _can_walk(match) and _is_sound(graph, match, matches):
            match.in_parent = not node.in_child
            while (grown := _grown(match)) is not None and _is_sound(graph, grown, matches):
                match = grown
            matches.append(match)
    return matches or [
        Match(str(node.name), node.args[0], node, node, in_parent=not node.in_child)
        for node in graph.calls
        if is_variance(node)
    ]

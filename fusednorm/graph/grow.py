"""Finds the norms in a graph, and grows each over the calls around it that its kernel can do. It changes nothing."""

from collections.abc import Collection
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
from fusednorm.graph.nodes import Node
from fusednorm.kernels.contracts import Activation
from fusednorm.kernels.layout import has_strides
from fusednorm.ops.activations import TABLE


def activation_of(node: Any) -> tuple[Node, Activation] | None:
    """The argument and the activation, if this is one that the kernels have."""
    if not (is_float(node) and node.args and is_float(z := node.args[0])):
        return None
    name, positional = node.name, {"leaky_relu": ("negative_slope",), "hardtanh": ("min_val", "max_val")}
    options = dict(zip((*positional.get(name or "", ()), "inplace"), node.args[1:], strict=False)) | node.kwargs
    options.pop("inplace", None)
    if name == "hardtanh" and options == {"min_val": 0, "max_val": 6}:
        name, options = "relu6", {}
    slope = options.pop("negative_slope", 0.01) if name == "leaky_relu" else 0.0
    options = {key: value for key, value in options.items() if (key, value) != ("approximate", "none")}
    found = (ours for ours, entry in TABLE.items() if (entry.function.__name__, entry.options) == (name, options))
    return next(((z, Activation(ours, slope)) for ours in found if is_number(slope)), None)


def _other_operand(user: Node, name: str, own: Node) -> Any:
    """Returns that of a sum or a product, which may be written over `own` but not over the other operand."""
    if user.name != name or len(user.args) != 2 or user.kwargs or (user.writes and user.args[0] is not own):
        return None
    first, second = user.args
    return second if first is own else first


def _is_private(node: Node) -> bool:
    """Whether nothing but its one user could tell if it were written over."""
    return node.is_new and len(node.users) == 1


def _addends(node: Node) -> tuple[Node, ...]:
    """Returns the two, if this is a sum of like tensors that keeps the dtype which they promote to."""
    if node.name != "add" or len(node.args) != 2 or node.kwargs or not all(map(is_float, (node, *node.args))):
        return ()
    a, b, total = (part.value for part in (*node.args, node))
    are_alike = a.shape == b.shape and a.device == b.device and torch.promote_types(a.dtype, b.dtype) is total.dtype
    return node.args if are_alike and (not node.writes or _is_private(node.args[0])) else ()


def _absorb_residual(match: Match, user: Node) -> bool:
    addends = _addends(user)
    if not addends or match.residual is not None or not has_strides(user.value, match.last.value.stride()):
        return False
    first, second = addends
    match.residual = second if first is match.last else first
    return True


def _absorb_addend(match: Match, addend: Any) -> bool:
    if match.shift is not None or not is_parameter(match, addend):
        return False
    if match.bias is None and match.scale is None:
        match.bias = unwidened(addend)
    else:
        match.shift = unwidened(addend)
    return True


def _absorb_factor(match: Match, factor: Any) -> bool:
    if match.scale is not None or match.shift is not None or not is_parameter(match, factor) or activation_of(factor):
        return False
    if match.weight is None and match.bias is None:
        match.weight = term_of(factor)
    else:
        match.scale = term_of(factor)
    return True


def _absorb_gate(match: Match, factor: Any) -> bool:
    if not is_operand(match, factor) or factor.value.shape != match.x.value.shape or factor.writes:
        return False
    if (opened := activation_of(factor)) is None:
        return False
    match.gate, match.activation = unwidened(opened[0]), opened[1]
    return True


def _absorb(match: Match, user: Node) -> bool:
    """Takes in the one call that uses the result so far, and returns whether it could."""
    is_open = match.activation.name is None and match.gate is None
    if not is_float(user) or user.value.shape != match.x.value.shape:
        return False
    if (applied := activation_of(user)) and is_open and applied[0] is match.last:
        match.activation = applied[1]
        return True
    if not match.dims:
        return is_open and _absorb_residual(match, user)
    if is_cast(user):
        return user.args[0] is match.last
    if not is_open:
        return False
    factor, addend = (_other_operand(user, name, match.last) for name in ("mul", "add"))
    return _absorb_addend(match, addend) or _absorb_gate(match, factor) or _absorb_factor(match, factor)


def _keeps_precision(match: Match, node: Node) -> bool:
    """The kernels compute in float64 only for float64 input."""
    return node.value.dtype is not torch.float64 or (match.total or match.x).value.dtype is torch.float64


def _can_walk(match: Match) -> bool:
    rank = match.x.value.dim()
    return rank > 0 and (len(match.dims) <= 1 or match.dims == tuple(range(rank - len(match.dims), rank)))


def replaced_by(match: Match) -> set[Node]:
    """The calls between the operands and the result. Those that have other users stay as well."""
    operands, replaced, pending = match.operands, set[Node](), [match.last]
    while pending:
        if (node := pending.pop()) not in operands and node not in replaced and node.function is not None:
            replaced.add(node)
            pending += node.operands
    return replaced


def _hidden(match: Match) -> set[Node]:
    return {match.core, *match.absorbed} - {match.last}


def is_exposed(node: Node, inside: Collection[Node] = ()) -> bool:
    """Whether it leaves the graph, as itself or as an alias, or may get a hook. Calls `inside` a match do not count."""
    others = (user for user in node.users if user not in inside)
    return any(user.function is None or user.writes or user.memory == node.memory for user in others)


def _hides_a_gradient(match: Match) -> bool:
    """A value that is still computed for another reader gets no gradient through the fused call."""
    replaced = replaced_by(match)
    return any(node.needs_gradient and is_exposed(node, replaced) for node in replaced - {match.last, match.total})


def _crosses_a_write(calls: list[Node], match: Match) -> bool:
    """The fused call reads its operands at another time than the forward did, so nothing may be written in between."""
    replaced, own = replaced_by(match), {match.core, match.total, *match.absorbed}
    places = [place for place, node in enumerate(calls) if node in replaced]
    others = [node for node in calls[places[0] : places[-1]] if node not in own]
    # Nor may a norm that updates statistics move past anything that reads them.
    return any(node.writes or any(read.memory in match.core.overwrites for read in node.operands) for node in others)


def _saves_what_is_overwritten(calls: list[Node], match: Match) -> bool:
    """Backward would then refuse to run, where torch's operators may have saved a copy or nothing."""
    if not match.last.needs_gradient:
        return False
    operands = match.channel_operands
    saved = match.operands - ({operands.running_mean, operands.running_var, operands.batches} if operands else set())
    if match.total is not None:
        saved = saved - {match.x, match.residual} | {match.total}
    elif match.activation.name in (None, "relu"):
        saved -= {match.residual}
    memory = {node.memory for node in saved}
    return any(node.overwrites & memory for node in calls[calls.index(match.last) + 1 :])


def _saves_a_residual_that_others_hold(match: Match) -> bool:
    residual = match.residual
    if match.dims or residual is None or match.activation.name in (None, "relu") or not match.absorbed:
        return False
    return match.last.needs_gradient and (not residual.is_new or is_exposed(residual, replaced_by(match)))


def _saves_a_frozen_norms_input(match: Match) -> bool:
    """A scale and a shift need no input in backward, and a ReLU needs only its result."""
    if match.call is None or match.call.from_input or not match.last.needs_gradient or not match.absorbed:
        return False
    weight = match.channel_operands.weight
    return (weight is None or not weight.needs_gradient) and match.activation.name not in (None, "relu")


def _fault(calls: list[Node], match: Match, earlier: list[Match]) -> str | None:
    """Why the fused call might differ from the calls that it would replace."""
    for other in earlier:
        taken = {other.total, *other.absorbed} - {None}
        if {match.last, match.total} & taken or match.operands & _hidden(other) or other.operands & _hidden(match):
            return "another norm is fused with the same call"
    if not _keeps_precision(match, match.last):
        return "it widens to float64"
    if _hides_a_gradient(match):
        return "a value inside it leaves the graph, or has a hook"
    if _saves_a_residual_that_others_hold(match):
        return "it would save a residual that torch does not, and that the caller could overwrite"
    if _saves_a_frozen_norms_input(match):
        return "it would save the input of a frozen norm, which torch need not"
    if _crosses_a_write(calls, match):
        return "an in-place operator, or a change of autocast or grad mode, comes in between"
    return "an operand is overwritten before backward" if _saves_what_is_overwritten(calls, match) else None


def _grown(match: Match, user: Node) -> Match | None:
    if not _absorb(grown := replace(match), user):
        return None
    in_parent = match.in_parent or not (user.in_child or is_cast(user))
    return replace(grown, last=user, absorbed=match.absorbed | {user}, in_parent=in_parent)


def _grow(calls: list[Node], match: Match, earlier: list[Match]) -> Match:
    while grown := next(filter(None, (_grown(match, user) for user in match.last.users)), None):
        fault = "the result has another user" if len(match.last.users) > 1 else _fault(calls, grown, earlier)
        if fault is not None:
            return replace(match, stopped_by=f"{grown.last.name} after it: {fault}")
        match = grown
    return match


def _is_needed_early(calls: list[Node], match: Match) -> bool:
    """Whether a call that stays uses the sum before the norm is complete."""
    replaced, gone = replaced_by(match), {match.last}
    for node in reversed(calls[: calls.index(match.last)]):
        if node in replaced and gone.issuperset(node.users):
            gone.add(node)
        elif match.total in node.operands or (match.total is not None and node in match.total.users):
            return True
    return False


def _with_sum(calls: list[Node], match: Match, earlier: list[Match]) -> Match:
    """A row norm takes in the addition that made its input."""
    total, addends = match.x, _addends(match.x)
    is_plain = bool(match.dims) and match.dims[-1] == total.value.dim() - 1 and match.last.value.is_contiguous()
    if not (addends and is_plain and total.value.is_contiguous()):
        return match
    grown = replace(match, x=addends[0], residual=addends[1], total=total)
    if total in grown.operands:
        return match
    grown.starts_early = _is_needed_early(calls, grown)
    fault = _fault(calls, grown, earlier)
    if grown.starts_early and any(node.function is not None for node in match.operands - {total}):
        fault = "the sum is needed before the norm's other operands"
    return grown if fault is None else replace(match, stopped_by=f"add before it: {fault}")


def find_norms(calls: list[Node], refusals: dict[Node, str]) -> list[Match]:
    """`refusals` gets the reason for each norm that is found but left."""
    matches: list[Match] = []
    for node in calls:
        if (match := norm_ending_at(node)) is None:
            continue
        fault = _fault(calls, match, matches) if _can_walk(match) else "its dimensions are not adjacent"
        if fault is not None:
            refusals[node] = fault
            continue
        match.in_parent = not node.in_child
        matches.append(_with_sum(calls, _grow(calls, match, matches), matches))
    return matches


def find_variances(calls: list[Node]) -> list[Match]:
    """Some norms divide by one in a formula of their own."""
    found = filter(is_variance, calls)
    return [Match(str(node.name), node.args[0], node, node, in_parent=not node.in_child) for node in found]

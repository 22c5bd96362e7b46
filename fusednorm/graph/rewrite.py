"""Turns a graph and its matches into steps to replay."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from fusednorm.graph.calls import call_for
from fusednorm.graph.match import Match
from fusednorm.graph.nodes import Graph, Node, mapped, nodes_in

# Given the ranks and memory orders of their arguments, these do the same at any size.
_SIZE_BLIND = {
    "add",
    "sub",
    "mul",
    "div",
    "number over",
    "pow",
    "square",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "mean",
    "cast",
}
_SIZE_BLIND |= {"permute", "var", "std", "linear", "relu", "relu6", "leaky_relu", "hardswish", "hardtanh", "sigmoid"}
_SIZE_BLIND |= {"silu", "gelu", "layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"}


class _Place(int):
    """Of a value, among those of a replay."""


def _filler(structure: Any, places: dict[Node, int]) -> Callable[[Sequence[Any]], Any]:
    """Makes `structure` with values in place of its nodes."""
    if isinstance(structure, Node):
        return itemgetter(places[structure])
    template = mapped(lambda leaf: _Place(places[leaf]) if isinstance(leaf, Node) else leaf, structure)
    if isinstance(template, tuple) and all(type(item) not in (tuple, list, dict) for item in template):
        return lambda values: [values[item] if type(item) is _Place else item for item in template]
    return lambda values: mapped(lambda leaf: values[leaf] if type(leaf) is _Place else leaf, template)


class Program:
    """It keeps no tensor, real or fake."""

    def __init__(self, graph: Graph, matches: Sequence[Match]) -> None:
        module = Node(None)
        calls: dict[Node, tuple[Any, ...]] = {node: (node.function, node.args, node.kwargs) for node in graph.calls}
        for match in matches:
            for node in match.core, *match.absorbed:
                del calls[node]
        calls |= {match.last: call_for(match, module) for match in matches}
        # Known calls that nothing uses any more are what the fused ones replaced. All others stay, in their order.
        needed, kept = set(nodes_in(graph.output)), list[Node]()
        for node in reversed(graph.calls):
            if node in calls and (
                node in needed
                or node.writes
                or node.name is None
                or any(m.core.writes and m.last is node for m in matches)
            ):
                kept.append(node)
                needed.update(nodes_in(calls[node][1:]))
        places = {node: place for place, node in enumerate([module, *graph.inputs, *reversed(kept)])}
        self.steps = [
            (function, _filler(args, places), _filler(kwargs, places) if kwargs else None)
            for function, args, kwargs in (calls[node] for node in reversed(kept))
        ]
        self.output = _filler(graph.output, places)
        self.returns_tuple = isinstance(graph.output, tuple)
        self.suits_any_size = not graph.reads_sizes and all(
            node.name in _SIZE_BLIND for node in graph.calls if node.follows_input
        )

    def __call__(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        values: list[Any] = [module, *tensors]
        for function, args, kwargs in self.steps:
            values.append(function(*args(values)) if kwargs is None else function(*args(values), **kwargs(values)))
        return tuple(self.output(values)) if self.returns_tuple else self.output(values)

"""Puts fused calls in place of the matches in a graph of Dynamo's."""

import operator
from collections.abc import Sequence

from torch import fx

from fusednorm import compat
from fusednorm.graph.calls import call_for
from fusednorm.graph.from_fx import Reading, fake_of
from fusednorm.graph.grow import replaced_by
from fusednorm.graph.match import Match
from fusednorm.graph.nodes import Node


def splice(graph: fx.Graph, reading: Reading, matches: Sequence[Match]) -> list[fx.Node]:
    """Returns the call for each match."""
    calls = []
    replaced = {node for match in matches for node in replaced_by(match)}
    for node in replaced.union(*(match.read_through for match in matches)):
        reading.pin_numbers(node)
    # Every call goes in before any result is replaced, since one match's result may be another's operand.
    results: dict[Node, fx.Node] = {}
    for_second_readers: dict[fx.Node, fx.Node] = {}
    for match in matches:
        function, *arguments = call_for(match)
        args, kwargs = compat.map_leaves(
            lambda leaf: reading.origins[leaf] if isinstance(leaf, Node) else leaf, arguments
        )
        with graph.inserting_before(reading.origins[match.total if match.total and match.starts_early else match.last]):
            call = results[match.last] = graph.call_function(function, args, kwargs)
            calls.append(call)
            call.meta = dict(reading.origins[match.last].meta)
            if match.total is not None:
                call.meta["example_value"] = tuple(fake_of(reading.origins[n]) for n in (match.last, match.total))
                results[match.last], results[match.total] = (
                    graph.call_function(operator.getitem, (call, index)) for index in (0, 1)
                )
            elif match.call is not None and match.call.has_two_readers:
                call.meta["example_value"] = (fake_of(reading.origins[match.last]),) * 2
                first, second = (graph.call_function(operator.getitem, (call, index)) for index in (0, 1))
                results[match.last], for_second_readers[first] = first, second
    for node, result in results.items():
        result.meta = result.meta or dict(reading.origins[node].meta)
        reading.origins[node].replace_all_uses_with(result)
    for origin in reversed(list(graph.nodes)):
        if reading.nodes.get(origin) in replaced and not origin.users:
            graph.erase_node(origin)
    places = {node: place for place, node in enumerate(graph.nodes)}
    for first, second in for_second_readers.items():
        second.meta = dict(first.meta)
        if len(first.users) == 2:  # both may have gone into one fused call
            max(first.users, key=places.__getitem__).replace_input_with(first, second)
    graph.lint()
    return calls

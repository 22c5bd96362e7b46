"""Tells whether the tensors behind a graph's norms are private: no write to one could escape autograd's notice.

Recomputing then needs no checksums. When in doubt, they are not private.
"""

from collections.abc import Iterable, Sequence

from fusednorm.graph import effects
from fusednorm.graph.from_fx import MAY_BE_VIEWS, Reading
from fusednorm.graph.match import Match
from fusednorm.graph.nodes import Node, nodes_in
from fusednorm.ops.traced import decoded, fused_norm


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return found


def _has_unseen_writes(reading: Reading, of_inputs: set[int | None]) -> bool:
    written, switches_grad = set[int | None](), False
    for node in reading.calls:
        origin = reading.origins[node]
        if "native_dropout" in str(origin.target):  # its node does not show whether it was training
            return True
        if not node.writes:
            continue
        if effects.updated_statistics(origin) is not None:
            if node.overwrites - of_inputs:  # torch updates running statistics without a trace
                return True
        elif effects.written_over(origin) is not None:
            written |= node.overwrites - of_inputs
        elif any(operand.value is not None for operand in node.operands):
            return True  # such as an autograd Function, a custom op or a hook
        else:
            switches_grad |= "autocast" not in str(origin.target) and "log_api_usage" not in str(origin.target)
    # `detach`, `.data` and a view as another dtype give the memory a name that autograd does not follow.
    aliases = [node for node in reading.calls if node.memory in written]
    are_followed = all(node.is_new or node.overwrites or node.name in MAY_BE_VIEWS for node in aliases)
    has_bit_casts = len({(node.memory, node.value.dtype) for node in aliases}) > len(written)
    return bool(written) and (switches_grad or has_bit_casts or not are_followed)


def keeps_its_tensors_private(reading: Reading, matches: Sequence[Match]) -> bool:
    """Given that no input has a `grad_fn`. An input is then read for a rebuild only as a norm's own operand."""
    of_inputs = {node.memory for node in reading.nodes.values() if node.function is None} - {None}
    (output,) = (origin for origin in reading.nodes if origin.op == "output")
    of_outputs = {reading.nodes[result].memory for result in output.all_input_nodes} - {None}
    as_written = [node for node in reading.calls if node.function is fused_norm]
    operands = {operand for node in as_written for operand in node.operands}.union(*(m.operands for m in matches))
    normalized = [operand for match in matches for operand in (match.x, match.gate) if operand is not None]
    for node in as_written:
        _, given = decoded(*node.args)
        normalized += nodes_in((given.x, getattr(given, "gate", None)))
    behind = _ancestors(operands) | {match.total for match in matches if match.total is not None}
    if any(node.memory in of_inputs for node in normalized) or any(node.memory in of_outputs for node in behind):
        return False
    return not _has_unseen_writes(reading, of_inputs)

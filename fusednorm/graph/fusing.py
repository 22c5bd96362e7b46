"""The one rewrite of Dynamo's graphs: for the fusing compiler, for other compilers, and for a converted forward."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from torch import fx

from fusednorm import compat
from fusednorm.graph import effects
from fusednorm.graph.calls import formula
from fusednorm.graph.from_fx import Reading
from fusednorm.graph.grow import find_norms, find_variances, replaced_by
from fusednorm.graph.match import Match
from fusednorm.graph.nodes import Node
from fusednorm.graph.privacy import keeps_its_tensors_private
from fusednorm.graph.readers import fitted_to_its_readers
from fusednorm.graph.splice import splice


class FusedCall(NamedTuple):
    match: Match
    core: fx.Node  # the node in which the norm was found; it has left the graph
    call: fx.Node


@dataclass
class Outcome:
    fused: list[FusedCall] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what was not fused, and why
    is_private: bool = False  # as `privacy.py` means it


def region_of(module: fx.GraphModule, checkpoint: fx.Node) -> fx.GraphModule:
    return cast(fx.GraphModule, module.get_submodule(cast(fx.Node, checkpoint.args[0]).target))  # type: ignore[arg-type]


def regions(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Yields the graph, and those of the checkpoints in it."""
    yield module
    for node in module.graph.nodes:
        if compat.is_checkpoint(node.target):
            yield from regions(region_of(module, node))


def _what_is_left(reading: Reading, matches: list[Match], refusals: dict[Node, str]) -> Iterator[str]:
    yield from (f"{formula(match)} apart from the {match.stopped_by}" for match in matches if match.stopped_by)
    yield from (f"a norm to torch: {reason}" for reason in refusals.values())
    known = {node for match in matches for node in replaced_by(match)} | set(refusals)
    for node in reading.calls:
        if node not in known and (node.name == "rsqrt" or str(node.name).endswith("_norm")):
            yield f"{node.name} to torch: no kernel suits its formula or its tensors"


def fuse(
    module: fx.GraphModule, accepts: Callable[[fx.Node], bool] = lambda core: True, takes_variances: bool = False
) -> Outcome:
    """Fuses each norm whose node it `accepts`. If it `takes_variances`, a graph with no norm has those replaced."""
    outcome = Outcome()
    for region in list(regions(module)):
        if any(map(effects.reshapes_in_place, region.graph.nodes)):
            outcome.left.append("every norm of a graph that changes a tensor's shape or requires_grad in place")
            continue
        reading, refusals = Reading(region.graph, compat.in_marked_modules(compat.EXCLUDED)), dict[Node, str]()
        matches = find_norms(reading.calls, refusals)
        if not matches and takes_variances and region is module:
            matches = find_variances(reading.calls)
        matches = [fitted_to_its_readers(match) for match in matches if accepts(reading.origins[match.core])]
        outcome.left.extend(_what_is_left(reading, matches, refusals))
        outcome.is_private |= region is module and keeps_its_tensors_private(reading, matches)
        for match, call in zip(matches, splice(region.graph, reading, matches), strict=True):
            outcome.fused.append(FusedCall(match, reading.origins[match.core], call))
        region.recompile()
    return outcome

"""Fuses a converted model's norms in Dynamo's graph, before another compiler, such as Inductor, gets it."""

import hashlib
from functools import cache
from pathlib import Path

from torch import fx

from fusednorm import compat
from fusednorm.graph.calls import fused_frozen, fused_rows
from fusednorm.graph.from_fx import fake_of
from fusednorm.graph.fusing import Outcome, fuse, regions
from fusednorm.graph.marks import mark_what_follows, with_a_cheaper_sum, within_depth
from fusednorm.graph.match import Match
from fusednorm.ops import dispatch
from fusednorm.ops.traced import fused_norm


@cache
def _version() -> str:
    """Returns a hash of all the code that decides what a call is traced into."""
    package = Path(__file__).parents[1]
    paths = [
        path for folder in ("compat", "graph", "kernels", "ops") for path in sorted(package.glob(f"{folder}/*.py"))
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _is_a_factor(match: Match) -> bool:
    """Inductor rebuilds its own norm's result for a product, as in squeeze-excite, so ours must not be saved either."""
    return not match.dims and match.residual is None and any(user.name == "mul" for user in match.last.users)


def _is_converted(core: fx.Node) -> bool:
    """The user did not ask for the fusing compiler, so a norm that was never converted stays torch's."""
    return core.target is fused_norm or compat.in_converted_modules(core)


def own_calls(module: fx.GraphModule) -> list[fx.Node]:
    nodes = [node for region in regions(module) for node in region.graph.nodes]
    return [node for node in nodes if node.target in (fused_norm, fused_rows, fused_frozen)]


def mark_for_the_compiler(module: fx.GraphModule, outcome: Outcome) -> None:
    """Tells each call whether it is to be recomputed, and AOTAutograd's cache what it will be traced into."""
    is_recomputed = compat.in_marked_modules(compat.RECOMPUTES)
    asked = [fused for fused in outcome.fused if is_recomputed(fused.core)]
    recomputed = within_depth(asked)
    for call in with_a_cheaper_sum(asked):
        call.update_kwarg("recompute_sum", True)
    for match, _, call in outcome.fused:
        is_rebuilt_anyway = _is_a_factor(match) and call.kwargs.get("generates_code", True)
        call.update_kwarg("recompute", call in recomputed or is_rebuilt_anyway)
    has_exclusions = bool(recomputed) and any(map(compat.in_marked_modules(compat.EXCLUDED), module.graph.nodes))
    if recomputed:
        mark_what_follows(module.graph, recomputed, takes_activations=not has_exclusions)
    for call in own_calls(module):
        backends = {dispatch.choose(fake.device)[0] for fake in compat.tensors_in(fake_of(call))}
        call.update_kwarg("stamp", stamp := f"{_version()} {sorted(backends)} {bool(recomputed)} {has_exclusions}")
        call.meta.update(is_wrapped=True, user_cache_hash=stamp)
    for region in regions(module):
        region.recompile()


def fuse_converted(module: fx.GraphModule) -> None:
    mark_for_the_compiler(module, fuse(module, _is_converted))

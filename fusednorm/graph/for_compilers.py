"""Fuses a converted model's norms in Dynamo's graph, before another compiler, such as Inductor, gets it."""

import hashlib
from functools import cache
from pathlib import Path

from torch import fx

from fusednorm import compat
from fusednorm.graph import effects
from fusednorm.graph.calls import fused_frozen, fused_rows
from fusednorm.graph.from_fx import Reading, fake_of
from fusednorm.graph.grow import find_norms
from fusednorm.graph.match import Match
from fusednorm.graph.splice import splice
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
    return not match.dims and any(user.name == "mul" for user in match.last.users)


def fuse_converted(module: fx.GraphModule) -> None:
    if not any(map(effects.reshapes_in_place, module.graph.nodes)):
        reading = Reading(module.graph, compat.in_marked_modules(compat.EXCLUDED))
        # The user did not ask for the fusing compiler, so a norm that was never converted stays torch's.
        matches = [
            match
            for match in find_norms(reading.calls, {})
            if match.core.function is fused_norm or compat.in_converted_modules(reading.origins[match.core])
        ]
        is_recomputed = compat.in_marked_modules(compat.RECOMPUTES)
        recomputed = [is_recomputed(reading.origins[match.core]) or _is_a_factor(match) for match in matches]
        for call, recompute in zip(splice(module.graph, reading, matches), recomputed, strict=True):
            call.update_kwarg("recompute", recompute)
    for node in module.graph.nodes:
        if node.target in (fused_norm, fused_rows, fused_frozen):
            backends = {dispatch.choose(fake.device)[0] for fake in compat.tensors_in(fake_of(node))}
            node.update_kwarg("stamp", stamp := " ".join([_version(), *sorted(backends)]))
            node.meta.update(is_wrapped=True, user_cache_hash=stamp)  # AOTAutograd then caches the graph
        elif compat.is_checkpoint(node.target):
            fuse_converted(module.get_submodule(node.args[0].target))  # type: ignore[arg-type]
    module.recompile()

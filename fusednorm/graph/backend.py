"""`torch.compile(model, backend="fusednorm")`: fuses norms with their neighbours, and then runs the graph eagerly."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx

from fusednorm import compat
from fusednorm.graph import cuda_graphs
from fusednorm.graph.calls import formula
from fusednorm.graph.from_fx import fake_of
from fusednorm.graph.fusing import Outcome, fuse, regions
from fusednorm.graph.running import eagerly
from fusednorm.ops.dispatch import logger
from fusednorm.ops.traced import fused_norm
from fusednorm.recompute.dropping import NORMS_ONLY, Recomputing

_NOTHING_FOUND = (
    "fusednorm's compiler found no norm to fuse. Set the 'fusednorm' logger to INFO to see what it refused. "
    "Dynamo skips some code, such as Hugging Face's checkpointed layers; fusednorm.convert(model) reaches that."
)
# For each call of torch.compile, how many norms all its graphs have had so far.
_found: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _logged(module: fx.GraphModule, outcome: Outcome) -> int:
    """Returns how many norms will run on the kernels."""
    calls = {fused.call for fused in outcome.fused}
    written = [n for region in regions(module) for n in region.graph.nodes if n.target is fused_norm and n not in calls]
    fused = [formula(fused.match) for fused in outcome.fused] + ["a call as it was written"] * len(written)
    for verb, texts in ("fused", fused), ("left", outcome.left):
        for text, times in Counter(texts).items():
            logger.info("%s %d × %s", verb, times, text)
    return len(fused)


def _warning_when_run_again(forward: Callable[..., Any], compilation: Any) -> Callable[..., Any]:
    """By its second step, every graph of the model has been seen."""
    runs = 0

    def counted(*inputs: Any) -> Any:
        nonlocal runs
        runs += not compat.is_tracing(inputs)
        if runs == 2 and not _found[compilation]:
            warnings.warn(_NOTHING_FOUND, stacklevel=2)
        return forward(*inputs)

    return counted


def _recomputing(module: fx.GraphModule, mark: bool | str, is_private: bool) -> Callable[..., Any]:
    fakes = map(fake_of, module.graph.find_nodes(op="placeholder"))
    places = [place for place, fake in enumerate(fakes) if getattr(fake, "requires_grad", False)]
    forward = eagerly(module)

    def run(*inputs: Any) -> Any:
        with Recomputing(mark, is_private and all(inputs[place].is_leaf for place in places)):
            return forward(*inputs)

    return run


def fuse_norms(
    module: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None, **_: Any
) -> Callable[..., Any]:
    """Returns the graph with its norms fused. Of torch's `mode` and `options`, it heeds only a wish for CUDA graphs."""
    if not compat.FUSING.is_available():
        return eagerly(module)
    nodes = [node for region in module.modules() if isinstance(region, fx.GraphModule) for node in region.graph.nodes]
    recomputes = any(map(compat.in_marked_modules(compat.RECOMPUTES), nodes))
    mark = NORMS_ONLY if any(map(compat.in_marked_modules(compat.EXCLUDED), nodes)) else True
    fused = _logged(module, outcome := fuse(module))
    compilation = compat.current_compilation()
    is_first = compilation not in _found
    _found[compilation] = _found.get(compilation, 0) + fused
    if mode in cuda_graphs.MODES and cuda_graphs.can_replay(module):
        forward = cuda_graphs.replayed(module, example_inputs, outcome)
    elif recomputes:
        forward = _recomputing(module, mark, outcome.is_private)
    else:
        forward = eagerly(module)
    if fused or not is_first:
        return forward
    if compat.is_under_a_skipped_forward() or module.compile_subgraph_reason.graph_break:  # type: ignore[union-attr]
        return _warning_when_run_again(forward, compilation)
    warnings.warn(_NOTHING_FOUND, stacklevel=2)
    return forward

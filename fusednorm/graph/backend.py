"""`torch.compile(model, backend="fusednorm")`: fuses norms with their neighbours, and then runs the graph eagerly."""

import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from fusednorm import compat
from fusednorm.graph import effects
from fusednorm.graph.calls import formula
from fusednorm.graph.from_fx import Reading, fake_of
from fusednorm.graph.grow import find_norms, find_variances, replaced_by
from fusednorm.graph.nodes import Node
from fusednorm.graph.splice import splice
from fusednorm.ops.dispatch import logger
from fusednorm.ops.traced import fused_norm
from fusednorm.recompute.dropping import NORMS_ONLY, recomputing

_NOTHING_FOUND = (
    "fusednorm's compiler found no norm to fuse. Set the 'fusednorm' logger to INFO to see what it refused. "
    "Dynamo skips some code, such as Hugging Face's checkpointed layers; fusednorm.convert(model) reaches that."
)
# For each call of torch.compile, how many norms all its graphs have had so far.
_found: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _checkpointing(buffer_places: set[int], context: dict[str, Any]) -> Callable[..., Any]:
    """Dynamo makes arguments of the buffers that a region updates, and a checkpoint refuses those once they change."""

    def checkpointed(region: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        buffers = {place: arguments[place] for place in buffer_places}
        others = [None if place in buffers else argument for place, argument in enumerate(arguments)]
        return checkpoint(lambda *inputs: region(*map(buffers.get, count(), inputs)), *others, **options | context)

    return checkpointed


def _may_be_a_buffer(fake: Any) -> bool:
    """torch's BatchNorm updates its running statistics without a trace."""
    return isinstance(fake, Tensor) and not fake.requires_grad and (compat.was_written(fake) or fake.dim() == 1)


def _checkpointed(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Makes each checkpoint a real one. Run eagerly, Dynamo's would draw other random numbers when it recomputes."""
    for node in module.graph.nodes:
        if compat.is_checkpoint(node.target):
            region, fakes = module.get_submodule(node.args[0].target), map(fake_of, node.args[1:])
            buffer_places = {place for place, fake in enumerate(fakes) if _may_be_a_buffer(fake)}
            node.target = _checkpointing(buffer_places, compat.checkpoint_options(region))
            yield cast(fx.GraphModule, region)


def leaving_modes_on_error(module: fx.GraphModule) -> Callable[..., Any]:
    """In a graph, a `with` block is two calls, and an error between them would skip the second."""
    module.code  # noqa: B018 (until this is read, `forward` is a stub that would lose the traceback)
    if not any(re.search("_enter_|grad_enabled", getattr(node.target, "__name__", "")) for node in module.graph.nodes):
        return module.forward

    def run(*inputs: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        try:
            return module.forward(*inputs)
        except BaseException as error:
            frames = [
                frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_locals.get("self") is module
            ]
            for value in reversed([value for frame in frames for value in frame.f_locals.values()]):
                if isinstance(value, torch.autocast | torch.inference_mode):
                    value.__exit__(None, None, None)
            torch.set_grad_enabled(was_enabled)
            raise

    return run


def fuse(module: fx.GraphModule, fused: Counter[str], left: Counter[str], takes_variances: bool = False) -> None:
    """Rewrites the graph, and counts what it `fused` and `left`."""
    written = {node for node in module.graph.nodes if node.target is fused_norm}
    if any(map(effects.reshapes_in_place, module.graph.nodes)):
        left["every norm of a graph that changes a tensor's shape or requires_grad in place"] += 1
    else:
        reading, refusals = Reading(module.graph, compat.in_marked_modules(compat.EXCLUDED)), dict[Node, str]()
        matches = find_norms(reading.calls, refusals) or (find_variances(reading.calls) if takes_variances else [])
        fused.update(map(formula, matches))
        left.update(f"{formula(match)} apart from the {match.stopped_by}" for match in matches if match.stopped_by)
        left.update(f"a norm to torch: {reason}" for reason in refusals.values())
        known = {node for match in matches for node in replaced_by(match)} | set(refusals)
        for node in reading.calls:
            if node not in known and (node.name == "rsqrt" or str(node.name).endswith("_norm")):
                left[f"{node.name} to torch: no kernel suits its formula or its tensors"] += 1
        splice(module.graph, reading, matches)
    fused.update("a call as it was written" for node in module.graph.nodes if node in written)
    for inner in _checkpointed(module):
        fuse(inner, fused, left)
    module.recompile()


def _without_fusing(module: fx.GraphModule) -> Callable[..., Any]:
    for inner in _checkpointed(module):
        _without_fusing(inner)
    module.recompile()
    return leaving_modes_on_error(module)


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


def fuse_norms(module: fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Returns the graph with its norms fused. `mode` and `options` are accepted, as by torch's, and ignored."""
    if not compat.FUSING.is_available():
        return _without_fusing(module)
    nodes = [node for region in module.modules() if isinstance(region, fx.GraphModule) for node in region.graph.nodes]
    recomputes = any(map(compat.in_marked_modules(compat.RECOMPUTES), nodes))
    mark = NORMS_ONLY if any(map(compat.in_marked_modules(compat.EXCLUDED), nodes)) else True
    fused, left = Counter[str](), Counter[str]()
    fuse(module, fused, left)
    for verb, counts in ("fused", fused), ("left", left):
        for text, times in counts.items():
            logger.info("%s %d × %s", verb, times, text)
    compilation = compat.current_compilation()
    is_first = compilation not in _found
    _found[compilation] = _found.get(compilation, 0) + fused.total()
    forward = leaving_modes_on_error(module)
    forward = partial(recomputing, mark, forward) if recomputes else forward
    if fused or not is_first:
        return forward
    if compat.is_under_a_skipped_forward() or module.compile_subgraph_reason.graph_break:  # type: ignore[union-attr]
        return _warning_when_run_again(forward, compilation)
    warnings.warn(_NOTHING_FOUND, stacklevel=2)
    return forward

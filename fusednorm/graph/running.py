"""Runs a graph of Dynamo's operator by operator, with the effects that the code itself would have had."""

import re
import traceback
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from fusednorm import compat
from fusednorm.graph.from_fx import fake_of
from fusednorm.graph.fusing import region_of, regions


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


def _with_real_checkpoints(module: fx.GraphModule) -> None:
    """Run eagerly, Dynamo's would draw other random numbers when they recompute."""
    for node in module.graph.nodes:
        if compat.is_checkpoint(node.target):
            buffer_places = {place for place, fake in enumerate(map(fake_of, node.args[1:])) if _may_be_a_buffer(fake)}
            node.target = _checkpointing(buffer_places, compat.checkpoint_options(region_of(module, node)))
    module.recompile()


def _leaving_modes_on_error(module: fx.GraphModule) -> Callable[..., Any]:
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


def eagerly(module: fx.GraphModule) -> Callable[..., Any]:
    for region in list(regions(module)):
        _with_real_checkpoints(region)
    return _leaving_modes_on_error(module)

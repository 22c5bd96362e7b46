"""Runs a converted class's own forward through Dynamo and the matcher, or as it was written if that fails."""

import random
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat
from fusednorm.graph.assumptions import Assumptions
from fusednorm.graph.backend import fuse, leaving_modes_on_error
from fusednorm.ops import dispatch

# Of one class: its widths and settings, in each dtype and mode. Further kinds of call run as they were written.
MOST_GRAPHS = 64
MOST_RESTARTS = 16  # each after a change to a class that the forward uses
# Dynamo's defaults spare guards that one model does not need, but that all the modules of a class do.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "force_parameter_static_shapes": False,
    "force_nn_module_property_static_shapes": False,
    "optimize_ddp": False,
    "suppress_errors": False,
    "recompile_limit": MOST_GRAPHS,
}
_NOT_TRACED = object()
_tracing = threading.RLock()  # in torch 2.11, Dynamo's settings are those of all threads
_entries = count()
# For each module, why each kind of call could not be traced.
_failures = WeakIdKeyDictionary()

Forward = Callable[..., Any]


def _entry_to(forward: Forward) -> Forward:
    """It has code of its own, since Dynamo keeps its graphs and its limit on them with the code."""

    def entry(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return forward(module, *args, **kwargs) if torch.compiler.is_dynamo_compiling() else _NOT_TRACED

    entry.__code__ = entry.__code__.replace(co_name=f"converted_forward_{next(_entries)}")
    return entry


def _compile_and_run(
    entry: Forward, use: Callable[[fx.GraphModule], Forward], kept: Assumptions, *arguments: Any
) -> Any:
    def backend(graph: fx.GraphModule, example_inputs: Any) -> Forward:
        kept.add_graph(graph)
        return use(graph)

    options: dict[str, Any] = {"guard_filter_fn": kept.add_guards}
    with _tracing, compat.dynamo_settings(_SETTINGS), compat.cuda_left_uninitialised():
        return torch.compile(entry, backend=backend, fullgraph=True, options=options)(*arguments)


def _fused(graph: fx.GraphModule) -> Forward:
    fuse(graph, Counter(), Counter(), takes_variances=True)
    return leaving_modes_on_error(graph)


def reason_for(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    headline = str(cause).strip().partition("\n")[0].removeprefix("NotImplementedError: ")
    return f"its forward cannot be traced: {headline or type(cause).__name__}"


def graph_of(forward: Forward, module: nn.Module, args: Any, kwargs: Any, read: Callable[[fx.Graph], Any]) -> Any:
    """What `read` makes of the forward's graph, whose last call is not the forward's. None of it is run."""

    def stopping(graph: fx.GraphModule) -> Forward:
        def stop(*inputs: Any) -> None:
            raise InterruptedError(found)

        found = read(graph.graph)
        return stop

    def with_an_operator(*arguments: Any, **keywords: Any) -> Any:  # Dynamo makes no graph of a forward with none
        return forward(*arguments, **keywords), torch.empty(())

    drawn = random.getstate()  # Dynamo draws a forward's random numbers before it runs the graph
    try:
        _compile_and_run(_entry_to(with_an_operator), stopping, Assumptions(), module, args, kwargs)
    except InterruptedError as stop:
        return stop.args[0]
    finally:
        random.setstate(drawn)


def obstacle_for(module: nn.Module) -> str | None:
    """Why some of this module's calls run as they were written, if they do."""
    if not compat.dynamo_is_on():
        return "torch.compile is switched off"
    return next(iter(_failures.get(module, {}).values()), None)


def _can_be_traced(values: tuple[Any, ...]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors or compat.is_watched() or any(compat.with_memory(tensor) is not tensor for tensor in tensors):
        return False
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return dispatch.choose(tensors[0].device)[0] != "torch" and compat.dynamo_is_on()


class TracedForward:
    """All the modules of a class share its graphs, and Dynamo's guards tell which one suits a call."""

    def __init__(self, forward: Forward, is_given_the_ranks: bool = False) -> None:
        self.forward, self.entry, self.assumptions = forward, _entry_to(forward), Assumptions(is_given_the_ranks)
        self.restarts, self.exhausted = 0, ""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_watched = compat.is_watched() or bool(module._modules and compat.has_global_hooks())
        if compat.as_in_forward("watchers", is_watched) or dispatch.requested_backend() == "torch":
            return self.forward(module, *args, **kwargs)
        if not is_watched:
            return self._traced(module, args, kwargs)
        with compat.unwatched():  # a checkpoint is recomputing what its forward ran unwatched
            return self._traced(module, args, kwargs)

    def _traced(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.assumptions.still_hold():
            self.entry, self.assumptions = _entry_to(self.forward), Assumptions(self.assumptions.is_given_the_ranks)
            self.restarts += 1
            self.exhausted = "its class keeps changing" if self.restarts > MOST_RESTARTS else ""
        result = compat.run_if_compiled(self.entry, module, args, kwargs)
        return self._first_of_its_kind(module, args, kwargs) if result is _NOT_TRACED else result

    def _first_of_its_kind(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, entry = (*args, *kwargs.values()), self.entry
        kind: Hashable = (module.training, torch.is_grad_enabled(), *kwargs, *map(type, values))
        if kind in _failures.get(module, ()):
            return self.forward(module, *args, **kwargs)
        others = [type(v).__name__ for v in values if isinstance(v, Tensor) and type(v) not in compat.PLAIN_TENSORS]
        if not (reason := f"its input is a {others[0]}" if others else self.exhausted):
            if not _can_be_traced(values):
                return self.forward(module, *args, **kwargs)
            try:
                return _compile_and_run(entry, _fused, self.assumptions, module, args, kwargs)
            except Exception as error:
                frames = traceback.walk_tb(error.__traceback__)
                if any(frame.f_code.co_name == entry.__code__.co_name for frame, _ in frames):
                    raise  # the graph began to run, and may have had effects
                if "RecompileLimit" in type(error).__name__:
                    self.exhausted = f"its class has had {MOST_GRAPHS} other kinds of call"
                reason = self.exhausted or reason_for(error)
        result = self.forward(module, *args, **kwargs)  # if this raises, the fault was the caller's
        _failures.setdefault(module, {})[kind] = reason
        dispatch.logger.debug("%s runs as it was written, since %s", type(module).__name__, reason)
        return result

"""Runs a converted class's own forward through Dynamo and the matcher, or as it was written if that fails."""

import random
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat
from fusednorm.graph.assumptions import Assumptions
from fusednorm.graph.bytecode import reach_of
from fusednorm.graph.fusing import fuse
from fusednorm.graph.running import eagerly
from fusednorm.ops import dispatch

MOST_RESTARTS = 16  # each after a change to a class that the forward uses
MOST_TRACES = 8  # of one module for one kind of call. It needs more only if something that it reads keeps changing
_ARGUMENTS = r"L\['(args|kwargs)'\]"  # as Dynamo names those of an entry
_NOT_TRACED = object()
_entries = count()
# For each module and kind of call: why it could not be traced, and how often it has been.
_failures, _traces = WeakIdKeyDictionary(), WeakIdKeyDictionary()

Forward = Callable[..., Any]


def _entry_to(forward: Forward) -> Forward:
    """Returns a caller with code of its own, since Dynamo keeps its graphs and its limit on them with the code."""

    def entry(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return forward(module, *args, **kwargs) if torch.compiler.is_dynamo_compiling() else _NOT_TRACED

    entry.__code__ = entry.__code__.replace(co_name=f"converted_forward_{next(_entries)}")
    return entry


class _Fuser:
    """Dynamo keeps this for good, so it must not hold the classes that were traced."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions: Assumptions = weakref.proxy(assumptions)

    def backend(self, graph: fx.GraphModule, example_inputs: Any) -> Forward:
        self.assumptions.add_graph(graph)
        fuse(graph, takes_variances=True)
        return eagerly(graph)

    def guard_filter(self, guards: Sequence[Any]) -> list[bool]:
        return self.assumptions.add_guards(guards)


def _draws_from_python(module: nn.Module) -> bool:
    return "random" in reach_of(module).names


def _compile_and_run(entry: Forward, fuser: _Fuser, dynamic: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    options: dict[str, Any] = {"guard_filter_fn": fuser.guard_filter}
    with compat.isolated_trace(dynamic, _draws_from_python(module)):
        return torch.compile(entry, backend=fuser.backend, fullgraph=True, options=options)(module, args, kwargs)


def reason_for(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    headline = str(cause).strip().partition("\n")[0].removeprefix("NotImplementedError: ")
    return f"its forward cannot be traced: {headline or type(cause).__name__}"


class _Traced(Exception):
    """Raised in place of running a graph that was only to be read."""


def _stop(*inputs: Any) -> None:
    raise _Traced


class _Reader(_Fuser):
    def __init__(self, assumptions: Assumptions, read: Callable[[fx.Graph], Any]) -> None:
        super().__init__(assumptions)
        self.read, self.found = read, None

    def backend(self, graph: fx.GraphModule, example_inputs: Any) -> Forward:
        self.assumptions.add_graph(graph)
        self.found = self.read(graph.graph)
        return _stop


def graph_of(forward: Forward, module: nn.Module, args: Any, kwargs: Any, read: Callable[[fx.Graph], Any]) -> Any:
    """Returns what `read` makes of the forward's graph, whose last call is not the forward's. None of it is run."""

    def with_an_operator(*arguments: Any, **keywords: Any) -> Any:  # Dynamo makes no graph of a forward with none
        return forward(*arguments, **keywords), torch.empty(())

    assumptions = Assumptions()
    reader = _Reader(assumptions, read)
    drawn = random.getstate()
    with suppress(_Traced):
        _compile_and_run(_entry_to(with_an_operator), reader, "", module, args, kwargs)
    if _draws_from_python(module):  # Dynamo draws a forward's numbers before it runs the graph
        random.setstate(drawn)
    return reader.found


def obstacle_for(module: nn.Module) -> str | None:
    """Returns why some of this module's calls run as they were written, if they do."""
    return compat.obstacle_to_tracing() or next(iter(_failures.get(module, {}).values()), None)


def _can_be_traced(values: tuple[Any, ...]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors or compat.is_watched() or any(compat.with_memory(tensor) is not tensor for tensor in tensors):
        return False
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return dispatch.choose(tensors[0].device)[0] != "torch" and compat.obstacle_to_tracing() is None


def _kind_of_call(module: nn.Module, values: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    modes = module.training, torch.is_grad_enabled(), compat.any_autocast_enabled()
    kinds: list[Any] = [(type(v), v.dtype, v.dim()) if isinstance(v, Tensor) else type(v) for v in values]
    return modes, tuple(kwargs), tuple(kinds)


class TracedForward:
    """All the modules of a class share its graphs, and Dynamo's guards tell which one suits a call."""

    def __init__(self, forward: Forward, is_given_the_ranks: bool = False) -> None:
        self.forward, self.entry, self.assumptions = forward, _entry_to(forward), Assumptions(is_given_the_ranks)
        self.restarts, self.exhausted, self.has_graphs = 0, "", False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_watched = compat.is_watched()
        runs_as_written = (
            is_watched
            or compat.is_debugged()
            or not compat.has_default_stance()
            or bool(module._modules and compat.has_global_hooks())
        )
        if compat.as_in_forward("watchers", runs_as_written) or dispatch.requested_backend() == "torch":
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
        result = compat.run_if_compiled(self.entry, module, args, kwargs) if self.has_graphs else _NOT_TRACED
        if result is not _NOT_TRACED:
            return result
        values = (*args, *kwargs.values())
        kind = _kind_of_call(module, values, kwargs)
        if kind in _failures.get(module, ()):
            return self.forward(module, *args, **kwargs)
        result, reason = self._trace(module, kind, args, kwargs)
        if result is not _NOT_TRACED:
            return result
        result = self.forward(module, *args, **kwargs)  # if this raises, the fault was the caller's
        if reason:
            _failures.setdefault(module, {})[kind] = reason
            dispatch.logger.debug("%s runs as it was written, since %s", type(module).__name__, reason)
        return result

    def _trace(self, module: nn.Module, kind: Hashable, args: Any, kwargs: Any) -> tuple[Any, str]:
        """Returns the call's result; or `_NOT_TRACED`, with the reason if that will hold for later calls too."""
        values, entry, traces = (*args, *kwargs.values()), self.entry, _traces.setdefault(module, Counter())
        for value in values:
            if isinstance(value, Tensor) and type(value) not in compat.PLAIN_TENSORS:
                return _NOT_TRACED, f"its input is a {type(value).__name__}"
        if self.exhausted or not _can_be_traced(values):
            return _NOT_TRACED, self.exhausted
        if traces[kind] >= MOST_TRACES:
            return _NOT_TRACED, "something that its forward reads keeps changing"
        traces[kind] += 1
        fuser, self.has_graphs = _Fuser(self.assumptions), True
        with compat.signals_deferred():
            try:
                return _compile_and_run(entry, fuser, _ARGUMENTS, module, args, kwargs), ""
            except Exception as error:
                frames = traceback.walk_tb(error.__traceback__)
                if any(frame.f_code.co_name == entry.__code__.co_name for frame, _ in frames):
                    raise  # the graph began to run, and may have had effects
                if "RecompileLimit" in type(error).__name__:
                    self.exhausted = f"its class has had {compat.MOST_GRAPHS} other kinds of call"
                return _NOT_TRACED, self.exhausted or reason_for(error)

"""Times the calls of a torch step that fusednorm could replace."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat, measuring
from fusednorm.comparison.trial import Trial

_ADDITIONS = {"add", "iadd", "radd"}
_FUSIBLE = _ADDITIONS | {"mul", "imul", "rmul", "relu", "relu6", "hardtanh", "leaky_relu"}
_FUSIBLE |= {"silu", "gelu", "hardswish", "sigmoid"}


@dataclass
class _Call:
    name: str
    counts: bool = False
    moments: list[Any] = field(default_factory=list)  # at which it begins and ends, forward and backward


class _Timer(TorchFunctionMode):
    def __init__(self, now: Callable[[], Any]) -> None:
        super().__init__()
        self.now, self.depth_in_norms = now, 0
        self.calls, self.makers, self.nodes = list[_Call](), WeakIdKeyDictionary(), set[Any]()

    def _new_nodes(self, node: Any) -> Iterator[Any]:
        if node is not None and node not in self.nodes and not hasattr(node, "variable"):
            self.nodes.add(node)
            yield node
            for earlier, _ in node.next_functions:
                yield from self._new_nodes(earlier)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = compat.tensors_in([args, kwargs])
        self.nodes.update(tensor.grad_fn for tensor in inputs)
        call = _Call(getattr(function, "__name__", "").strip("_"), moments=[self.now()])
        result = function(*args, **kwargs or {})
        call.moments.append(self.now())
        makers = [self.makers[tensor] for tensor in inputs if tensor in self.makers]
        if self.depth_in_norms or call.name.endswith(
            ("layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm")
        ):
            for maker in call, *(maker for maker in makers if maker.name in _ADDITIONS):
                maker.counts = True
        else:
            call.counts = call.name in _FUSIBLE and any(maker.counts for maker in makers)

        def note(*_: Any) -> None:
            call.moments.append(self.now())

        for tensor in compat.tensors_in(result):
            self.makers[tensor] = call
            for node in self._new_nodes(tensor.grad_fn):
                node.register_prehook(note)
                node.register_hook(note)
        self.calls.append(call)
        return result

    def enters(self, *_: Any) -> None:
        self.depth_in_norms += 1

    def leaves(self, *_: Any) -> None:
        self.depth_in_norms -= 1


def _moment(device: torch.device) -> Any:
    """Waiting for a GPU after each call would make every short one look long."""
    if device.type == "cpu":
        return measuring.now(device)
    (event := torch.Event(device, enable_timing=True)).record()
    return event


def _between(moments: list[Any]) -> float:
    pairs = zip(moments[::2], moments[1::2], strict=False)
    return sum(start.elapsed_time(end) if isinstance(start, torch.Event) else end - start for start, end in pairs)


def share_of_norms(trial: Trial, norms: Collection[nn.Module]) -> float:
    """Of the time in all of a step's operators: that in norms, and in the activations and additions next to them."""
    timer = _Timer(lambda: _moment(trial.device))

    def timed(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks, timer:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(timer.enters))
                hooks.enter_context(norm.register_forward_hook(timer.leaves))
            output = trial.call(*args, **kwargs)
        timer.nodes.clear()
        return output

    replace(trial, call=timed).seconds()
    times = [(call.counts, _between(call.moments)) for call in timer.calls]
    return sum(time for counts, time in times if counts) / (sum(time for _, time in times) or 1)

"""Times the calls of a torch step that fusednorm could replace."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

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
    seconds: float = 0.0  # forward and backward


class _Timer(TorchFunctionMode):
    def __init__(self, now: Callable[[], float]) -> None:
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
        call, start = _Call(getattr(function, "__name__", "").strip("_")), self.now()
        result = function(*args, **kwargs or {})
        call.seconds = self.now() - start
        makers = [self.makers[tensor] for tensor in inputs if tensor in self.makers]
        if self.depth_in_norms or call.name.endswith(
            ("layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm")
        ):
            for maker in call, *(maker for maker in makers if maker.name in _ADDITIONS):
                maker.counts = True
        else:
            call.counts = call.name in _FUSIBLE and any(maker.counts for maker in makers)

        def begins(*_: Any) -> None:
            call.seconds -= self.now()

        def ends(*_: Any) -> None:
            call.seconds += self.now()

        for tensor in compat.tensors_in(result):
            self.makers[tensor] = call
            for node in self._new_nodes(tensor.grad_fn):
                node.register_prehook(begins)
                node.register_hook(ends)
        self.calls.append(call)
        return result

    def enters(self, *_: Any) -> None:
        self.depth_in_norms += 1

    def leaves(self, *_: Any) -> None:
        self.depth_in_norms -= 1


def seconds_in_norms(trial: Trial, norms: Collection[nn.Module]) -> float:
    """In one step: in these modules, in torch's norm functions, and in the activations and additions next to them."""
    timer = _Timer(lambda: measuring.now(trial.device))

    def timed(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as hooks, timer:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(timer.enters))
                hooks.enter_context(norm.register_forward_hook(timer.leaves))
            output = trial.call(*args, **kwargs)
        timer.nodes.clear()
        return output

    replace(trial, call=timed).seconds()
    return sum(call.seconds for call in timer.calls if call.counts)

"""One step of a private copy of a user's model, which can be repeated, timed and checked."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusednorm import compat, measuring
from fusednorm.comparison.holders import Holders, holders_behind

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
MOST_SAMPLED = 2**14  # values of a tensor, so that keeping results takes no copy of the gradients


@contextmanager
def forked_randomness(device: torch.device) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def copy_of(model: nn.Module, shared: Sequence[Tensor] = ()) -> nn.Module:
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    # deepcopy refuses a tensor with a history, which weight_norm and caches leave on modules.
    for module in compat.members_of(model):
        for tensor in compat.tensors_in([vars(module)]):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    return copy.deepcopy(model, memo)


def copied(arguments: Arguments, dtype: torch.dtype | None = None) -> Arguments:
    """A model may write to its inputs, and to a cache among them."""

    def fresh(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        wanted = dtype if value.is_floating_point() else None
        return value.detach().to(value.device, wanted, copy=True).requires_grad_(value.requires_grad)

    return compat.map_leaves(fresh, arguments)


def _sample(tensor: Tensor) -> Tensor:
    """The same random places for tensors of a size, scaled so that the sample has the tensor's length."""
    values = tensor.detach().to_dense()
    if (count := values.numel()) <= MOST_SAMPLED:
        return values.cpu().double()
    places = torch.randint(count, (MOST_SAMPLED,), generator=torch.Generator().manual_seed(0), device="cpu")
    return values.take(places.to(values.device)).cpu().double() * math.sqrt(count / MOST_SAMPLED)


class Results(NamedTuple):
    """Large tensors are sampled."""

    outputs: list[Tensor]
    gradients: list[Tensor]


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float | None:
    """Of all the tensors as one vector. Where both hold the same infinity, as masked logits do, there is no error."""
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in want]:
        return math.inf
    distances, sizes = [], []
    for ours, exact in zip(got, want, strict=True):
        distances.append(torch.where(ours == exact, 0, ours - exact).norm().item())
        sizes.append(exact.nan_to_num(0, 0, 0).norm().item())
    return math.hypot(*distances) / (math.hypot(*sizes) or 1) if want else None


@dataclass
class Trial:
    model: nn.Module
    arguments: Arguments
    device: torch.device
    call: Callable[..., Any]
    around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext
    cotangents: dict[Any, Tensor] = field(default_factory=dict)

    def forward(self, arguments: Arguments) -> list[Tensor]:
        with self.around_forward():
            output = self.call(*arguments[0], **arguments[1])
        torch.clear_autocast_cache()  # as leaving autocast does after each step of a training
        if not (outputs := [tensor for tensor in compat.tensors_in(output) if tensor.is_floating_point()]):
            raise TypeError(f"compare: found no floating-point tensor in the model's output, a {type(output).__name__}")
        return outputs

    def _cotangent(self, place: int, output: Tensor) -> Tensor:
        key = (place, output.shape, output.dtype)
        if key not in self.cotangents:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(place), device="cpu")
            # Exact in every dtype, so that all contenders get the same one.
            self.cotangents[key] = (values * 16).round().div(16).to(output)
        return self.cotangents[key]

    def backward(self, outputs: list[Tensor]) -> None:
        """From the losses, if any outputs are scalars; else from fixed random gradients."""
        ends = [output for output in outputs if output.requires_grad]
        losses = [end for end in ends if not end.dim()]
        with torch.autocast(self.device.type, enabled=False):
            if ends:
                torch.autograd.backward(
                    losses or ends, None if losses else [self._cotangent(*end) for end in enumerate(ends)]
                )

    def seconds(self) -> float:
        arguments = copied(self.arguments)
        seconds = measuring.seconds_of(lambda: self.backward(self.forward(arguments)), self.device)
        self.model.zero_grad()
        return seconds

    def memory(self) -> measuring.Memory:
        arguments = copied(self.arguments)
        memory = measuring.memory_of(lambda: self.forward(arguments), self.backward, self.device)
        self.model.zero_grad()
        return memory

    def holders(self) -> Holders:
        return holders_behind(self.forward(copied(self.arguments)), [*self.model.parameters(), *self.model.buffers()])

    def results(self) -> Results:
        arguments = copied(self.arguments)
        outputs = self.forward(arguments)
        self.backward(outputs)
        leaves = [leaf for leaf in (*self.model.parameters(), *compat.tensors_in(arguments)) if leaf.is_leaf]
        gradients = [_sample(leaf.grad) for leaf in leaves if leaf.grad is not None]
        self.model.zero_grad()
        return Results(list(map(_sample, outputs)), gradients)

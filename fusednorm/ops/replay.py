"""Runs what a pass has described. It is the only code that allocates for a kernel or launches one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.description import Buffer, Launches
from fusednorm.kernels.layout import picking
from fusednorm.ops.plans import Plan

_ABSENT = -1  # the place of None among the tensors


class _OnDevice:
    def __init__(self, label: str, index: int) -> None:
        self.range, self.device = compat.profiler_range(label), torch.cuda.device(index)

    def __enter__(self) -> None:
        self.device.__enter__()
        self.range.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.range.__exit__(*error)
        self.device.__exit__(*error)


def _scope(name: str, device: torch.device) -> Callable[[], Any]:
    """Returns what makes a context that names the pass in the profiler, and makes its GPU the current one."""
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        return partial(_OnDevice, f"fusednorm::{name}", device.index)
    return partial(compat.profiler_range, f"fusednorm::{name}")


class Replay(Plan):
    """The launches, for other operands just like those that they name. It keeps none of those, only their places."""

    def __init__(self, name: str, operands: Sequence[Any], launches: Launches, results: Sequence[Any]) -> None:
        named = chain(results, *[launch.tensors for launch in launches])
        buffers = dict.fromkeys([tensor for tensor in named if type(tensor) is Buffer])
        places = {id(tensor): place for place, tensor in enumerate((*operands, *buffers))}
        place_of = (places | {id(None): _ABSENT}).__getitem__
        self.allocations = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in buffers]
        self.launches = [(kernel, [*map(place_of, map(id, tensors))]) for kernel, tensors in launches]
        self.results = picking([*map(place_of, map(id, results))])
        device = operands[0].device
        self.scope, self.allocate = _scope(name, device), compat.empty_strided(device)
        self.steps, self.runs = [(kernel, picking(places)) for kernel, places in self.launches], 0
        self.all_at_once: Callable[[Sequence[Any]], bool] | None = None

    def __call__(self, operands: Sequence[Tensor | None]) -> Sequence[Any]:
        with self.scope():
            tensors = (*operands, *starmap(self.allocate, self.allocations), None)
            if self.all_at_once is None or not self.all_at_once(tensors):
                for kernel, arguments in self.steps:
                    kernel(*arguments(tensors))
                self.runs += 1
                if self.runs == 2:  # many sizes come only once
                    self._join()
        return self.results(tensors)

    def _join(self) -> None:
        """A back end's kernels may offer one call for all of a pass's launches."""
        if joined := getattr(self.launches[0][0], "joined", None):
            self.all_at_once = joined(
                [
                    (kernel, [None if place == _ABSENT else place for place in places])
                    for kernel, places in self.launches
                ]
            )

"""Runs what a pass has described. It is the only code that allocates for a kernel or launches one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, starmap
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.description import Launches
from fusednorm.kernels.layout import picking
from fusednorm.ops.plans import Plan

_ABSENT = {id(None): -1}  # None comes last among the tensors
_RUNS_BEFORE_JOINING = 4  # many sizes do not last for longer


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
        places = dict(zip(map(id, operands), count())) | _ABSENT
        self.allocations: list[tuple[Any, ...]] = []

        def picker_of(tensors: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
            for tensor in tensors:
                if id(tensor) not in places:
                    places[id(tensor)] = len(operands) + len(self.allocations)
                    self.allocations.append((tensor.shape, tensor.strides, tensor.dtype))
            return picking([places[id(tensor)] for tensor in tensors])

        self.results = picker_of(results)
        self.launches = [(kernel, picker_of(tensors)) for kernel, tensors in launches]
        device = operands[0].device
        self.scope, self.allocate = _scope(name, device), compat.empty_strided(device)
        self.runs = 0
        self.all_at_once: Callable[[Sequence[Any]], bool] | None = None

    def __call__(self, operands: Sequence[Tensor | None]) -> Sequence[Any]:
        with self.scope():
            tensors = (*operands, *starmap(self.allocate, self.allocations), None)
            if self.all_at_once is None or not self.all_at_once(tensors):
                for kernel, arguments in self.launches:
                    kernel(*arguments(tensors))
                self.runs += 1
                if self.runs == _RUNS_BEFORE_JOINING:
                    self._join(len(tensors) - 1)
        return self.results(tensors)

    def _join(self, tensor_count: int) -> None:
        """A back end's kernels may offer one call for all of a pass's launches."""
        if joined := getattr(self.launches[0][0], "joined", None):
            places = (*range(tensor_count), None)
            self.all_at_once = joined([(kernel, arguments(places)) for kernel, arguments in self.launches])

"""Calls the C function behind Triton's launcher. The Python around that takes longer than a launch does."""

import copy
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

import triton
from torch import Tensor

from fusednorm.kernels.layout import picking

_data_ptr, _knobs = Tensor.data_ptr, triton.knobs.runtime


class NativeLauncher(NamedTuple):
    """`start(*grid, stream, *fixed, *arguments)` launches a kernel."""

    start: Callable[..., None]
    fixed: tuple[Any, ...]
    takes_a_tuple: bool  # of the arguments


def native_launcher(compiled: Any) -> NativeLauncher | None:
    """Each release of Triton calls it in another way, so this watches one call. None means it needs the Python."""
    if any(getattr(compiled.run, f"{kind}_scratch_size", None) != 0 for kind in ("global", "profile")):
        return None
    watched, calls, marker = copy.copy(compiled.run), list[Any](), object()
    watched.launch = lambda *arguments: calls.append(arguments)
    watched(7, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, marker)
    match calls:
        case [(7, 1, 1, 0, *fixed, last)] if last in (marker, (marker,)):
            return NativeLauncher(compiled.run.launch, tuple(fixed), last is not marker)
    return None


class NativeLaunch(NamedTuple):
    launcher: NativeLauncher
    programs: int
    places: Sequence[int | None]  # of its tensors among those of the pass; None for one that is absent
    scalars: tuple[Any, ...]


class NativeLaunches:
    """The launches of a pass, with one reading of its pointers and of the stream."""

    def __init__(self, launches: Sequence[NativeLaunch], device: int) -> None:
        used = list({place for launch in launches for place in launch.places} - {None})
        self.present, self.device = picking(used), device  # type: ignore[arg-type]
        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.launches = [
            (*launcher, programs, picking([[None, *used].index(place) for place in places]), scalars)
            for launcher, programs, places, scalars in launches
        ]

    def __call__(self, tensors: Sequence[Tensor | None]) -> bool:
        """Returns False, with nothing launched, if a tensor is misaligned or a profiler of Triton's is listening."""
        pointers, hook = (0, *map(_data_ptr, self.present(tensors))), _knobs.launch_enter_hook
        if gcd(16, *pointers) != 16 or getattr(hook, "calls", hook):
            return False
        stream = self.current_stream(self.device)
        for start, fixed, takes_a_tuple, programs, arguments, scalars in self.launches:
            if takes_a_tuple:
                start(programs, 1, 1, stream, *fixed, (*arguments(pointers), *scalars))
            else:
                start(programs, 1, 1, stream, *fixed, *arguments(pointers), *scalars)
        return True

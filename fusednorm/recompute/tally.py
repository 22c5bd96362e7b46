"""Counts what a training step drops, and says so once if that is nothing."""

import threading
import warnings
from dataclasses import dataclass
from functools import cache

from fusednorm import compat

_CHECKPOINTS = (
    "activation checkpointing, or another hook on saved tensors, has left it nothing. TRL switches checkpointing on by "
    "default. To gain from both, checkpoint only some of the layers"
)
_NOTHING_CHEAP = (
    "nothing that was saved before the last norm can be rebuilt cheaply, as with frozen BatchNorms or a single norm"
)


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"recompute=True saved no memory in this step: {cause}", stacklevel=1)


@dataclass
class Tally:
    dropped: int = 0
    saw_checkpoints: bool = False
    is_closed: bool = False

    def close(self) -> None:
        """Backward has begun."""
        was_closed, self.is_closed = self.is_closed, True
        if not (was_closed or self.dropped):
            _warn_once(_CHECKPOINTS if self.saw_checkpoints else _NOTHING_CHEAP)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.tally = Tally()


_this_thread = _ThisThread()


def this_steps_tally() -> Tally:
    if compat.running_backward() is not None:  # a checkpoint is repeating part of a step
        return Tally(is_closed=True)
    if _this_thread.tally.is_closed:
        _this_thread.tally = Tally()
    return _this_thread.tally

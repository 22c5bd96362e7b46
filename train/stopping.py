"""Ends a run that cannot finish with a non-zero status and a message."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from .settings import UsageError, briefly

TERMINATED = 128 + signal.SIGTERM


def _terminate(*_: object) -> None:
    raise SIGTERMException


@contextmanager
def saying_how_to_resume(folder: Path, repeated: list[str], speaks: bool) -> Iterator[None]:
    """Lightning alone would end a terminated run with status 0, as if it had passed."""
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except SIGTERMException:
        if speaks:
            command = shlex.join(["fusednorm-train", f'resume="{folder.absolute()}"', *repeated])
            print(f"\nfusednorm-train: stopped by SIGTERM, with no verdict. To continue: {command}", file=sys.stderr)
        sys.exit(TERMINATED)
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def naming_a_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch has no exception type for these on a CPU.
        is_size = any(words in str(error) for words in ("can't allocate memory", "size calculation overflowed"))
        if not (is_size or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        advice = "lower batch_size, model.width, data.size or data.context"
        raise UsageError(f"the run does not fit in memory; {advice}. {briefly(error)}") from None

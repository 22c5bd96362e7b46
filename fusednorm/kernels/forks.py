"""Keeps a forked process from waiting on threads that only its parent has."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

# Held while a back end is imported or compiles. A fork waits for it, or the child would find it held for ever.
compiling = threading.RLock()
_held_for_fork = ExitStack()
_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


def _was_forked_before_import() -> bool:
    with suppress(OSError):
        _, _, after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")
        return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


is_child = _was_forked_before_import()


def _before_fork() -> None:
    compiling.acquire()
    # The program may be compiling functions of its own.
    if numba_lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        _held_for_fork.enter_context(numba_lock)


def _release() -> None:
    _held_for_fork.close()
    compiling.release()


def _in_child() -> None:
    global is_child
    is_child = True
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)

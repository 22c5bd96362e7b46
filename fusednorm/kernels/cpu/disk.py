"""Compiled kernels on disk, one file each.

Numba's own cache would not do. It keys a function on its own file alone, fails for good on a damaged entry,
and ignores a folder that it cannot write to.
"""

import ast
import hashlib
import logging
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.misc.appdirs import AppDirs

_HERE = Path(__file__).parent
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("fusednorm")


def _fingerprint() -> str:
    """Of all that decides the machine code: the sources but for comments, the compilers and the processor."""
    paths = [path for folder in (_HERE.parent, _HERE) for path in sorted(folder.glob("*.py"))]
    sources = [ast.dump(ast.parse(path.read_bytes())) for path in paths]
    tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, numba.config.OPT)
    processor = cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(repr((sources, tools, processor)).encode()).hexdigest()[:16]


FINGERPRINT = _fingerprint()


def _folders() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "fusednorm")]
    return [_HERE / "__pycache__", Path(AppDirs("numba", appauthor=False).user_cache_dir, "fusednorm")]


@cache
def _say_once(message: str) -> None:
    logger.warning(message)  # not a warning of Python's, which a program may turn into an error


class Entry:
    """Has the two methods that Numba calls on a function's cache."""

    def __init__(self, name: str) -> None:
        self.paths = [folder / f"{name}-{FINGERPRINT}.nbc" for folder in _folders()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self.paths:
            try:
                stored = path.read_bytes()
            except OSError:
                continue
            digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(payload).digest() == digest:
                context.refresh()
                with suppress(AttributeError):  # these names are Numba's own, and it may change them
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        _say_once(
            "fusednorm is compiling its CPU kernels. The first step of each new kind of norm or dtype takes some "
            "seconds longer; later runs load them from disk."
        )
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            payload = serialize.dumps(result._reduce())
        except AttributeError as error:
            return _say_once(f"fusednorm cannot cache its kernels with Numba {numba.__version__}: {error}")
        for path in self.paths:
            draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                os.replace(draft, path)
                return
            except OSError as error:
                cause = f"{path.parent}: {error.strerror}"
                with suppress(OSError):
                    draft.unlink()
        _say_once(f"fusednorm cannot cache its kernels ({cause}), so each process compiles them. Set NUMBA_CACHE_DIR.")

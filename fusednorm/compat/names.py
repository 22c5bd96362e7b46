"""Finds torch's private names. A release may drop any of them, and fusednorm must still import and run."""

import pkgutil
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

# While this holds a name, every call goes to torch's operator.
missing_essentials: list[str] = []
_gone: set[str] = set()
_reported: set[str] = set()
_ABSENT = object()


class Gone(NotImplementedError):
    """The caller leaves its work to torch."""


def _warn_once(path: str, consequence: str) -> None:
    if path not in _reported:
        _reported.add(path)
        warnings.warn(f"{consequence}, since this torch has no {path}", RuntimeWarning, stacklevel=3)


def find(path: str, default: Any = None) -> Any:
    """Returns what the dotted path names, or the default if it is gone."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        _gone.add(path)
        return default


def private(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    """The function itself. If it is gone, its first use warns, and each use takes the `fallback` or raises `Gone`."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        _warn_once(path, "fusednorm takes a slower way")
        if fallback is None:
            raise Gone(f"{path} is gone")
        return fallback(*args, **kwargs)

    return find(path) or replacement


def essential(path: str, answer: object) -> Any:
    """A question that has no public form, and without which no kernel is safe. If it is gone, it gets this `answer`."""
    if (found := find(path)) is None:
        missing_essentials.append(path)
    return (lambda *_: answer) if found is None else found


class Feature:
    """A feature is switched off whole, with one warning, if any private name or setting that it needs is gone.

    The names are looked up on first use, since that may import Dynamo.
    """

    def __init__(self, consequence: str, *paths: str) -> None:
        self.consequence, self.paths = consequence, paths

    @cached_property
    def missing(self) -> str | None:
        return next((path for path in self.paths if path in _gone or find(path, _ABSENT) is _ABSENT), None)

    def is_available(self) -> bool:
        if self.missing is not None:
            _warn_once(self.missing, self.consequence)
        return self.missing is None

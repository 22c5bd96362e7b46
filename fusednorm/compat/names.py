"""Finds torch's private names. A release may drop any of them, and fusednorm must still import and run."""

import pkgutil
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

# While this holds a name, every call goes to torch's operator.
missing_essentials: list[str] = []


class Gone(NotImplementedError):
    """The caller leaves its work to torch."""


@cache
def warn_of_missing(path: str) -> None:
    warnings.warn(f"fusednorm takes a slower way, since {path} is gone", RuntimeWarning, stacklevel=3)


def find(path: str) -> Any:
    """None if it is gone."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def private(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    """The function itself. If it is gone, its first use warns, and each use takes the `fallback` or raises `Gone`."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        warn_of_missing(path)
        if fallback is None:
            raise Gone(f"{path} is gone")
        return fallback(*args, **kwargs)

    return find(path) or replacement


def essential(path: str, answer: object) -> Any:
    """A question that has no public form, and without which no kernel is safe. If it is gone, it gets this `answer`."""
    if (found := find(path)) is None:
        missing_essentials.append(path)
    return (lambda *_: answer) if found is None else found

"""Compiles a kernel for each mix of dtypes. Options are tested at run time, which costs next to nothing.

A kernel is `fn(first, last, arguments)`: it runs tasks [first, last), and `arguments[0]` is a named
tuple of pointers and then numbers.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from numba import types
from numba.core.ccallback import CFunc

from fusednorm.kernels import forks
from fusednorm.kernels.cpu import disk
from fusednorm.kernels.cpu.memory import Pointer, PointerType

Kernel = Callable[[int, int, Any], None]
# Compiled code lives only as long as these objects.
_builds: dict[str, Any] = {}


def in_double(kernel: Any) -> Any:
    """Marks a kernel that computes in float64, whatever its tensors hold."""
    kernel.double = True
    return kernel


def passing_on(kernel: Any) -> Any:
    """Marks a kernel that hands its whole record to a helper, and so may use any tensor but the final sums."""
    kernel.uses_all = True
    return kernel


def compile_function(function: Any, arguments: tuple[Any, ...], variant: str) -> int:
    """The address of the machine code."""
    name = f"{function.__name__}_{variant}"
    with forks.compiling:
        if name not in _builds:
            # Numba numbers its symbols by process, so code from several needs names that differ anyway.
            named = FunctionType(function.__code__, function.__globals__)
            named.__qualname__ = name
            build: Any = CFunc(named, (arguments, types.void), locals={}, options={"error_model": "numpy"})
            build._cache = disk.Entry(name)
            build.compile()
            _builds[name] = build
        return int(_builds[name].address)


def _member_type(annotation: Any) -> Any:
    if annotation is float:
        return types.float64
    return (
        types.int64
        if annotation in (int, Pointer)
        else types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
    )


def build_kernel(kernel: Kernel, record: Any, dtypes: tuple[torch.dtype | None, ...]) -> int:
    """It computes in the precision of the first tensor. Pointers that it does not name make no new build."""
    names = [None if dtype is None else str(dtype).removeprefix("torch.") for dtype in dtypes]
    element = types.float64 if names[0] == "float64" else types.float32
    # An absent tensor takes the dtype that it is most likely to have when present.
    absent = names[0]
    if hasattr(kernel, "double"):
        absent, element = element.name, types.float64
    storage = {
        field: name or ("int64" if field == "batches" else str(absent))
        for field, name in zip(record._fields, names, strict=False)
        if field in kernel.__code__.co_names or (hasattr(kernel, "uses_all") and field not in ("dweight", "dbias"))
    }
    members = [
        PointerType(storage[field], element) if field in storage else _member_type(kind)
        for field, kind in record.__annotations__.items()
    ]
    arguments = (types.int64, types.int64, types.CPointer(types.NamedTuple(members, record)))
    variant = "".join(name[0] + name[-2:] for name in (element.name, *storage.values()))
    return compile_function(kernel, arguments, f"{record.__name__}_{variant}")

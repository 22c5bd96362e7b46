"""Compiles a kernel for each mix of dtypes and of `Constant` options. Other options are tested at run time.

A kernel is `fn(first, last, arguments)`: it runs tasks [first, last), and `arguments[0]` is a named
tuple of pointers and then numbers.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Annotated, Any, TypeAlias

import torch
from numba import types
from numba.core.ccallback import CFunc

from fusednorm.kernels import forks
from fusednorm.kernels.cpu import disk
from fusednorm.kernels.cpu.memory import Pointer, PointerType

Kernel = Callable[[int, int, Any], None]
Dtypes = tuple[torch.dtype | None, ...]
# An option that an innermost loop would test. Each build has only the code for one value.
Constant: TypeAlias = Annotated[int, "constant"]
_OPTIONS = {"error_model": "numpy", "no_rewrites": True, "_nrt": False}
# Compiled code lives only as long as these objects.
_builds: dict[str, Any] = {}


def in_double(kernel: Any) -> Any:
    """Marks a kernel that computes in float64, whatever its tensors hold."""
    kernel.double = True
    return kernel


def compile_function(function: Any, arguments: tuple[Any, ...], variant: str) -> int:
    """The address of the machine code."""
    name = f"{function.__name__}_{variant}"
    with forks.compiling:
        if name not in _builds:
            # Numba numbers its symbols by process, so code from several needs names that differ anyway.
            named = FunctionType(function.__code__, function.__globals__)
            named.__qualname__ = name
            build: Any = CFunc(named, (arguments, types.void), locals={}, options=_OPTIONS)
            build._cache = disk.Entry(name)
            build.compile()
            _builds[name] = build
        return int(_builds[name].address)


def _member_type(annotation: Any) -> Any:
    if annotation is float:
        return types.float64
    return (
        types.int64
        if annotation in (int, Pointer, Constant)
        else types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
    )


def build_kernels(kernels: Sequence[Kernel], record: Any, dtypes: Dtypes, constants: dict[str, int]) -> list[int]:
    return [compile_function(kernel, *_signature(kernel, record, dtypes, constants)) for kernel in kernels]


def _signature(kernel: Kernel, record: Any, dtypes: Dtypes, constants: dict[str, int]) -> tuple[tuple[Any, ...], str]:
    """It computes in the precision of the first tensor. Fields that it does not name make no new build."""
    names = [None if dtype is None else str(dtype).removeprefix("torch.") for dtype in dtypes]
    element = types.float64 if names[0] == "float64" else types.float32
    # An absent tensor takes the dtype that it is most likely to have when present.
    absent = names[0]
    if hasattr(kernel, "double"):
        absent, element = element.name, types.float64
    storage = {
        field: name or ("int64" if field == "batches" else str(absent))
        for field, name in zip(record._fields, names, strict=False)
        if field in kernel.__code__.co_names
    }
    known = {field: int(value) for field, value in constants.items() if field in kernel.__code__.co_names}
    special = {field: PointerType(name, element) for field, name in storage.items()}
    special |= {field: types.IntegerLiteral(value) for field, value in known.items()}
    members = [special.get(field) or _member_type(kind) for field, kind in record.__annotations__.items()]
    arguments = (types.int64, types.int64, types.CPointer(types.NamedTuple(members, record)))
    variant = "".join(name[0] + name[-2:] for name in (element.name, *storage.values()))
    return arguments, "_".join([record.__name__, variant, *map(str, known.values())])

"""What the code of a forward says before anything runs it: the names that it uses, and the statements that it has."""

import dis
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from fusednorm import compat

MOST_FUNCTIONS = 64
_KNOWN_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
# A graph enters and leaves these as the forward did.
_TRACEABLE_BLOCKS = ("autocast", "no_grad", "enable_grad", "set_grad_enabled")


class Reach(NamedTuple):
    """Of a forward and its helpers, as far as their names lead."""

    codes: list[CodeType]
    names: set[str]  # with the own names and packages of what they refer to


def _is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_KNOWN_FOLDERS)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _function_in(value: object) -> object:
    if isinstance(value, staticmethod | classmethod | MethodType):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    return value.func if isinstance(value, partial) else value


def _referents(function: FunctionType, names: set[str], module: nn.Module) -> list[object]:
    """What the names may stand for. Only dictionaries are read, so no property runs."""
    spaces: list[Any] = [function.__globals__, vars(module), *map(vars, type(module).__mro__)]
    found = [space[name] for space in spaces for name in names if name in space]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    for value in found[:]:
        if isinstance(value, ModuleType):
            found += [vars(value)[name] for name in names if name in vars(value)]
    return [_function_in(value) for value in (*found, *(function.__defaults__ or ()))]


def reach_of(module: nn.Module) -> Reach:
    """Its children's forwards count as helpers."""
    pending: list[tuple[object, nn.Module]] = [
        (vars(kind)["forward"], member)
        for member in compat.members_of(module)
        for kind in type(member).__mro__
        if "forward" in vars(kind)
    ]
    seen, reach = set[object](), Reach([], set())
    while pending and len(seen) < MOST_FUNCTIONS:
        function, owner = pending.pop(0)
        if not isinstance(function, FunctionType) or function in seen or not _is_users(function.__code__):
            continue
        seen.add(function)
        reach.codes.extend(codes := list(_with_nested(function.__code__)))
        reach.names.update(names := {name for code in codes for name in code.co_names})
        for value in _referents(function, names, owner):
            if isinstance(value, BuiltinFunctionType | FunctionType | ModuleType):
                reach.names.add(value.__name__)
            if isinstance(value, FunctionType):
                package = str(value.__module__).partition(".")[0]
                reach.names.add(package)
                if package not in sys.stdlib_module_names:
                    pending.append((value, owner))
    return reach


def has_operator(codes: Iterable[CodeType], symbol: str) -> bool:
    return any(
        step.opname == "BINARY_OP" and step.argrepr in (symbol, f"{symbol}=")
        for code in codes
        for step in dis.get_instructions(code)
    )


def asks_for_its_class(code: CodeType) -> bool:
    """Whether it has `type(self)` or `self.__class__`, for more than the name."""
    if not code.co_argcount or not {"type", "__class__"} & set(code.co_names):
        return False
    own, skipped = code.co_varnames[0], ("PRECALL", "CALL", "PUSH_NULL")
    words = [step.argval for step in dis.get_instructions(code) if step.opname not in skipped]
    return any(
        pair in (("type", own), (own, "__class__")) and words[place + 2 : place + 3] != ["__name__"]
        for place, pair in enumerate(pairwise(words))
    )


def untraceable_statement(codes: Iterable[CodeType]) -> str | None:
    """Returns what, in the code that Dynamo has gone through, would mean something else in a graph."""
    for code in filter(_is_users, codes):
        steps = list(dis.get_instructions(code))
        handlers = [after.opname for step, after in pairwise(steps) if step.opname == "PUSH_EXC_INFO"]
        blocks = handlers.count("WITH_EXCEPT_START")
        if len(handlers) > blocks:
            return "it has a `try`, which would not see an error of the graph's"
        if blocks > sum(str(step.argval).endswith(_TRACEABLE_BLOCKS) for step in steps if "LOAD" in step.opname):
            return "it has a `with` block that a graph would skip"
        if any(name.endswith("compiling") for name in code.co_names):
            return "it asks whether it is being compiled"
    return None

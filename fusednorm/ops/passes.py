"""A pass runs on the kernels; or, for compilers and dispatch modes, as a custom op whose schema follows its records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_type_hints

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.description import Buffer, Launches
from fusednorm.ops.dispatch import Path, has_plain_operands
from fusednorm.ops.plans import KEYS_KEPT, Plan, Plans
from fusednorm.ops.replay import Replay

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    tuple[int, ...]: "SymInt[]",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
}
# `torch.library.custom_op` would wrap each call in checks that take longer than a small kernel runs.
_library = torch.library.Library("fusednorm", "FRAGMENT")


def _as_returned(results: Sequence[Tensor | None]) -> Any:
    return results if len(results) > 1 else results[0]


class Pass:
    """`operands` is a record of tensors that starts with `x`. `options` are records of plain values, the norm's first.

    - `allocate(operands, *options)` checks them and returns the results, as buffers. Its sizes may be symbols.
    - `describe(operands, results, *options)` returns the launches that fill those.

    It `updates` the operands of these names. An op with no `results` returns its one result, which is None.
    """

    def __init__(
        self,
        name: str,
        *,
        operands: Any,
        options: Sequence[Any],
        results: int,
        allocate: Callable[..., Sequence[Buffer | None]],
        describe: Callable[..., Launches],
        tags: Sequence[torch.Tag] = (),
        updates: Sequence[str] = (),
    ) -> None:
        self.operands, self.options, self.allocate, self.describe = operands, options, allocate, describe
        self.suffix = "_backward" if name.endswith("_backward") else ""
        self.replays: Plans[tuple[Any, ...], Any] = Plans(self.replay)
        types = [
            (field, _SCHEMA_TYPES[kind]) for r in (operands, *options) for field, kind in get_type_hints(r).items()
        ]
        types = [
            (name, kind.replace("Tensor", f"Tensor({name}!)") if name in updates else kind) for name, kind in types
        ]
        self.operand_count, self.argument_count = len(operands._fields), len(types)
        self._lists = [place for place, (_, kind) in enumerate(types) if kind.endswith("[]")]
        self._known_options = lru_cache(KEYS_KEPT)(self._options_from)
        schema = f"({', '.join(f'{kind} {field}' for field, kind in types)}) -> ({', '.join(['Tensor'] * results)})"
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, self._real, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.fusednorm, name).default
        torch.library.register_fake(self.op, self._fake, lib=_library)
        self._dispatched = compat.intercept_calls(self.op, self._shortcut)
        self._shortcuts: Plans[tuple[Any, ...], Any] = Plans(self._plan_shortcut)

    def replay(self, options: tuple[Any, ...], operands: Any) -> Replay:
        results = self.allocate(operands, *options)
        return Replay(options[0].op + self.suffix, operands, self.describe(operands, results, *options), results)

    def plan(self, path: Path, *options: Any) -> Plan:
        """The plan returns the results in a tuple."""
        return _OnKernels(self, options) if path is Path.KERNELS else _ThroughOp(self.op, options)

    def register_derivative(self, setup_context: Callable[..., None], gradients: Callable[..., Sequence[Any]]) -> None:
        """They take `(ctx, operands, norm, results)` and `(ctx, *the results' gradients)`."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            operands, values = self._split(inputs)
            setup_context(ctx, operands, *self._options_from(*values), output)

        def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
            found = gradients(ctx, *of_results)
            return *found, *[None] * (self.argument_count - len(found))

        torch.library.register_autograd(self.op, backward, setup_context=setup, lib=_library)

    def _split(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Returns the operands in the op's arguments, and the values of its options."""
        values = list(arguments)
        for place in self._lists:
            values[place] = tuple(values[place])
        return self.operands(*values[: self.operand_count]), values[self.operand_count :]

    def _options_from(self, *values: Any) -> tuple[Any, ...]:
        remaining: Iterator[Any] = iter(values)
        return tuple([record(*[next(remaining) for _ in record._fields]) for record in self.options])

    @compat.never_compiled
    def _shortcut(self, *arguments: Any, **keywords: Any) -> Any:
        """Inductor's code calls the op from Python. The dispatcher would convert each argument four times over."""
        if keywords or torch.is_grad_enabled() or type(arguments[0]) not in compat.PLAIN_TENSORS or compat.is_watched():
            return self._dispatched(*arguments, **keywords)
        operands, values = self._split(arguments)
        return _as_returned(self._shortcuts.run(self._known_options(*values), operands))

    def _plan_shortcut(self, options: tuple[Any, ...], operands: Any) -> Plan:
        if has_plain_operands(operands) and not operands.x.is_meta:
            return self.replay(options, operands)
        return _ThroughOp(self._dispatched, options)

    @compat.never_compiled
    def _real(self, *arguments: Any) -> Any:
        operands, values = self._split(arguments)
        return _as_returned(self.replays.run(self._known_options(*values), operands))

    def _fake(self, *arguments: Any) -> Any:
        operands, values = self._split(arguments)
        buffers, empty = self.allocate(operands, *self._options_from(*values)), operands.x.new_empty_strided
        return _as_returned(tuple([None if b is None else empty(b.shape, b.strides, dtype=b.dtype) for b in buffers]))


@dataclass
class _OnKernels(Plan):
    kernel_pass: Pass
    options: tuple[Any, ...]

    def __call__(self, operands: Any) -> Any:
        return self.kernel_pass.replays.run(self.options, operands)

    def prepare(self, operands: Any) -> Plan:
        return self.kernel_pass.replay(self.options, operands)


@dataclass
class _ThroughOp(Plan):
    op: Any
    options: tuple[Any, ...]

    def __call__(self, operands: Any) -> Any:
        results = self.op(*operands, *[value for record in self.options for value in record])
        return (results,) if isinstance(results, Tensor) else results

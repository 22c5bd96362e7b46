"""Makes a pass a custom op, for compilers and dispatch modes. Its schema follows from the records."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from fusednorm.ops.dispatch import Path
from fusednorm.ops.positional_plans import Plan, Plans, key_of_layout_and_batch

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    tuple[int, ...]: "SymInt[]",
    float: "float",
    bool: "bool",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def _as_returned(results: Sequence[Tensor | None]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


class CustomOp:
    """`operands` is a named tuple of tensors that starts with `x`, and `options` are named tuples of plain values.

    - `allocate(operands, *options)` checks them and returns the results, empty. It is the op's fake.
    - `kernel_pass(operands, *options)` is the plan that runs the kernels. It returns the results in a tuple.
    """

    def __init__(
        self,
        name: str,
        operands: Any,
        options: Sequence[Any],
        results: int,
        allocate: Callable[..., Any],
        kernel_pass: Callable[..., Plan],
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.operands, self.options, self.allocate, self.kernel_pass = operands, options, allocate, kernel_pass
        fields = [field for record in (operands, *options) for field in get_type_hints(record).items()]
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields)
        schema = f"({arguments}) -> ({', '.join(['Tensor'] * results)})"
        self.argument_count = len(fields)
        # Plans are made inside the op, where sizes are no longer symbolic.
        self._plans = Plans(self._plan_kernels, key_of_layout_and_batch, operands)
        self.op = torch.library.custom_op(f"fusednorm::{name}", self._real, mutates_args=(), schema=schema, tags=tags)
        self.op.register_fake(self._fake)

    def parse(self, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """Returns the operands and the options in the op's flat arguments."""
        values: Iterator[Any] = (tuple(value) if isinstance(value, list) else value for value in arguments)
        records = [record(*[next(values) for _ in record._fields]) for record in (self.operands, *self.options)]
        return records[0], tuple(records[1:])

    def _plan_kernels(self, options: tuple[Any, ...], operands: Any) -> Plan:
        return self.kernel_pass(operands, *options)

    def _real(self, *arguments: Any) -> Any:
        operands, options = self.parse(arguments)
        return _as_returned(self._plans.find(options, *operands)(*operands))

    def _fake(self, *arguments: Any) -> Any:
        operands, options = self.parse(arguments)
        return _as_returned(self.allocate(operands, *options))

    def plan(self, path: Path, operands: Any, *options: Any) -> Plan:
        """Returns the pass on the kernels, or through the op."""
        if path is Path.KERNELS:
            return self.kernel_pass(operands, *options)
        return partial(_through_op, self.op, options)


def _through_op(op: Any, options: tuple[Any, ...], *operands: Tensor | None) -> Sequence[Tensor | None]:
    results = op(*operands, *[value for record in options for value in record])
    return (results,) if isinstance(results, Tensor) else results

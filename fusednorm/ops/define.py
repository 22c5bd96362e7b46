"""From one definition of a pass come its eager launch, its custom op and that op's fake.

An `Operation` joins a forward pass to its backward, as an autograd Function and as the op's derivative.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.compat import is_profiling
from fusednorm.kernels.contracts import Launch
from fusednorm.kernels.layout import Strides, has_strides
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.dispatch import Path
from fusednorm.ops.outputs import Output, open_outputs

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


class Binding(NamedTuple):
    launch: Launch  # takes the operands, and then the results
    strides: Mapping[str, Strides]  # that it needs of these operands; the others must be contiguous


def gradient_dtypes(operands: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    """None where no gradient is wanted."""
    return [operand.dtype if operand is not None and operand.requires_grad else None for operand in operands]


def only_wanted(dtypes: Sequence[torch.dtype | None], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if dtype is None else gradient for dtype, gradient in zip(dtypes, gradients, strict=True)]


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _copier(tensor: Tensor | None, strides: Strides | None) -> Callable[[Tensor], Tensor] | None:
    """What lays out tensors like this one as a launch needs them, unless they are so already."""
    if tensor is None:
        return None
    if strides is None:
        return None if tensor.is_contiguous() else Tensor.contiguous
    if has_strides(tensor, strides):
        return None
    new = partial(compat.empty_strided(tensor.device), tuple(tensor.shape), strides, tensor.dtype)
    return lambda source: new().copy_(source)


def _copying(run: Run, copiers: Sequence[Callable[[Tensor], Tensor] | None]) -> Run:
    return lambda *operands: run(*[t if copy is None else copy(t) for t, copy in zip(operands, copiers, strict=True)])


def on_device_of(x: Tensor, run: Run) -> Run:
    if not (x.is_cuda and torch.cuda.device_count() > 1):
        return run
    index = x.get_device()

    def run_there(*operands: Tensor | None) -> Sequence[Tensor | None]:
        if torch.cuda.current_device() == index:
            return run(*operands)
        with torch.cuda.device(index):
            return run(*operands)

    return run_there


class Pass:
    """One call of a back end.

    `operands` is a named tuple of tensors that starts with `x`, and `options` are named tuples of plain values.
    The first is the spec, which has an `op`. Both functions take the operands and then the options:

    - `allocate` checks them and makes the results, empty. It is also the custom op's fake.
    - `bind` takes those results too, after the operands, and plans the launch.
    """

    def __init__(
        self,
        name: str,
        operands: Any,
        results: Any,
        options: Sequence[Any],
        allocate: Callable[..., Sequence[Tensor | None]],
        bind: Callable[..., Binding],
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.operands, self.results, self.options = operands, results, options
        self.allocate, self.bind = allocate, bind
        self.suffix = "_backward" * name.endswith("_backward")
        fields = [field for record in (operands, *options) for field in get_type_hints(record).items()]
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields)
        schema = f"({arguments}) -> ({', '.join(['Tensor'] * len(results._fields))})"
        # Plans are made inside the op, where sizes are no longer symbolic.
        call = planned(lambda options, *tensors: self._eager(operands(*tensors), *options), operands._fields)

        def as_returned(tensors: Sequence[Tensor | None]) -> Any:
            return tuple(tensors) if len(tensors) > 1 else tensors[0]

        def real(*arguments: Any) -> Any:
            given, options = self.parse(arguments)
            return as_returned(call(options, *given))

        def fake(*arguments: Any) -> Any:
            given, options = self.parse(arguments)
            return as_returned(allocate(given, *options))

        self.op = torch.library.custom_op(f"fusednorm::{name}", real, mutates_args=(), schema=schema, tags=tags)
        self.op.register_fake(fake)

    def parse(self, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """The operands and options in a custom op's flat arguments."""
        values: Iterator[Any] = (tuple(value) if isinstance(value, list) else value for value in arguments)
        given, *options = (record(*[next(values) for _ in record._fields]) for record in (self.operands, *self.options))
        return given, tuple(options)

    def plan(self, path: Path, given: Any, *options: Any) -> Run:
        """A run takes the operands and returns the results."""
        if path is Path.KERNELS:
            return self._eager(given, *options)

        def through_op(*operands: Tensor | None) -> Sequence[Tensor | None]:
            results = self.op(*operands, *[value for record in options for value in record])
            return (results,) if isinstance(results, Tensor) else results

        return through_op

    def _eager(self, given: Any, spec: Any, *options: Any) -> Run:
        examples = self.allocate(given, spec, *options)
        launch, strides = self.bind(given, examples, spec, *options)
        allocators, label = (
            [type(None) if example is None else compat.allocator_like(example) for example in examples],
            f"fusednorm::{spec.op}{self.suffix}",
        )

        def launched(*operands: Tensor | None) -> Sequence[Tensor | None]:
            results = [*map(operator.call, allocators)]
            if is_profiling():
                with compat.profiler_range(label):
                    launch(*operands, *results)
            else:
                launch(*operands, *results)
            return results

        copiers = [_copier(tensor, strides.get(name)) for name, tensor in zip(given._fields, given, strict=True)]
        return on_device_of(given.x, _copying(launched, copiers) if any(copiers) else launched)


class Saving(NamedTuple):
    """What a forward pass leaves for its backward."""

    tensors: tuple[str | None, ...]  # operands and results by name, in backward's order; None leaves one out
    options: tuple[Any, ...]
    constant: str | None = None  # a result that depends on no operand that needs a gradient
    # What makes the first result again; from the input, the weight, the bias and one more tensor, by name.
    rebuild: Callable[..., Tensor] | None = None
    rebuilt_from: tuple[str, str, str, str] | None = None


class _Recipe(NamedTuple):
    pick_saved: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]
    options: tuple[Any, ...]
    constant: int | None
    rebuild: Callable[..., Tensor] | None
    pick_sources: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]] | None


class Operation:
    """A forward pass whose last result, `stats`, is for its backward alone.

    `saving(given, spec)` says what to keep. `backward(options, *saved, *gradients)` returns the gradients of the
    leading `differentiable` operands.
    """

    def __init__(
        self,
        name: str,
        forward: Pass,
        saving: Callable[..., Saving],
        backward: Callable[..., Sequence[Tensor | None]],
        differentiable: int,
    ) -> None:
        self.forward, self.saving = forward, saving
        self.places = {field: i for i, field in enumerate((*forward.operands._fields, *forward.results._fields, None))}
        rest = (None,) * (len(forward.operands._fields) - differentiable)
        rest_of_op = rest + (None,) * sum(len(record._fields) for record in forward.options)

        def eager_forward(ctx: Any, run: Run, recipe: _Recipe, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
            results = run(*operands)
            _save(ctx, recipe, (*operands, *results, None))
            if (outputs := open_outputs()) is not None and recipe.rebuild is not None and recipe.pick_sources:
                y: Any = results[0]
                outputs.add(ctx, y, Output(y, recipe.rebuild, recipe.pick_sources((*operands, *results))))
            return *results[:-1], None

        def eager_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, None, *backward(ctx.options, *ctx.saved_tensors, *gradients[:-1]), *rest

        def op_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
            given, (spec,) = forward.parse(inputs)
            _save(ctx, self.recipe(given, spec), (*given, *output, None), output[-1])

        def op_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            return *backward(ctx.options, *ctx.saved_tensors, *gradients[:-1]), *rest_of_op

        members = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
        self.apply = compat.direct_apply(type(name, (torch.autograd.Function,), members))
        forward.op.register_autograd(op_backward, setup_context=op_context)

    def recipe(self, given: Any, spec: Any) -> _Recipe:
        names, options, constant, rebuild, sources = self.saving(given, spec)
        pick_saved = operator.itemgetter(*[self.places[name] for name in names])
        pick_sources = None if sources is None else operator.itemgetter(*[self.places[name] for name in sources])
        return _Recipe(pick_saved, options, None if constant is None else self.places[constant], rebuild, pick_sources)

    def plan(self, path: Path, given: Any, spec: Any) -> Run:
        run = self.forward.plan(path, given, spec)
        if path is Path.KERNELS and wants_grad(*given):
            return partial(self.apply, run, self.recipe(given, spec))
        return run


def _save(ctx: Any, recipe: _Recipe, tensors: Sequence[Tensor | None], *constants: Tensor | None) -> None:
    pick_saved, ctx.options, constant, _, _ = recipe
    ctx.save_for_backward(*pick_saved(tensors))
    ctx.set_materialize_grads(False)
    if constant is not None:
        constants += (tensors[constant],)
    if constants:
        ctx.mark_non_differentiable(*[tensor for tensor in constants if tensor is not None])

"""From one definition of a pass come its eager launch, its custom op and that op's fake.

An `Operation` joins a forward pass to its backward, as an autograd Function and as the op's derivative.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.compat import is_profiling
from fusednorm.kernels.contracts import LIKE_THE_INPUT, SIZED_BY_THE_INPUT
from fusednorm.kernels.layout import Strides, has_strides, order_of, strides_in_order
from fusednorm.ops.cache import Resizable, Run, planned, wrapped
from fusednorm.ops.dispatch import Path
from fusednorm.ops.rebuilding import NORM_NODES, Rebuilder, recording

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

Launch = Callable[..., Any]


class Binding(NamedTuple):
    launch: Launch  # takes the operands, and then the results
    strides: Mapping[str, Strides]  # that it needs of these operands; the others must be contiguous
    # From another shape and its strides, and examples of the operands and results, it makes a launch and the shape
    # of the statistics. It gives None for a shape that needs another plan.
    resize: Callable[[Any, Strides, Any, Any], tuple[Launch, tuple[int, int]] | None] | None = None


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
    if not any(copiers):
        return run
    return lambda given: run([t if copy is None else copy(t) for t, copy in zip(given, copiers, strict=True)])


def _launching(launch: Launch, allocators: Sequence[Callable[[], Tensor | None]], label: str) -> Run:
    def run(given: Any) -> Sequence[Tensor | None]:
        results = [*map(operator.call, allocators)]
        if is_profiling():
            with compat.profiler_range(label):
                launch(*given, *results)
        else:
            launch(*given, *results)
        return results

    return run


def _without_values(record: Any) -> Any:
    return record._make([None if tensor is None else tensor.new_empty(0) for tensor in record])


def on_device_of(x: Tensor, run: Run) -> Run:
    if not (x.is_cuda and torch.cuda.device_count() > 1):
        return run
    index = x.get_device()

    def run_there(given: Any) -> Any:
        if torch.cuda.current_device() == index:
            return run(given)
        with torch.cuda.device(index):
            return run(given)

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
        allocate: Callable[..., Any],
        bind: Callable[..., Binding],
        tags: Sequence[torch.Tag] = (),
        channel_dim: int | None = None,
    ) -> None:
        self.operands, self.results, self.options = operands, results, options
        self.allocate, self.bind = allocate, bind
        self.suffix = "_backward" * name.endswith("_backward")
        fields = [field for record in (operands, *options) for field in get_type_hints(record).items()]
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields)
        schema = f"({arguments}) -> ({', '.join(['Tensor'] * len(results._fields))})"
        # Plans are made inside the op, where sizes are no longer symbolic.
        call = planned(lambda options, given: self._eager(given, *options), channel_dim)

        def as_returned(tensors: Sequence[Tensor | None]) -> Any:
            return tuple(tensors) if len(tensors) > 1 else tensors[0]

        def real(*arguments: Any) -> Any:
            given, options = self.parse(arguments)
            return as_returned(call(options, given))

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
        """Its run returns all the results."""
        if path is Path.KERNELS:
            return self._eager(given, *options)

        def through_op(given: Any) -> Sequence[Tensor | None]:
            results = self.op(*given, *[value for record in options for value in record])
            return (results,) if isinstance(results, Tensor) else results

        return through_op

    def _eager(self, given: Any, spec: Any, *options: Any) -> Run:
        results = self.allocate(given, spec, *options)
        launch, strides, resize = self.bind(given, results, spec, *options)
        allocators = [NoneType if result is None else compat.allocator_like(result) for result in results]
        copiers = [_copier(tensor, strides.get(name)) for name, tensor in zip(given._fields, given, strict=True)]
        label = f"fusednorm::{spec.op}{self.suffix}"
        run = on_device_of(given.x, _copying(_launching(launch, allocators, label), copiers))
        if resize is None or given.x.stride() != strides_in_order(
            given.x.shape, order := spec.order or order_of(given.x)
        ):
            return run
        examples, new = (_without_values(given), _without_values(results)), compat.empty_strided(given.x.device)
        others = [i for i, name in enumerate(given._fields) if name in LIKE_THE_INPUT - {"x"} and given[i] is not None]
        fields = zip(results._fields, results, strict=True)
        sized = [
            (i, name, t.dtype) for i, (name, t) in enumerate(fields) if name in SIZED_BY_THE_INPUT and t is not None
        ]

        def resized(given: Any) -> Run | None:
            shape, strides = tuple(given.x.shape), given.x.stride()
            if strides != strides_in_order(shape, order) or not (found := resize(shape, strides, *examples)):
                return None
            (launch, stats_shape), own_allocators, own_copiers = found, allocators.copy(), copiers.copy()
            if self.suffix and not (given.stats.shape == stats_shape and given.stats.is_contiguous()):
                return None
            for place in others:
                if given[place].shape != shape:
                    return None
                own_copiers[place] = _copier(given[place], strides)
            for place, name, dtype in sized:
                layout = (stats_shape, (stats_shape[1], 1)) if name == "stats" else (shape, strides)
                own_allocators[place] = partial(new, layout[0], layout[1], dtype)
            return on_device_of(given.x, _copying(_launching(launch, own_allocators, label), own_copiers))

        return Resizable(run, resized)


class Saving(NamedTuple):
    """What a forward pass leaves for its backward."""

    tensors: tuple[str | None, ...]  # operands and results by name, in backward's order; None leaves one out
    options: tuple[Any, ...]
    returned: int = 1  # how many of the results the caller gets
    constant: str | None = None  # a result that depends on no operand that needs a gradient
    rebuilder: Rebuilder | None = None  # of the first result


class _Recipe(NamedTuple):
    pick_saved: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]
    options: tuple[Any, ...]
    pick_results: Callable[[Sequence[Tensor | None]], Any]
    constant: int | None
    rebuilder: Rebuilder | None


class Operation:
    """A forward pass whose last result, `stats`, is for its backward alone. Its runs return the other results.

    `saving(given, spec)` says what to keep. `backward(options, saved)` takes that and the results' gradients in the
    record `saved_as`, and returns the gradients of the leading `differentiable` operands.
    """

    def __init__(
        self,
        name: str,
        forward: Pass,
        saving: Callable[..., Saving],
        backward: Callable[[Any, Any], Sequence[Tensor | None]],
        saved_as: Any,
        differentiable: int,
    ) -> None:
        self.forward, self.saving, self.differentiable = forward, saving, differentiable
        self.places = {field: i for i, field in enumerate((*forward.operands._fields, *forward.results._fields, None))}
        constants = (None,) * (sum(len(r._fields) for r in (forward.operands, *forward.options)) - differentiable)

        def eager_forward(ctx: Any, plan: tuple[Run, _Recipe, Any], *_: Tensor | None) -> Any:
            run, recipe, given = plan
            results = run(given)
            _save(ctx, recipe, (*given, *results, None))
            if recording.observer is not None and recipe.rebuilder is not None:
                recording.observer(ctx, recipe.rebuilder, given, results[0])
            return recipe.pick_results(results)

        def eager_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            if hasattr(ctx, "before_backward"):
                ctx.before_backward()
                ctx.record = None  # a node outlives its backward
            return None, *backward(ctx.options, saved_as(*_saved_tensors(ctx, gradients[0]), *gradients))

        def op_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
            given, (spec,) = forward.parse(inputs)
            _save(ctx, self.recipe(given, spec), (*given, *output, None), output[-1])

        def op_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            return *backward(ctx.options, saved_as(*_saved_tensors(ctx, gradients[0]), *gradients[:-1])), *constants

        members = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
        function = type(name, (torch.autograd.Function,), members)
        self.apply = compat.direct_apply(function)
        if "weight" in forward.operands._fields:
            NORM_NODES.add(compat.node_class_of(function))
        forward.op.register_autograd(op_backward, setup_context=op_context)

    def recipe(self, given: Any, spec: Any) -> _Recipe:
        names, options, returned, constant, rebuilder = self.saving(given, spec)
        pick_saved = operator.itemgetter(*[self.places[name] for name in names])
        place = None if constant is None else self.places[constant]
        return _Recipe(pick_saved, options, operator.itemgetter(*range(returned)), place, rebuilder)

    def plan(self, path: Path, given: Any, spec: Any) -> Run:
        forward, count = self.forward.plan(path, given, spec), self.differentiable
        if path is Path.KERNELS and wants_grad(*given):
            apply, recipe = self.apply, self.recipe(given, spec)
            return wrapped(forward, lambda run: lambda given: apply((run, recipe, given), *given[:count]))
        if self.saving(given, spec).returned == 1:
            return wrapped(forward, lambda run: lambda given: run(given)[0])
        return wrapped(forward, lambda run: lambda given: tuple(run(given)[:-1]))


def _save(ctx: Any, recipe: _Recipe, tensors: Sequence[Tensor | None], *constants: Tensor | None) -> None:
    ctx.options = recipe.options
    ctx.save_for_backward(*recipe.pick_saved(tensors))
    ctx.set_materialize_grads(False)
    if recipe.constant is not None:
        constants += (tensors[recipe.constant],)
    if constants:
        ctx.mark_non_differentiable(*[tensor for tensor in constants if tensor is not None])


def _saved_tensors(ctx: Any, dy: Tensor | None) -> Sequence[Tensor | None]:
    """Where no wanted gradient depends on x, it was not saved, and dy stands in for it."""
    try:
        x, *others = ctx.saved_tensors
        return dy.detach() if x is None and dy is not None else x, *others
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"fusednorm's {ctx.options[0].op} reads its operands in backward, where a norm written by hand may keep a "
            f"copy. Change them out of place, or leave this norm to torch with convert(model, exclude=...): {error}"
        ) from None

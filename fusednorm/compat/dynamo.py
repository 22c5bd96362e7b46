"""Dynamo, its graphs and its symbolic numbers. It takes seconds to import, so nothing here does that early."""

import inspect
import itertools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from fusednorm.compat.names import Feature, find, private
from fusednorm.compat.tensors import TRACED_TENSORS

F = TypeVar("F", bound=Callable[..., Any])
# `convert` sets these attributes on modules.
EXCLUDED, RECOMPUTES = "_excluded_from_fusednorm", "_recomputed_by_fusednorm"
pad_in_a_graph = private("torch._C._nn.pad")  # Dynamo looks inside `F.pad`, and records this
# The region is past those of torch's checkpoints. There is only one, since the partitioner saves between two.
_RECOMPUTED = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 2**20}

FUSING = Feature(
    "fusednorm fuses no norm with its neighbours in a compiled graph",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "torch._dynamo.output_graph.OutputGraph.add_graph_finalizer",
    "torch._dynamo.guards.GuardBuilder.ID_MATCH",
    "torch._dynamo.guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT",
    "torch._dynamo.guards.install_guard",
    "torch._dynamo.source.AttrSource",
)


def numpy_left_untraced() -> Any:
    config = find("torch._dynamo.config")
    return config.patch(trace_numpy=False) if hasattr(config, "trace_numpy") else nullcontext()


def constant_under_compile(function: F) -> F:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def never_compiled(function: F) -> F:
    """Does what `torch.compiler.disable` does for a callback, without importing Dynamo and at no cost for each call."""
    try:
        frames = find("torch._C._dynamo.eval_frame")
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(F, torch.compiler.disable(function))
    return function


def undoing_its_effects(function: Callable[[], Any]) -> Any:
    """Calls it. Inside a checkpoint, Dynamo would otherwise take entering a function mode for a lasting effect."""
    name = "_disable_side_effect_safety_checks_for_current_subtracer"
    if torch.compiler.is_dynamo_compiling() and hasattr(torch._dynamo.utils, name):
        return getattr(torch._dynamo.utils, name)(function)
    return function()


def current_compilation() -> Any:
    """An object that is the same for all the graphs of one call of torch.compile."""
    return _output_graph().compiler_fn


def _output_graph() -> Any:
    return private("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx")().output


def _example_of(variable: Any) -> Any:
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if variable.python_type() in (tuple, list):
        return variable.python_type()(map(_example_of, variable.items))
    if variable.python_type() is dict:
        return {key: _example_of(item) for key, item in variable.keys_as_python_constant().items()}
    if "proxy" in vars(variable):
        return size_hint(variable.proxy.node.meta["example_value"])
    return variable.value


def examples_of_locals(*names: str) -> tuple[Any, ...] | None:
    """Returns these variables of the function that Dynamo is tracing, with fake tensors; or None if it cannot."""
    try:
        return tuple([_example_of(_output_graph().current_tx.symbolic_locals[name]) for name in names])
    except (AttributeError, KeyError, NotImplementedError):
        return None


def in_marked_modules(mark: str) -> Callable[[fx.Node], bool]:
    """Tells whether a node of the graph that Dynamo is compiling is in a module that has this attribute.

    Modules of one class may share the graph, so it is also made to guard which of them have it.
    """
    output, marked = _output_graph(), set()
    guards, install = private("torch._dynamo.guards.GuardBuilder"), private("torch._dynamo.guards.install_guard")
    absent = partial(private("torch._dynamo.guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT"), attr=mark)
    for key, variable in output.side_effects.id_to_variable.items():
        if isinstance(module := vars(variable).get("value"), nn.Module) and variable.source is not None:
            if mark in vars(module):
                marked.add(str(key))
                install(private("torch._dynamo.source.AttrSource")(variable.source, mark).make_guard(guards.ID_MATCH))
            else:
                install(variable.source.make_guard(absent))
    if isinstance(root := _root_module(), nn.Module) and mark in vars(root):
        return lambda node: True
    return lambda node: any(key.partition("@")[0] in marked for key in node.meta.get("nn_module_stack", ()))


def _root_module() -> object:
    """The module whose forward is compiled is its first argument, and is on no node's stack."""
    first = next(iter(_output_graph().local_scope.values()), None)
    return first[0] if isinstance(first, tuple) and first else first


def in_converted_modules(node: fx.Node) -> bool:
    kinds = [type(_root_module()), *(kind for _, kind in node.meta.get("nn_module_stack", {}).values())]
    return any(hasattr(kind, "_original_class") for kind in kinds)


def before_the_backend(rewrite: Callable[[fx.GraphModule], None], unless: str) -> None:
    """Has the graph that Dynamo is tracing rewritten once it is whole, unless its compiler is in that package."""
    if not FUSING.is_available():
        return
    output = _output_graph()
    backend = inspect.unwrap(getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn))
    package = getattr(getattr(backend, "compiler_fn", backend), "__module__", "")
    if not package.startswith(unless) and rewrite not in output.register_finalizer_fns:
        output.add_graph_finalizer(rewrite)


@contextmanager
def recomputed_by_the_partitioner() -> Iterator[None]:
    """What AOTAutograd traces in the block is not saved for backward. A checkpoint's own choice stands."""
    meta = fx.traceback.get_current_meta()
    added = {} if "recompute" in meta else _RECOMPUTED
    meta.update(added)
    try:
        yield
    finally:
        for key in added:
            meta.pop(key, None)


def mark_as_recomputed(node: fx.Node) -> None:
    """The same, for all that a node of Dynamo's graph is traced into."""
    node.meta.update(_RECOMPUTED)


def is_dynamos_refusal(error: Exception) -> bool:
    """Otherwise the traced code raised it, as it would have with real tensors."""
    is_unsupported = type(error).__name__ in ("Unsupported", "UserError") and "Observed exception" not in str(error)
    return is_unsupported or "NotImplementedError" in str(error)


def is_under_a_skipped_forward() -> bool:
    """Whether Dynamo gave up on a module, and is now compiling one of the pieces that it calls."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("forward") for name in itertools.takewhile("compile_wrapper".__ne__, names))


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each operator that refuses its shapes."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def guard_or_false(condition: Any) -> bool:
    """Returns the condition, or False where it depends on a size that only the data will tell."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return symbolic_shapes.guard_or_false(condition)


def statically_known_true(condition: Any) -> bool:
    """Whether it holds for every size that a compiler allows. It adds no guard, so it suits a choice of speed alone."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return symbolic_shapes.statically_known_true(condition)


def depends_on_data(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes)


def size_hint(number: Any) -> Any:
    """The value that a symbolic number had when it was traced. A size that depends on data counts as 8."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    node: Any = number.node
    if node.has_hint():
        return node.hint
    known = getattr(node.shape_env, "backed_var_to_val", None) or node.shape_env.var_to_val
    return int(node.expr.xreplace({symbol: known.get(symbol, 8) for symbol in node.expr.free_symbols}))


def is_guardable_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, torch.SymFloat) and value.node.has_hint())


def guarded_float(value: Any) -> float:
    return value if isinstance(value, float) else value.node.guard_float("", 0)


def was_written(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_inference() or value._version > 0)


def is_tracing(values: Sequence[object]) -> bool:
    return any(type(value) in TRACED_TENSORS for value in values)


def is_checkpoint(function: object) -> bool:
    return getattr(function, "__name__", None) in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def checkpoint_options(subgraph: Any) -> dict[str, Any]:
    """Those that Dynamo keeps with the subgraph, and not with the call."""
    return {"context_fn": context} if (context := subgraph.meta.get("_checkpoint_context_fn")) else {}


def activation_memory_budget(share: float) -> Any:
    return private("torch._functorch.config").patch(activation_memory_budget=share)

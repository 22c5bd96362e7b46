"""Dynamo, its graphs and its symbolic numbers. It takes seconds to import, so nothing here does that early."""

import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx, nn

from fusednorm.compat.names import Gone, find, private, warn_of_missing
from fusednorm.compat.tensors import TRACED_TENSORS

F = TypeVar("F", bound=Callable[..., Any])
EXCLUDED = "_excluded_from_fusednorm"  # an attribute of a module

_set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame", lambda callback: None)


def _stance() -> str:
    return getattr(getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None), "stance", "default")


def dynamo_is_on() -> bool:
    is_disabled = find("torch._dynamo.config.disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return _stance() == "default" and not is_disabled


def dynamo_settings(wanted: dict[str, Any]) -> Any:
    config = find("torch._dynamo.config")
    return config.patch({name: value for name, value in wanted.items() if hasattr(config, name)})


def run_if_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a graph that Dynamo has for the call, or else the function itself. torch.compile takes longer."""
    prior = _set_eval_frame(None if _stance() == "force_eager" else False)
    try:
        return function(*arguments)
    finally:
        _set_eval_frame(prior)


def constant_under_compile(function: F) -> F:
    """It is `torch.compiler.assume_constant_result`, which would import Dynamo."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def never_compiled(function: F) -> F:
    """It is `torch.compiler.disable` for a callback, without importing Dynamo and at no cost for each call."""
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
    translator = find("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx")
    return current_compilation if translator is None else translator().output.compiler_fn


def excluded_modules() -> Callable[[fx.Node], bool]:
    """Tells whether a node of the graph that Dynamo is compiling is in a module that `convert` was to leave alone.

    Modules of one class may share the graph, so it is also made to guard that the others are not excluded.
    """
    try:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output, excluded = InstructionTranslator.current_tx().output, set()
        for key, variable in output.side_effects.id_to_variable.items():
            if isinstance(module := vars(variable).get("value"), nn.Module) and variable.source is not None:
                if EXCLUDED in vars(module):
                    excluded.add(str(key))
                else:
                    install_guard(
                        variable.source.make_guard(partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=EXCLUDED))
                    )
        # The module whose forward is compiled is on no node's stack.
        is_the_root = any(isinstance(v, nn.Module) and EXCLUDED in vars(v) for v in [*output.local_scope.values()][:1])
    except (AttributeError, ImportError) as error:
        warn_of_missing(path := f"a name in torch._dynamo ({error})")
        raise Gone(path) from error
    return lambda node: (
        is_the_root or any(key.partition("@")[0] in excluded for key in node.meta.get("nn_module_stack", ()))
    )


def is_dynamos_refusal(error: Exception) -> bool:
    """Otherwise the traced code raised it, as it would have with real tensors."""
    is_unsupported = type(error).__name__ in ("Unsupported", "UserError") and "Observed exception" not in str(error)
    return is_unsupported or "NotImplementedError" in str(error)


def is_under_a_skipped_forward() -> bool:
    """Whether Dynamo gave up on a module, and is now compiling one of the pieces that it calls."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "forward" in itertools.takewhile("compile_wrapper".__ne__, names)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each operator that refuses its shapes."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def surely(condition: Any) -> bool:
    """False where it depends on a size that only the data will tell."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def depends_on_data(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes)


def likely(number: Any) -> Any:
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

"""Chooses the back end for a call, and the path by which it is reached."""

import importlib.util
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fusednorm import compat, kernels
from fusednorm.ops import checks

BackendName = Literal["auto", "triton", "cpu", "reference", "torch"]
BACKENDS = get_args(BackendName)
VARIABLE = "FUSEDNORM_BACKEND"
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_COMPILERS = {"cpu": "numba", "triton": "triton"}

# os.environ.get of a name that is not set takes a tenth of a small call.
_environment, _VARIABLE = getattr(os.environ, "_data"), os.environ.encodekey(VARIABLE)  # noqa: B009

logger = logging.getLogger("fusednorm")


class Path(Enum):
    KERNELS = "kernels"
    CUSTOM_OP = "kernels, as a custom op"
    INLINED = "maths for the compiler to fuse"
    REFERENCE = "the reference maths"
    TORCH = "torch's operator"


class Route(NamedTuple):
    path: Path
    backend: str
    reason: str


class Compiler(NamedTuple):
    generates_code: bool  # and so fuses pointwise maths. Otherwise each operator is a launch
    recomputes: bool  # whether it is to rebuild the norm's result in backward
    recomputes_sum: bool  # and the sum that a row norm takes first


class _Choice(threading.local):
    # Not a ContextVar, which torch.compile cannot read.
    def __init__(self) -> None:
        self.name: str | None = None
        self.compiler: Compiler | None = None  # while the call is traced as a node of a graph of torch.compile's


choice = _Choice()


def compiler_of(x: Tensor) -> Compiler | None:
    return choice.compiler if type(x) in compat.TRACED_TENSORS else None


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, but got {name!r}")
    return name


@contextmanager
def use_backend(name: BackendName) -> Iterator[None]:
    """Force a back end for this thread's forward calls. Backward uses the one that its forward did.

    Example:
        >>> with fusednorm.use_backend("torch"):
        ...     y = fusednorm.LayerNorm(8)(torch.randn(4, 8))
    """
    previous, choice.name = choice.name, _checked(name, "the back end")
    try:
        yield
    finally:
        choice.name = previous


def requested_backend() -> str | None:
    return compat.as_in_forward("back end", choice.name) or (_environment.get(_VARIABLE) and os.environ[VARIABLE])


@cache
def _obstacle(backend: str, device: torch.device) -> str | None:
    if importlib.util.find_spec(_COMPILERS[backend]) is None:
        return f"{_COMPILERS[backend].title()} is not installed"
    if compat.missing_essentials:
        return f"this torch has no {compat.missing_essentials[0]}"
    try:
        return kernels.load(backend).obstacle(device)
    except (AttributeError, ImportError) as error:
        return f"{_COMPILERS[backend].title()} cannot be imported: {error}"


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@compat.constant_under_compile
def _can_serve(backend: str, device: torch.device, forced: bool) -> bool:
    if (obstacle := _obstacle(backend, device)) is None:
        return True
    if forced:
        raise RuntimeError(f"the {backend} back end was forced, but {obstacle}")
    _warn_once(f"fusednorm uses torch's operators on {device.type}, with torch's speed and accuracy: {obstacle}")
    return False


def choose(device: torch.device) -> tuple[str, str]:
    """The back end for a device, and why."""
    forced = compat.as_in_forward("back end", choice.name)
    name = forced or _checked(os.environ.get(VARIABLE) or "auto", VARIABLE)
    if name == "auto":
        if device.type in _BY_DEVICE and _can_serve(_BY_DEVICE[device.type], device, False):
            return _BY_DEVICE[device.type], f"it serves {device.type}"
        return "torch", f"no kernels run on {device.type}"
    if device.type == "meta":
        return "torch", "a meta tensor has no values"
    if name in _COMPILERS:
        _can_serve(name, device, True)
    return name, "use_backend chose it" if forced else f"{VARIABLE} chose it"


def _foreign(tensors: Sequence[Tensor]) -> str | None:
    """What about these tensors only torch's own operators understand."""
    for tensor in tensors:
        if type(tensor) not in compat.PLAIN_TENSORS and type(tensor) not in compat.TRACED_TENSORS:
            return f"an operand is a {type(tensor).__name__}"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "an operand is nested, sparse or in oneDNN's layout"
    return None


def may_run_kernels(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    """What Dynamo must see of the route, so that it compiles again when that changes."""
    return not (compat.is_exporting() or _foreign(tensors)) and choose(x.device)[0] in _COMPILERS


def _compiler_is_better(op: str, x: Tensor) -> str | None:
    if x.is_cuda and op not in ("batch_norm", "group_norm", "instance_norm"):
        return "on a GPU the compiler's own row kernels move no more bytes, and fuse further"
    if op.endswith("rms_norm"):
        return "the compiler's own RMSNorm is faster"
    if op.endswith("layer_norm") and compat.depends_on_data(x.shape):
        return "the number of rows depends on data"
    return None


def _towards_kernels(backend: str, reason: str, tensors: Sequence[Tensor]) -> Route:
    if compat.transforms_active() or compat.forward_ad_active():
        return Route(Path.REFERENCE, backend, "torch.func or forward-mode AD is active")
    if torch.compiler.is_compiling() or compat.dispatch_modes():
        return Route(Path.CUSTOM_OP, backend, "a compiler or a dispatch mode is watching")
    for tensor in tensors:
        if type(tensor) in compat.TRACED_TENSORS:
            return Route(Path.CUSTOM_OP, backend, "an operand is being traced")
        if not compat.has_storage(tensor):
            return Route(Path.REFERENCE, backend, "an operand is batched")
        if compat.is_lazy(tensor):  # the dispatcher makes it real
            return Route(Path.CUSTOM_OP, backend, "an operand is lazily negated or zero")
    return Route(Path.KERNELS, backend, reason)


def _forward_route(x: Tensor, tensors: Sequence[Tensor], collective: bool, takes_complex: bool) -> Route:
    if compat.is_exporting():
        return Route(Path.TORCH, "torch", "the model is being exported")
    if foreign := _foreign(tensors):
        return Route(Path.TORCH, "torch", foreign)
    backend, reason = choose(x.device)
    if backend == "torch":
        return Route(Path.TORCH, backend, reason)
    if x.is_complex() and not takes_complex:
        return Route(Path.TORCH, "torch", "the input is complex")
    if backend == "reference":
        return Route(Path.REFERENCE, backend, reason)
    if not collective and compat.guard_or_false(x.numel() == 0):
        return Route(Path.REFERENCE, backend, "the input is empty")
    return _towards_kernels(backend, reason, tensors)


def _logged(op: str, x: Tensor, chosen: Route) -> Route:
    if not torch.compiler.is_dynamo_compiling() and logger.isEnabledFor(logging.DEBUG):
        how = chosen.path.value
        if chosen.path in (Path.KERNELS, Path.CUSTOM_OP):
            how = f"{chosen.backend} {how}"
        shape = "nested" if x.is_nested else list(x.shape)
        logger.debug("%s of %s %s on %s takes %s: %s", op, x.dtype, shape, x.device, how, chosen.reason)
    return chosen


def route(
    op: str, operands: Any,
    collective: bool = False, takes_complex: bool = False, pointwise: bool = False,
) -> Route:  # fmt: skip
    """In a `collective` call, a rank whose input is empty must still do what the other ranks do.

    A `pointwise` one takes no statistics.
    """
    checks.tensors(op, **operands._asdict())
    x, tensors = operands.x, [tensor for tensor in operands if tensor is not None]
    chosen = _forward_route(x, tensors, collective, takes_complex)
    if chosen.path is Path.CUSTOM_OP and (compiler := compiler_of(x)) and compiler.generates_code and not collective:
        reason = "it is pointwise, and may fold into a convolution" if pointwise else _compiler_is_better(op, x)
        chosen = chosen if reason is None else Route(Path.INLINED, chosen.backend, reason)
    return _logged(op, x, chosen)


def is_recomputed_by_a_compiler(x: Tensor) -> bool:
    return (compiler := compiler_of(x)) is not None and compiler.recomputes and torch.is_grad_enabled()


def runs_now(path: Path, x: Tensor) -> bool:
    """Whether the kernels run now. A plan that saves other tensors must serve both ways to them, for checkpoints."""
    return path is Path.KERNELS or (
        path is Path.CUSTOM_OP and not torch.compiler.is_compiling() and type(x) in compat.PLAIN_TENSORS
    )


def has_plain_operands(operands: Any) -> bool:
    """Whether the kernels could run on them here and now."""
    tensors = [tensor for tensor in operands if tensor is not None]
    return not _foreign(tensors) and _towards_kernels("", "", tensors).path is Path.KERNELS


def route_backward(op: str, backend: str, operands: Any) -> Route:
    """The back end is that of forward."""
    x, tensors = operands.x, [tensor for tensor in operands if tensor is not None]
    if torch.is_grad_enabled():
        chosen = Route(Path.REFERENCE, backend, "the gradients must themselves be differentiable")
    elif foreign := _foreign(tensors):
        chosen = Route(Path.REFERENCE, backend, foreign)
    else:
        chosen = _towards_kernels(backend, "forward did", tensors)
    return _logged(f"{op}_backward", x, chosen)

"""The six primitives that a back end offers, and the choice of back end.

Callers check sizes and allocate outputs; tensors arrive dense, and all tensors of the input's
shape share its memory order. An output that is None is not wanted.

A Welford state is four planes, [4, n]: count, hi, lo, m2. The mean is hi + lo, and m2 is the sum
of squared deviations from it. `hi` is always finite, so `lo` carries an infinite or NaN mean.
"""

import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from fusednorm.kernels.layout import ChannelView

BACKENDS = ("auto", "triton", "cpu", "reference")
ACTIVATIONS = (None, "relu", "silu", "gelu")
COUNT, HI, LO, M2 = range(4)
HAS_TRITON = importlib.util.find_spec("triton") is not None


class RowNorm(NamedTuple):
    """y = x̂ * (weight + weight_offset) + bias over contiguous rows; RMSNorm does not centre."""

    x: Tensor
    center: bool
    weight: Tensor | None
    weight_offset: float
    stats: Tensor  # [rows, 3]: rstd, hi, lo; or [rows, 1] without centring


class ChannelNorm(NamedTuple):
    """y = activation(x̂ * weight + bias + residual).

    With `eps` None, x is centred but not scaled, and weight and bias hold one value a statistic.
    """

    x: Tensor
    view: ChannelView
    stats: Tensor  # the merged Welford state
    eps: float | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None = None
    activation: str | None = None


class Report(NamedTuple):
    """Where the mean goes, and the variance or (with `root`) its square root.

    With `momentum`, or with `batches` for a cumulative average, they are blended into what is there.
    """

    mean: Tensor | None = None
    spread: Tensor | None = None
    correction: float = 1.0
    root: bool = False
    momentum: float | None = None
    batches: Tensor | None = None


NO_REPORT = Report()


def holds_gated_gradient(dresidual: Tensor | None, dy: Tensor, norm: ChannelNorm) -> bool:
    """Whether `dresidual` will hold dy behind the activation, unrounded. Making dx from it then saves a pass."""
    return dresidual is not None and dresidual.dtype in (norm.stats.dtype, norm.activation == "relu" and dy.dtype)


class Backend(Protocol):
    def rows_forward(
        self,
        norm: RowNorm,
        bias: Tensor | None,
        eps: float,
        residual: Tensor | None,
        total: Tensor | None,
        y: Tensor,
    ) -> None:
        """Fill `y` and `norm.stats`. With a residual, normalise `total` = x + residual."""

    def rows_backward(
        self,
        norm: RowNorm,
        dy: Tensor,
        dtotal: Tensor | None,
        dx: Tensor | None,
        dresidual: Tensor | None,
        dweight: Tensor | None,
        dbias: Tensor | None,
    ) -> None:
        """`norm.x` is what was normalised. `dresidual` is `dx` in another dtype."""

    def moments(self, x: Tensor, view: ChannelView, report: Report) -> Tensor:
        """The state of each statistic, [4, slots / pool]."""

    def merge(self, states: Tensor, report: Report) -> Tensor:
        """Pool the states of several ranks, [ranks, 4, n], in a fixed order."""

    def channels_forward(
        self, norm: ChannelNorm, y: Tensor, report: Report | None = None, running: tuple[Tensor, Tensor] | None = None
    ) -> None:
        """Fill `y`. With a `report`, first fill `norm.stats` from x; with a `running` mean and var, from them."""

    def channels_backward(
        self,
        norm: ChannelNorm,
        dy: Tensor,
        gradients: tuple[Tensor | None, ...],
        frozen: bool,
        sum_over_ranks: Callable[[Tensor], None] | None,
    ) -> None:
        """Fill the gradients of x, weight, bias and residual. `frozen` statistics are constants.

        `sum_over_ranks` is applied to the sums, [2, statistics], that dx takes from the whole batch.
        """


class _Choice(threading.local):
    # Not a ContextVar, which torch.compile cannot read.
    def __init__(self) -> None:
        self.name: str | None = None


_choice = _Choice()


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, but got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end ("auto", "triton", "cpu" or "reference") for this thread's forward calls."""
    previous, _choice.name = _choice.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _choice.name = previous


def choose(x: Tensor) -> str:
    """The back end for `x`: "triton", "cpu", "reference", or "torch" for torch's own operator."""
    name = _choice.name or os.environ.get("FUSEDNORM_BACKEND") or "auto"
    if name == "auto":
        return "cpu" if x.is_cpu else "triton" if x.is_cuda and HAS_TRITON else "torch"
    _checked(name, "FUSEDNORM_BACKEND")
    if x.is_meta:  # shapes only: there is nothing to serve
        return "torch"
    if name == "cpu" and not x.is_cpu:
        raise RuntimeError(f"the cpu back end was forced, but the input is on {x.device}")
    if name == "triton":
        if not HAS_TRITON:
            raise RuntimeError("the triton back end was forced, but Triton is not installed")
        if not (x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on"))):
            raise RuntimeError(
                f"the triton back end was forced, but the input is on {x.device}; it needs a CUDA tensor, "
                "or a CPU tensor with TRITON_INTERPRET=1 set before Triton is imported"
            )
    return name


@cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))

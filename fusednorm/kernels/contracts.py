"""What a back end offers.

A primitive takes a norm's options, a view that holds the sizes, the operands, and buffers for the results. It runs
nothing: it returns the launches that would fill those buffers, for a `Replay` to run on any operands like these.

Callers check sizes. Tensors arrive dense, and all those of the input's shape share its memory order, but for those to
which a `RowView` gives strides. An operand that is None is absent, and a result that is None is not wanted.

A Welford state is five planes, [5, n]: count, hi, lo, m2, scale. The mean is hi + lo, and m2 is the sum of
squared deviations from it, each first multiplied by `scale`. `hi` is always finite, so `lo` carries an infinite
or NaN mean.

A checksum is a sum, modulo 2**32, of one term for each value of a dense tensor. The term mixes the value's bits with
its place in memory, one to one, so any single change shows, and so do values that swap places. All NaNs count as one
value and so do both zeros, since their bits depend on the code that made them. A primitive leaves it in the last tensor
of its last launch, as int64 parts that add up to it.
"""

import math
from typing import Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from fusednorm.kernels.description import Buffer, Launches
from fusednorm.kernels.layout import ChannelView, RowView

ActivationName = Literal["relu", "silu", "gelu", "gelu_tanh", "relu6", "leaky_relu", "hardswish", "sigmoid"]
ACTIVATIONS = (None, *get_args(ActivationName))
STATE_PLANES = 5
COUNT, HI, LO, M2, SCALE = range(STATE_PLANES)
# A scale is 1 unless the squares left float32's range. These two bring any finite deviations back into it.
SHRINK, GROW = 2.0**-90, 2.0**90
MOST_SQUARES = 2.0**120  # of their sum
LEAST_VARIANCE = 2.0**-100  # with eps added
# The state of so few values would be a large share of their bytes, so these are measured again in backward.
SHORT_REDUCTION = {"cpu": 32, "triton": 128}
SHORT_GROUP = 512  # on a CPU

SATURATED = 100.0  # past this, the slope of every activation is constant
# These are odd, and have bits that look random: 2**32 over the golden ratio squared, and a prime.
CHECKSUM_STEP, CHECKSUM_MIXER = 0x61C88647, 0x27D4EB2F


class Activation(NamedTuple):
    name: str | None = None
    negative_slope: float = 0.0  # of "leaky_relu"


NO_ACTIVATION = Activation()


class RowNorm(NamedTuple):
    """z = x̂ * (weight + weight_offset) + bias over rows of x + residual. RMSNorm does not centre.

    y = activation(z); or, given a gate, z * activation(gate). The planner checks a caller's record, and completes it.
    """

    op: str  # the public function's name
    normalized_shape: tuple[int, ...]
    eps: float  # a caller of RMSNorm may give None, for torch's
    out_dtype: torch.dtype | None = None
    weight_offset: float = 0.0
    activation: str | None = None
    negative_slope: float = 0.01
    broadcasts: bool = False  # whether a parameter may have size 1 where the input does not
    order: tuple[int, ...] = ()  # of the results' dimensions in memory, outermost first; by default, torch's
    exposes_sum: bool = False  # whether the gradient of x + residual must hold the norm's share too
    least_length: float = 0.0  # a row that is shorter counts as this long, as in `F.normalize`
    # Only the planner sets these.
    parameter_shape: tuple[int, ...] = ()  # of the weight and the bias, which broadcast to the input
    backend: str = ""

    @property
    def center(self) -> bool:
        return not self.op.endswith("rms_norm")

    @property
    def rank(self) -> int:
        return len(self.normalized_shape)

    @property
    def applied(self) -> Activation:
        return Activation(self.activation, self.negative_slope)

    @property
    def largest_rstd(self) -> float:
        """That of a row of `least_length`. A row that reaches it is only scaled, so its statistics have no gradient."""
        return 1 / (self.least_length / max(1, self.normalized_shape[-1]) ** 0.5) if self.least_length else math.inf


class RowOperands(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None  # like the bias, [groups, width]
    bias: Tensor | None = None
    gate: Tensor | None = None


class RowResults(NamedTuple):
    y: Buffer
    total: Buffer | None  # x + residual
    stats: Buffer  # [rows, 3]: rstd, hi, lo; or [rows, 1] without centring


class RowRebuildOperands(NamedTuple):
    x: Tensor  # what was normalised: with a residual, the total
    weight: Tensor | None
    bias: Tensor | None
    gate: Tensor | None
    stats: Tensor


class RowBackwardOperands(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None  # needed only behind an activation or a gate
    gate: Tensor | None
    stats: Tensor
    dy: Tensor
    dtotal: Tensor | None = None


class RowGradients(NamedTuple):
    dx: Buffer | None
    dresidual: Buffer | None  # dx in another dtype
    dweight: Buffer | None
    dbias: Buffer | None
    dgate: Buffer | None


class Report(NamedTuple):
    """How a state becomes a mean and a spread."""

    correction: float = 1.0
    root: bool = False  # the spread is the standard deviation, and not the variance
    blend: bool = False  # with what is there, at `momentum`; or, given a count of batches, at its inverse
    momentum: float = 0.0
    eps: float = 0.0  # that a norm will add to the variance. Squares far below it need no scale
    counts: bool = False  # the count of batches goes up by one instead, and `momentum` holds


class Reported(NamedTuple):
    """Where a `Report` goes."""

    batches: Tensor | None = None
    mean: Tensor | Buffer | None = None
    spread: Tensor | Buffer | None = None
    stats: Buffer | None = None  # the merged state. `moments` can do without, for up to SHORT_REDUCTION values


class MomentBackwardOperands(NamedTuple):
    x: Tensor
    stats: Tensor | None  # if forward kept none, x is measured again
    dspread: Tensor | None  # for the kernels, this and dmean are in the order of the view's statistics
    dmean: Tensor | None


class ChannelNorm(NamedTuple):
    """y = activation(x̂ * weight + bias + residual), for BatchNorm, GroupNorm and InstanceNorm.

    The planner checks a caller's record, and completes it.
    """

    op: str  # the public function's name
    eps: float
    from_input: bool = True  # whether the statistics are the input's, which are then blended into any running ones
    momentum: float | None = 0.0  # with None, the count of batches sets the rate
    groups: int = 0  # 0 for BatchNorm
    activation: str | None = None
    negative_slope: float = 0.01
    ranks: str | None = None  # the process group that shares BatchNorm's statistics
    torchs_layout: bool = False  # whether GroupNorm's result must lie as torch's does, and not as its input does
    order: tuple[int, ...] = ()  # of the result's dimensions in memory, outermost first; by default, torch's
    out_dtype: torch.dtype | None = None
    has_two_readers: bool = False  # the call then returns y twice, and backward gets a gradient for each
    # Only the planner sets these.
    backend: str = ""
    counts: bool = False  # the kernel adds one to the count of batches
    keeps_stats: bool = True  # else backward measures x again, as a CPU can for groups of up to SHORT_GROUP values
    copies_input: bool = False  # each pass copies x into `order`, so that the node saves the original, as torch's does

    @property
    def applied(self) -> Activation:
        return Activation(self.activation, self.negative_slope)

    @property
    def report(self) -> Report:
        return Report(blend=True, momentum=self.momentum or 0.0, eps=self.eps, counts=self.counts)


class ChannelOperands(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None  # int64; it sets the rate of a cumulative average, unless the norm `counts`


class ChannelResults(NamedTuple):
    y: Buffer
    stats: Buffer


class RebuildOperands(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor


class ChannelBackwardOperands(NamedTuple):
    x: Tensor
    # This and the bias are needed only behind an activation. Behind a ReLU it is the result, which has the same signs.
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    dy: Tensor
    second_dy: Tensor | None = None  # a second reader's. Triton's kernels add it to dy, and round as autograd would


class ChannelGradients(NamedTuple):
    dx: Buffer | None
    dresidual: Buffer | None = None
    dweight: Buffer | None = None
    dbias: Buffer | None = None


class ChannelSums(NamedTuple):
    sums: Buffer  # [2, statistics]: of g and of g * x̂, where g is the gradient of x̂
    dresidual: Buffer | None
    dweight: Buffer | None
    dbias: Buffer | None


def holds_gated_gradient(norm: ChannelNorm, given: ChannelBackwardOperands, dresidual: Buffer | None) -> bool:
    """Whether `dresidual` will hold dy behind the activation, unrounded. Making dx from it then saves a pass."""
    if dresidual is None:
        return False
    return dresidual.dtype == given.stats.dtype or (
        norm.activation in (None, "relu", "relu6") and dresidual.dtype == given.dy.dtype
    )


def needs_gradient_sums(norm: ChannelNorm, wanted: ChannelGradients) -> bool:
    """Whether backward takes the sweep that sums dy, which is also the one that writes `dresidual`."""
    others = (wanted.dresidual, wanted.dweight, wanted.dbias)
    return norm.from_input or any(gradient is not None for gradient in others)


class Backend(Protocol):
    def obstacle(self, device: torch.device) -> str | None:
        """Why these kernels cannot run on the device, if they cannot."""

    def rows_forward(self, norm: RowNorm, view: RowView, given: RowOperands, results: RowResults) -> Launches: ...

    def rows_backward(
        self, norm: RowNorm, view: RowView, given: RowBackwardOperands, wanted: RowGradients
    ) -> Launches: ...

    def rows_rebuild(self, norm: RowNorm, view: RowView, given: RowRebuildOperands, y: Buffer) -> Launches:
        """Writes y from forward's statistics, with forward's bits, and takes its checksum."""

    def columns_forward(self, norm: RowNorm, view: ChannelView, given: RowOperands, results: RowResults) -> Launches:
        """The same z, over `outer` of a view whose `inner` is 1: the channels of an NCHW tensor.

        It takes no residual, gate or activation, and holds its statistics as [3 or 1, columns].
        """

    def columns_backward(
        self, norm: RowNorm, view: ChannelView, given: RowBackwardOperands, wanted: RowGradients
    ) -> Launches: ...

    def moments(self, report: Report, view: ChannelView, x: Tensor, reported: Reported) -> Launches:
        """It does not blend, and takes no count of batches."""

    def moments_backward(
        self, report: Report, view: ChannelView, given: MomentBackwardOperands, dx: Buffer
    ) -> Launches: ...

    def merge(self, report: Report, ranks: int, slots: int, states: Tensor, reported: Reported) -> Launches:
        """Pools the ranks' states, [ranks, planes, slots], in a fixed order."""

    def channels_forward(
        self, norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults
    ) -> Launches:
        """It fills `stats` with the input's state, or with a copy of the running statistics."""

    def channels_normalize(
        self, norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults
    ) -> Launches:
        """The second half of `channels_forward`, for `stats` that `merge` has filled."""

    def channels_backward(
        self, norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelGradients
    ) -> Launches: ...

    def channel_sums(
        self, norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, wanted: ChannelSums
    ) -> Launches:
        """The first half of `channels_backward`, so that ranks can add up their sums in between."""

    def channel_dx(
        self, norm: ChannelNorm, view: ChannelView, given: ChannelBackwardOperands, sums: Tensor, dx: Buffer
    ) -> Launches:
        """The second half."""

    def checksum(self, x: Tensor, factor: Tensor | None, y: Buffer | None) -> Launches:
        """Of x; or of y, to which it first writes x, times any factor. None of them may then be float64."""

    def channels_rebuild(
        self, norm: ChannelNorm, view: ChannelView, given: RebuildOperands, y: Buffer, stepwise: bool
    ) -> Launches:
        """Writes y from statistics that are known, and takes its checksum.

        If `stepwise`, it rounds to y's dtype after the norm and after the addition, as separate operators do.
        """

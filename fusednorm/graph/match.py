"""Tells whether a call completes a norm. What is not understood exactly is left to torch."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.graph.nodes import Node, is_constant, nodes_in
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation, ChannelNorm, ChannelOperands
from fusednorm.moments import NUMPY_NAMES
from fusednorm.ops.checks import FLOATS
from fusednorm.ops.traced import decoded, fused_norm

_HALVES = (torch.float16, torch.bfloat16)
_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var")


class Term(NamedTuple):
    """A factor of `node + offset`."""

    node: Node
    offset: float = 0.0


@dataclass
class Match:
    """`last` equals a norm of `x`. `core` is where the plain norm is complete."""

    op: str
    x: Node
    core: Node
    last: Node
    # For the channel norms. Their activation and residual are the match's own.
    call: ChannelNorm | None = None
    channel_operands: Any = None  # `ChannelOperands` of nodes
    activation: Activation = NO_ACTIVATION
    # For the row norms: (x̂ * weight + bias) * scale + shift, over `dims`.
    dims: tuple[int, ...] = ()
    eps: float | None = None
    least_length: float = 0.0
    weight: Term | None = None
    bias: Node | None = None
    scale: Term | None = None
    shift: Node | None = None
    gate: Node | None = None
    residual: Node | None = None  # a row norm adds it to x first, and a channel norm to its result
    total: Node | None = None  # the call that made the sum of x and a row norm's residual
    starts_early: bool = False  # at `total`, which is needed before `last`
    stopped_by: str | None = None  # why a neighbour is not fused
    absorbed: frozenset[Node] = frozenset()  # the calls after `core`
    out_dtype: torch.dtype | None = None  # to which its reader would round it
    read_through: tuple[Node, ...] = ()  # the calls on the way to its readers, if those have settled anything
    in_parent: bool = False  # whether any of it, casts aside, was computed outside the module's children

    @property
    def operands(self) -> set[Node]:
        terms = [term.node for term in (self.weight, self.scale) if term is not None]
        addends = [self.bias, self.shift, self.residual]
        return set(nodes_in([self.x, self.gate, *addends, *terms, self.call, self.channel_operands]))


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_float(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and getattr(node.value, "dtype", None) in FLOATS


def _args(node: object, name: str, count: int) -> tuple[Any, ...] | None:
    """The arguments of a plain call that gives a new float tensor."""
    if is_float(node) and node.name == name and len(node.args) == count and not (node.kwargs or node.writes):
        return node.args
    return None


def _either_way(node: object, name: str) -> Iterator[tuple[Any, Any]]:
    if args := _args(node, name, 2):
        yield args[0], args[1]
        yield args[1], args[0]


def is_cast(node: Node) -> bool:
    args = _args(node, "cast", 2)
    return args is not None and is_float(args[0]) and isinstance(args[1], torch.dtype)


def unwidened(node: Any) -> Any:
    """The half tensor behind a float32 copy of it. The kernels widen as they load."""
    widens = isinstance(node, Node) and is_cast(node) and node.value.dtype is torch.float32
    return node.args[0] if widens and node.args[0].value.dtype in _HALVES else node


def _unrounded(node: Any) -> Any:
    """A result of arithmetic, before any cast."""
    return _unrounded(node.args[0]) if isinstance(node, Node) and is_cast(node) else node


def _reduction(node: Any, name: str) -> tuple[Node, tuple[int, ...]] | None:
    """What is reduced, and over which dimensions, if those are kept. A variance must be the biased one."""
    if not (is_float(node) and node.name == name and node.args and is_float(x := node.args[0])):
        return None
    names = ("dim", "keepdim") if name == "mean" else ("dim", "unbiased", "keepdim")
    arguments = dict(zip(names, node.args[1:], strict=False))
    arguments |= {NUMPY_NAMES.get(key, key): value for key, value in node.kwargs.items()}
    dim, keepdim = arguments.pop("dim", None), arguments.pop("keepdim", False)
    biased: list[dict[str, Any]] = [{}] if name == "mean" else [{"unbiased": False}, {"correction": 0}]
    dims = (dim,) if type(dim) is int else dim
    if keepdim is not True or arguments not in biased or not isinstance(dims, tuple | list) or not dims:
        return None
    if not all(type(d) is int for d in dims):  # Dynamo makes a symbol of one that has changed
        return None
    rank = x.value.dim()
    return x, (tuple(sorted(d % rank for d in dims)) if rank else ())


def _centred(node: Any, dims: tuple[int, ...]) -> Node | None:
    """x, if this is x less its mean."""
    if (args := _args(_unrounded(node), "sub", 2)) and (mean := _reduction(_unrounded(args[1]), "mean")):
        return unwidened(args[0]) if unwidened(mean[0]) is unwidened(args[0]) and mean[1] == dims else None
    return None


def _squared(node: Any) -> Node | None:
    if (args := _args(node, "pow", 2)) and is_number(args[1]) and args[1] == 2:
        return args[0]
    if (args := _args(node, "mul", 2)) and args[0] is args[1]:
        return args[0]
    return args[0] if (args := _args(node, "square", 1)) else None


def _raised(node: Any, power: float) -> Node | None:
    """What this is the square root (power 0.5), or the inverse square root, of."""
    node = _unrounded(node)
    if args := _args(node, "sqrt" if power > 0 else "rsqrt", 1):
        return args[0]
    if (args := _args(node, "pow", 2)) and is_number(args[1]) and args[1] == power:
        return args[0]
    inverted = _args(node, "reciprocal", 1) or _args(node, "number over", 2)
    return _raised(inverted[0], 0.5) if power < 0 and inverted and inverted[1:] in ((), (1,)) else None


def _plus_eps(node: Any) -> tuple[Node, float] | None:
    return next(((_unrounded(a), b) for a, b in _either_way(node, "add") if is_number(b) and b >= 0), None)


def _quotient(core: Node, numerator: Any, radicand: Node | None) -> Match | None:
    """`numerator / sqrt(radicand)`, if that is a norm."""
    if not (is_float(numerator) and (shifted := _plus_eps(radicand))):
        return None
    variance, eps = shifted
    if reduced := _reduction(variance, "var"):
        x: Any = unwidened(reduced[0])
        dims = reduced[1]
        is_centred = _centred(numerator, dims) is x
        return Match("layer_norm", x, core, core, dims=dims, eps=eps) if is_centred else None
    if not ((reduced := _reduction(variance, "mean")) and (d := _squared(_unrounded(reduced[0])))):
        return None
    dims = reduced[1]
    if (centred := _centred(d, dims)) is not None and centred is _centred(numerator, dims):
        return Match("layer_norm", centred, core, core, dims=dims, eps=eps)
    if unwidened(d) is unwidened(numerator):
        return Match("rms_norm", unwidened(d), core, core, dims=dims, eps=eps)
    return None


def term_of(node: Node) -> Term:
    for tensor, offset in _either_way(unwidened(node), "add"):
        if is_number(offset) and is_float(tensor):
            return Term(unwidened(tensor), float(offset))
    return Term(unwidened(node))


def is_parameter(match: Match, node: Any) -> bool:
    """Whether it has one value for each normalised element, and not one for each element of x."""
    x = match.x.value
    if not is_operand(match, node) or node.value.dim() > x.dim():
        return False
    shape = (1,) * (x.dim() - node.value.dim()) + tuple(node.value.shape)
    fits = all(size == x.shape[d] or (size == 1 and d not in match.dims) for d, size in enumerate(shape))
    is_one_row = all(size == 1 for d, size in enumerate(shape) if d not in match.dims)
    return fits and (shape != x.shape or node.value.dim() < x.dim() or is_one_row)


def is_operand(match: Match, node: Any) -> bool:
    return is_float(node) and node.value.device == match.x.value.device


def _weighted(core: Node, numerator: Any, radicand: Node | None, weight: Any) -> Match | None:
    """`weight * numerator / sqrt(radicand)`, if that is a norm."""
    if (found := _quotient(core, numerator, radicand)) is None or not is_parameter(found, weight):
        return None
    found.weight = term_of(weight)
    return found


def _written_out(node: Node) -> Match | None:
    """x * rsqrt(mean(x²) + eps) and its relatives. The weight may have been multiplied into either factor."""
    if args := _args(node, "div", 2):
        radicand = _raised(args[1], 0.5)
        weighted = (_weighted(node, d, radicand, weight) for d, weight in _either_way(args[0], "mul"))
        return _quotient(node, args[0], radicand) or next(filter(None, weighted), None)
    for a, b in _either_way(node, "mul"):
        if found := _quotient(node, a, _raised(b, -0.5)):
            return found
        arrangements = [(d, b, w) for d, w in _either_way(a, "mul")] + [(a, r, w) for r, w in _either_way(b, "mul")]
        for numerator, inverse, weight in arrangements:
            if found := _weighted(node, numerator, _raised(inverse, -0.5), weight):
                return found
    return None


def is_variance(node: Node) -> bool:
    is_call = node.name in ("var", "std") and bool(node.args) and "out" not in node.kwargs
    return is_call and is_float(node.args[0]) and node.value.is_contiguous()


def _operator(node: Node) -> Match | None:
    """A call of torch's own norm."""
    if node.name is None or not node.name.endswith("_norm"):
        return None
    bound = inspect.signature(getattr(F, node.name)).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    x, eps = arguments.pop("input"), arguments["eps"]
    has_valid_eps = (is_number(eps) and eps >= 0) or (eps is None and node.name == "rms_norm")
    if not (is_float(x) and has_valid_eps):
        return None
    if node.name not in ("layer_norm", "rms_norm"):
        call = ChannelNorm(
            op=node.name,
            eps=eps,
            from_input=arguments.get("training", arguments.get("use_input_stats", True)),
            momentum=arguments.get("momentum", 0.0),
            groups=arguments.get("num_groups", 0),
            torchs_layout=node.name == "group_norm",
        )
        operands = ChannelOperands(cast(Any, x), **{name: arguments.get(name) for name in _BY_CHANNEL})
        return Match(node.name, x, node, node, call, operands)
    dims = tuple(range(x.value.dim() - len(arguments["normalized_shape"]), x.value.dim()))
    weight = None if arguments["weight"] is None else term_of(arguments["weight"])
    return Match(
        node.name, unwidened(x), node, node, dims=dims, eps=eps, weight=weight, bias=unwidened(arguments.get("bias"))
    )


def _own_call(node: Node) -> Match | None:
    """A converted module's call, which is found as torch's operator would be."""
    if node.function is not fused_norm or not is_float(node):
        return None
    call, operands = decoded(*node.args)
    if isinstance(call, ChannelNorm):
        match = Match(call.op, operands.x, node, node, call, operands, residual=operands.residual)
    elif is_constant((call.eps, call.weight_offset)) and not call.order:
        dims = tuple(range(operands.x.value.dim() - len(call.normalized_shape), operands.x.value.dim()))
        match = Match(
            call.op, unwidened(operands.x), node, node, dims=dims, eps=call.eps, bias=operands.bias, gate=operands.gate
        )
        match.weight = None if operands.weight is None else Term(operands.weight, call.weight_offset)
    else:
        return None
    match.activation = NO_ACTIVATION if call.activation is None else Activation(call.activation, call.negative_slope)
    return match if is_number(call.negative_slope) else None


def _scaled_unit_vector(core: Node, unit: Node, number: float) -> Match | None:
    """`unit * number`, if `unit` is F.normalize(x) and the number is sqrt(width). That is an RMSNorm."""
    if not is_float(unit) or unit.name != "normalize":
        return None
    bound = inspect.signature(F.normalize).bind(*unit.args, **unit.kwargs)
    bound.apply_defaults()
    x, power, dim, least, out = bound.arguments.values()
    is_euclidean = is_number(power) and power == 2 and is_number(least) and least > 0
    if not (is_euclidean and is_float(x) and x.value.dim() > 0 and type(dim) is int and out is None):
        return None
    width = round(number * number) if 0 < number < 2**32 else 0
    # Dynamo guards the answer either way, so the graph of another width does not serve this one.
    if not (math.isclose(number, width**0.5, rel_tol=1e-15) and compat.guard_or_false(x.sizes[dim] == width)):
        return None
    return Match("rms_norm", unwidened(x), core, core, dims=(dim % x.value.dim(),), eps=0.0, least_length=least)


def _normalized(node: Node) -> Match | None:
    """F.normalize(x) * sqrt(width). The weight may come before the number."""
    for product, number in _either_way(node, "mul"):
        if not is_number(number):
            continue
        if match := _scaled_unit_vector(node, _unrounded(product), number):
            return match
        for unit, weight in _either_way(product, "mul"):
            if (match := _scaled_unit_vector(node, _unrounded(unit), number)) and is_parameter(match, weight):
                match.weight = term_of(weight)
                return match
    return None


def _unshaped(node: Node) -> Node:
    return _unshaped(node.args[0]) if node.name == "reshape" else node


def _frozen_batch_norm(core: Node, x: Any, eps: float, **by_channel: Any) -> Match | None:
    """Returns the match, if the parts have one value for each channel and the statistics are constant."""
    if not (is_float(x) and x.value.shape == core.value.shape and x.value.dim() > 1):
        return None
    shape = [size if d == 1 else 1 for d, size in enumerate(core.value.shape)]
    for part in by_channel.values():
        if not is_float(part) or part.follows_input or list(part.value.shape) not in (shape, shape[1:]):
            return None
    parts: dict[str, Any] = {name: _unshaped(part) for name, part in by_channel.items()}
    if any(part.function is not None or part.needs_gradient for part in (parts["running_mean"], parts["running_var"])):
        return None
    call = ChannelNorm(op="batch_norm", eps=eps, from_input=False)
    return Match("frozen_batch_norm", x, core, core, call, ChannelOperands(cast(Any, x), **parts))


def _frozen(node: Node) -> Match | None:
    """x * scale + (bias - mean * scale) by channel, where scale = weight * rsqrt(var + eps)."""
    for product, shift in _either_way(node, "add"):
        bias, moved_mean = _args(shift, "sub", 2) or (None, None)
        for x, scale in _either_way(product, "mul"):
            mean = next((mean for mean, factor in _either_way(moved_mean, "mul") if factor is scale), None)
            for weight, inverse in _either_way(scale, "mul"):
                var, eps = _plus_eps(_raised(inverse, -0.5)) or (None, 0.0)
                match = _frozen_batch_norm(node, x, eps, running_mean=mean, running_var=var, weight=weight, bias=bias)
                if match is not None:
                    return match
    return None


def norm_ending_at(node: Node) -> Match | None:
    return _operator(node) or _own_call(node) or _written_out(node) or _normalized(node) or _frozen(node)

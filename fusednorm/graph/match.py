"""Finds the norms in a graph, and changes nothing. What is not understood exactly is left to torch."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.nn import functional as F

from fusednorm.graph.nodes import Graph, Node, nodes_in
from fusednorm.kernels.contracts import NO_ACTIVATION, Activation

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)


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
    arguments: dict[str, Any] = field(default_factory=dict)  # of torch's operator, but for the row norms
    activation: Activation = NO_ACTIVATION
    # For the row norms: (x̂ * weight + bias) * scale + shift, over `dims`.
    dims: tuple[int, ...] = ()
    eps: float | None = None
    weight: Term | None = None
    bias: Node | None = None
    scale: Term | None = None
    shift: Node | None = None
    gate: Node | None = None
    absorbed: frozenset[Node] = frozenset()  # the calls after `core`
    in_parent: bool = False  # whether any of it, casts aside, was computed outside the module's children

    @property
    def operands(self) -> set[Node]:
        terms = [term.node for term in (self.weight, self.scale) if term is not None]
        return set(nodes_in([self.x, self.bias, self.shift, self.gate, *terms, self.arguments]))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_float(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and getattr(node.value, "dtype", None) in _FLOATS


def _args(node: object, name: str, count: int) -> tuple[Any, ...] | None:
    """The arguments of a plain call that gives a new float tensor."""
    if _is_float(node) and node.name == name and len(node.args) == count and not (node.kwargs or node.writes):
        return node.args
    return None


def _either_way(node: object, name: str) -> Iterator[tuple[Any, Any]]:
    if args := _args(node, name, 2):
        yield args[0], args[1]
        yield args[1], args[0]


def _is_cast(node: Node) -> bool:
    args = _args(node, "cast", 2)
    return args is not None and _is_float(args[0]) and isinstance(args[1], torch.dtype)


def _narrow(node: Any) -> Any:
    """The half tensor behind a float32 copy of it. The kernels widen as they load."""
    widens = isinstance(node, Node) and _is_cast(node) and node.value.dtype is torch.float32
    return node.args[0] if widens and node.args[0].value.dtype in _HALVES else node


def _unrounded(node: Any) -> Any:
    """A result of arithmetic, before any cast."""
    return _unrounded(node.args[0]) if isinstance(node, Node) and _is_cast(node) else node


def _reduction(node: Any, name: str) -> tuple[Node, tuple[int, ...]] | None:
    """What is reduced, and over which dimensions, if those are kept. A variance must be the biased one."""
    if not (_is_float(node) and node.name == name and node.args and _is_float(x := node.args[0])):
        return None
    names = ("dim", "keepdim") if name == "mean" else ("dim", "unbiased", "keepdim")
    given = dict(zip(names, node.args[1:], strict=False)) | {
        {"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in node.kwargs.items()
    }
    dim = given.pop("dim", None)
    biased: list[dict[str, Any]] = [{}] if name == "mean" else [{"unbiased": False}, {"correction": 0}]
    dims = (dim,) if type(dim) is int else dim
    if given.pop("keepdim", False) is not True or given not in biased or not isinstance(dims, tuple | list) or not dims:
        return None
    return x, tuple(sorted(d % x.value.dim() for d in dims)) if x.value.dim() else ()


def _centred(node: Any, dims: tuple[int, ...]) -> Node | None:
    """x, if this is x less its mean."""
    if (args := _args(_unrounded(node), "sub", 2)) and (mean := _reduction(_unrounded(args[1]), "mean")):
        return _narrow(args[0]) if _narrow(mean[0]) is _narrow(args[0]) and mean[1] == dims else None
    return None


def _squared(node: Any) -> Node | None:
    if (args := _args(node, "pow", 2)) and _is_number(args[1]) and args[1] == 2:
        return args[0]
    if (args := _args(node, "mul", 2)) and args[0] is args[1]:
        return args[0]
    return args[0] if (args := _args(node, "square", 1)) else None


def _raised(node: Any, power: float) -> Node | None:
    """What this is the square root (power 0.5), or the inverse square root, of."""
    node = _unrounded(node)
    if args := _args(node, "sqrt" if power > 0 else "rsqrt", 1):
        return args[0]
    if (args := _args(node, "pow", 2)) and _is_number(args[1]) and args[1] == power:
        return args[0]
    inverted = _args(node, "reciprocal", 1) or _args(node, "number over", 2)
    return _raised(inverted[0], 0.5) if power < 0 and inverted and inverted[1:] in ((), (1,)) else None


def _plus_eps(node: Any) -> tuple[Node, float] | None:
    return next(((_unrounded(a), b) for a, b in _either_way(node, "add") if _is_number(b) and b >= 0), None)


def _quotient(core: Node, numerator: Any, radicand: Node | None) -> Match | None:
    """`numerator / sqrt(radicand)`, if that is a norm."""
    if not (_is_float(numerator) and (shifted := _plus_eps(radicand))):
        return None
    variance, eps = shifted
    if reduced := _reduction(variance, "var"):
        x: Any = _narrow(reduced[0])
        dims = reduced[1]
        is_centred = _centred(numerator, dims) is x
        return Match("layer_norm", x, core, core, dims=dims, eps=eps) if is_centred else None
    if not ((reduced := _reduction(variance, "mean")) and (d := _squared(_unrounded(reduced[0])))):
        return None
    dims = reduced[1]
    if (centred := _centred(d, dims)) is not None and centred is _centred(numerator, dims):
        return Match("layer_norm", centred, core, core, dims=dims, eps=eps)
    return Match("rms_norm", _narrow(d), core, core, dims=dims, eps=eps) if _narrow(d) is _narrow(numerator) else None


def _term(node: Node) -> Term:
    for tensor, offset in _either_way(_narrow(node), "add"):
        if _is_number(offset) and _is_float(tensor):
            return Term(_narrow(tensor), float(offset))
    return Term(_narrow(node))


def _is_parameter(match: Match, node: Any) -> bool:
    """Whether it has one value for each normalised element, and not one for each element of x."""
    x = match.x.value
    if not _is_operand(match, node) or node.value.dim() > x.dim():
        return False
    shape = (1,) * (x.dim() - node.value.dim()) + tuple(node.value.shape)
    fits = all(size == x.shape[d] or (size == 1 and d not in match.dims) for d, size in enumerate(shape))
    return fits and (
        shape != x.shape
        or node.value.dim() < x.dim()
        or all(n == 1 for d, n in enumerate(shape) if d not in match.dims)
    )


def _is_operand(match: Match, node: Any) -> bool:
    return _is_float(node) and node.value.device == match.x.value.device


def _written_out(node: Node) -> Match | None:
    """x * rsqrt(mean(x²) + eps) and its relatives. The weight may have been multiplied into either factor."""
    if args := _args(node, "div", 2):
        return _quotient(node, args[0], _raised(args[1], 0.5))
    for a, b in _either_way(node, "mul"):
        if found := _quotient(node, a, _raised(b, -0.5)):
            return found
        arrangements = [(d, b, w) for d, w in _either_way(a, "mul")] + [(a, r, w) for r, w in _either_way(b, "mul")]
        for numerator, inverse, weight in arrangements:
            if (found := _quotient(node, numerator, _raised(inverse, -0.5))) and _is_parameter(found, weight):
                found.weight = _term(weight)
                return found
    return None


def _is_variance(node: Node) -> bool:
    is_call = node.name in ("var", "std") and bool(node.args) and "out" not in node.kwargs
    return is_call and _is_float(node.args[0]) and node.value.is_contiguous()


def _operator(node: Node) -> Match | None:
    """A call of torch's own norm."""
    if node.name is None or not node.name.endswith("_norm"):
        return None
    bound = inspect.signature(getattr(F, node.name)).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    x, eps = given.pop("input"), given["eps"]
    if not _is_float(x) or not (_is_number(eps) and eps >= 0 if eps is not None else node.name == "rms_norm"):
        return None
    if node.name not in ("layer_norm", "rms_norm"):
        return Match(node.name, x, node, node, given)
    dims = tuple(range(x.value.dim() - len(given["normalized_shape"]), x.value.dim()))
    weight = None if given["weight"] is None else _term(given["weight"])
    return Match(node.name, _narrow(x), node, node, dims=dims, eps=eps, weight=weight, bias=_narrow(given.get("bias")))


def _frozen(node: Node) -> Match | None:
    """x * scale + (bias - mean * scale) by channel, where scale = weight * rsqrt(var + eps)."""

    def by_channel(part: Any) -> bool:
        shape = [size if d == 1 else 1 for d, size in enumerate(node.value.shape)]
        return _is_float(part) and not part.follows_input and list(part.value.shape) in (shape, shape[1:])

    def stored(part: Node) -> Node:
        return stored(part.args[0]) if part.name == "reshape" else part

    for product, shift in _either_way(node, "add"):
        bias, moved_mean = _args(shift, "sub", 2) or (None, None)
        for x, scale in _either_way(product, "mul"):
            for weight, inverse in _either_way(scale, "mul"):
                mean = next((mean for mean, factor in _either_way(moved_mean, "mul") if factor is scale), None)
                var, eps = _plus_eps(_raised(inverse, -0.5)) or (None, 0.0)
                parts: dict[str, Any] = {"running_mean": mean, "running_var": var, "weight": weight, "bias": bias}
                if (
                    _is_float(x)
                    and x.value.shape == node.value.shape
                    and x.value.dim() > 1
                    and all(map(by_channel, parts.values()))
                ):
                    parts = {name: stored(part) for name, part in parts.items()}
                    if all(
                        parts[name].function is None and not parts[name].trainable
                        for name in ("running_mean", "running_var")
                    ):
                        return Match("frozen_batch_norm", x, node, node, parts | {"eps": eps})
    return None


def activation_of(node: Any) -> tuple[Node, Activation] | None:
    """The argument and the activation, if this is one that the kernels have."""
    if not (_is_float(node) and node.args and _is_float(z := node.args[0])):
        return None
    name, positional = node.name, {"leaky_relu": ("negative_slope",), "hardtanh": ("min_val", "max_val")}
    options = dict(zip((*positional.get(name or "", ()), "inplace"), node.args[1:], strict=False)) | node.kwargs
    options.pop("inplace", None)
    if name in ("relu", "relu6", "hardswish", "sigmoid", "silu") and not options:
        return z, Activation(name)
    if name == "hardtanh" and options == {"min_val": 0, "max_val": 6}:
        return z, Activation("relu6")
    if name == "leaky_relu" and _is_number(slope := options.pop("negative_slope", 0.01)) and not options:
        return z, Activation(name, slope)
    if name == "gelu" and options in ({}, {"approximate": "none"}, {"approximate": "tanh"}):
        return z, Activation("gelu_tanh" if options.get("approximate") == "tanh" else "gelu")
    return None


def _other_operand(user: Node, name: str, own: Node) -> Any:
    """Of a sum or a product, which may be written over `own` but not over the other operand."""
    if user.name != name or len(user.args) != 2 or user.kwargs or (user.writes and user.args[0] is not own):
        return None
    return user.args[user.args[0] is own]


def _absorb(match: Match, user: Node) -> bool:
    """Take in the one call that uses the result so far."""
    is_open = match.activation.name is None and match.gate is None
    if not _is_float(user) or user.value.shape != match.x.value.shape:
        return False
    if (applied := activation_of(user)) and is_open:
        match.activation = applied[1]
        return True
    if not match.dims:
        return False
    if _is_cast(user):
        return True
    factor, addend = (_other_operand(user, name, match.last) for name in ("mul", "add"))
    if is_open and match.shift is None and _is_parameter(match, addend):
        setattr(match, "bias" if match.bias is None and match.scale is None else "shift", _narrow(addend))
    elif (
        is_open
        and match.scale is None
        and match.shift is None
        and _is_parameter(match, factor)
        and not activation_of(factor)
    ):
        setattr(match, "weight" if match.weight is None and match.bias is None else "scale", _term(factor))
    elif (
        is_open
        and _is_operand(match, factor)
        and factor.value.shape == user.value.shape
        and (opened := activation_of(factor))
    ):
        if factor.writes:
            return False
        match.gate, match.activation = _narrow(opened[0]), opened[1]
    else:
        return False
    return True


def _keeps_precision(match: Match, node: Node) -> bool:
    """The kernels compute in float64 only for float64 input."""
    return node.value.dtype is not torch.float64 or match.x.value.dtype is torch.float64


def _can_walk(match: Match) -> bool:
    rank = match.x.value.dim()
    return rank > 0 and (len(match.dims) <= 1 or match.dims == tuple(range(rank - len(match.dims), rank)))


def _crosses_a_write(graph: Graph, match: Match) -> bool:
    """The fused call reads its operands later than the forward did, so nothing may be written in between."""
    operands, replaced, pending = match.operands, set[Node](), [match.last]
    while pending:
        if (node := pending.pop()) not in operands and node not in replaced and node.function is not None:
            replaced.add(node)
            pending += node.operands
    places = [place for place, node in enumerate(graph.calls) if node in replaced]
    others = [
        node for node in graph.calls[places[0] : places[-1]] if node not in match.absorbed and node is not match.core
    ]
    # Nor may a norm that updates statistics move past anything that could read them.
    return bool(others) if match.core.writes else any(node.writes for node in others)


def _is_sound(graph: Graph, match: Match, earlier: list[Match]) -> bool:
    """No match may need a value that another one no longer computes."""

    def hidden(one: Match) -> set[Node]:
        return {one.core, *one.absorbed} - {one.last}

    clashes = (
        match.last in other.absorbed or match.operands & hidden(other) or other.operands & hidden(match)
        for other in earlier
    )
    return _keeps_precision(match, match.last) and not any(clashes) and not _crosses_a_write(graph, match)


def _grown(match: Match) -> Match | None:
    if len(match.last.users) != 1 or not _absorb(grown := replace(match), user := match.last.users[0]):
        return None
    in_parent = match.in_parent or not (user.in_child or _is_cast(user))
    return replace(grown, last=user, absorbed=match.absorbed | {user}, in_parent=in_parent)


def find_norms(graph: Graph) -> list[Match]:
    """Or, if there are none, its variances: some norms divide by one in a formula of their own."""
    matches: list[Match] = []
    for node in graph.calls:
        match = _operator(node) or _written_out(node) or _frozen(node)
        if match is not None and _can_walk(match) and _is_sound(graph, match, matches):
            match.in_parent = not node.in_child
            while (grown := _grown(match)) is not None and _is_sound(graph, grown, matches):
                match = grown
            matches.append(match)
    return matches or [
        Match(str(node.name), node.args[0], node, node, in_parent=not node.in_child)
        for node in graph.calls
        if _is_variance(node)
    ]

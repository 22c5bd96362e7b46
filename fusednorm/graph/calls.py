"""What runs in place of a match."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusednorm import compat, functional, moments
from fusednorm.graph.match import Match
from fusednorm.kernels.contracts import Activation
from fusednorm.ops import distributed
from fusednorm.ops.batch_norm import batch_norm
from fusednorm.ops.row_norm import Extras, modulated, moved_last, row_norm


def _memory_order(like: Tensor) -> tuple[int, ...]:
    if like.is_contiguous():
        return ()
    return tuple(sorted(range(like.dim()), key=lambda d: (like.shape[d] != 1, -like.stride()[d])))


def _rows(match: Match) -> Callable[..., Tensor]:
    """The result has the dtype and the layout that the forward gave it."""
    op, eps, rank, dims, dtype = match.op, match.eps, len(match.dims), match.x.value.dim(), match.last.value.dtype
    moved = match.dims[0] if match.dims[0] != dims - rank else None
    extras = Extras(
        *match.activation,
        True,
        _memory_order(match.last.value if moved is None else match.last.value.movedim(moved, -1)),
    )
    weight_offset, scale_offset = (0.0 if term is None else term.offset for term in (match.weight, match.scale))

    def run(x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any, gate: Any) -> Tensor:
        offset = weight_offset
        if scale is not None or shift is not None:
            weight, offset, bias = modulated(weight, offset, bias, scale, scale_offset, shift)
        if moved is not None:
            x, weight, bias, gate = (moved_last(tensor, moved, dims) for tensor in (x, weight, bias, gate))
        y, _, _ = row_norm((op, x.shape[-rank:], eps, offset, dtype, extras), x, None, weight, bias, gate)
        return y if moved is None else y.movedim(-1, moved)

    return run


def channel_norm(op: str, module: nn.Module, x: Tensor, activation: Activation, **given: Any) -> Tensor:
    """torch's BatchNorm, GroupNorm or InstanceNorm with an activation, as `module` calls it."""
    name, negative_slope = activation
    if op != "batch_norm":
        x = x.contiguous() if op == "group_norm" and x.is_cuda else x  # as torch's result is there
        return getattr(functional, op)(x, **given, activation=name, negative_slope=negative_slope)
    shares = given["training"] and module.training and compat.is_synchronised(module)
    ranks = distributed.ranks_to_sync(compat.group_of(module)) if shares else None
    options = (given["training"], given["momentum"], given["eps"], name, negative_slope, ranks)
    y, _ = batch_norm(
        options, x, None, given["weight"], given["bias"], given["running_mean"], given["running_var"], None
    )
    return y


def _frozen(match: Match) -> Callable[..., Tensor]:
    dtype, options = match.core.value.dtype, (False, 0.0, match.arguments["eps"], *match.activation, None)

    def run(x: Tensor, *by_channel: Tensor) -> Tensor:
        weight, bias, running_mean, running_var = (t if t.dim() == 1 else t.flatten() for t in by_channel)
        y, _ = batch_norm(options, x.to(dtype), None, weight, bias, running_mean, running_var, None)
        return y

    return run


def call_for(match: Match, module: object) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A function, with its arguments and keywords. Nodes stand for tensors, and `module` for the module."""
    if match.op in ("var", "std"):
        return getattr(moments, match.op), match.core.args, match.core.kwargs
    if match.op == "frozen_batch_norm":
        return (
            _frozen(match),
            (match.x, *(match.arguments[name] for name in ("weight", "bias", "running_mean", "running_var"))),
            {},
        )
    if not match.dims:
        return channel_norm, (match.op, module, match.x, match.activation), match.arguments
    weight, scale = (None if term is None else term.node for term in (match.weight, match.scale))
    return _rows(match), (match.x, weight, match.bias, scale, match.shift, match.gate), {}


def formula(match: Match) -> str:
    """In a few words, for `explain`."""
    text = f"{match.op}(x)"
    if match.dims and match.dims != (match.x.value.dim() - 1,):
        text = f"{match.op}(x, dim={', '.join(map(str, match.dims))})"
    factors = {"weight": match.weight, "scale": match.scale}
    for (name, term), addend, label in zip(factors.items(), (match.bias, match.shift), ("bias", "shift"), strict=True):
        if term is not None:
            name = "scale" if term.node.follows_input else name
            text = f"({text})" if " + " in text.rpartition(")")[2] else text
            text += f" * ({term.offset:g} + {name})" if term.offset else f" * {name}"
        if addend is not None:
            text += f" + {'shift' if addend.follows_input else label}"
    if match.gate is not None:
        return f"{f'({text})' if ' + ' in text.rpartition(')')[2] else text} * {match.activation.name}(gate)"
    return text if match.activation.name is None else f"{match.activation.name}({text})"

"""What runs in place of a match."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusednorm import moments
from fusednorm.graph.grow import is_exposed
from fusednorm.graph.match import Match
from fusednorm.kernels.contracts import Activation
from fusednorm.ops.batch_norm import batch_norm
from fusednorm.ops.group_norm import group_norm
from fusednorm.ops.instance_norm import instance_norm
from fusednorm.ops.row_norm import Extras, modulated, moved_last, row_norm


def _memory_order(like: Tensor) -> tuple[int, ...]:
    if like.is_contiguous():
        return ()
    return tuple(sorted(range(like.dim()), key=lambda d: (like.shape[d] != 1, -like.stride()[d])))


def _rows(match: Match) -> Callable[..., Any]:
    """The result has the dtype and the layout that the forward gave it. With a residual, the sum follows it."""
    op, eps, rank, dims, dtype = match.op, match.eps, len(match.dims), match.x.value.dim(), match.last.value.dtype
    op = op if match.total is None else f"add_{op}"
    moved = match.dims[0] if match.dims[0] != dims - rank else None
    order = _memory_order(match.last.value if moved is None else match.last.value.movedim(moved, -1))
    extras = Extras(*match.activation, True, order, match.total is not None and is_exposed(match.total))
    weight_offset, scale_offset = (0.0 if term is None else term.offset for term in (match.weight, match.scale))

    def fused_rows(x: Tensor, residual: Any, weight: Any, bias: Any, scale: Any, shift: Any, gate: Any) -> Any:
        offset = weight_offset
        if scale is not None or shift is not None:
            weight, offset, bias = modulated(weight, offset, bias, scale, scale_offset, shift)
        if moved is not None:
            x, weight, bias, gate = (moved_last(tensor, moved, dims) for tensor in (x, weight, bias, gate))
        y, total, _ = row_norm((op, x.shape[-rank:], eps, offset, dtype, extras), x, residual, weight, bias, gate)
        if residual is not None:
            return y, total
        return y if moved is None else y.movedim(-1, moved)

    return fused_rows


def channel_norm(op: str, x: Tensor, residual: Tensor | None, activation: Activation, **given: Any) -> Tensor:
    """torch's BatchNorm, GroupNorm or InstanceNorm with a residual and an activation."""
    operands = (x, residual, given["weight"], given["bias"])
    if op == "group_norm":
        return group_norm((given["num_groups"], given["eps"], *activation), *operands)[0]
    settings, running = (given["momentum"], given["eps"], *activation), (given["running_mean"], given["running_var"])
    if op == "instance_norm":
        return instance_norm((given["use_input_stats"], *settings), *operands, *running)[0]
    return batch_norm((given["training"], *settings, given.get("ranks")), *operands, *running, given.get("counter"))[0]


def _channels(match: Match) -> Callable[..., Tensor]:
    op, activation, x = match.op, match.activation, match.x.value
    # Where torch's result is contiguous and the kernel's would not be, a `.view` may follow.
    is_channels_last = x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()
    is_transposed = op == "batch_norm" and not (is_channels_last or x.is_contiguous())
    lays_out = not match.is_own and (op == "group_norm" if x.is_cuda else is_transposed)

    def fused_channels(x: Tensor, residual: Tensor | None, **given: Any) -> Tensor:
        return channel_norm(op, x.contiguous() if lays_out else x, residual, activation, **given)

    return fused_channels


def _frozen(match: Match) -> Callable[..., Tensor]:
    dtype, options = match.core.value.dtype, (False, 0.0, match.arguments["eps"], *match.activation, None)

    def fused_frozen(x: Tensor, residual: Tensor | None, *by_channel: Tensor) -> Tensor:
        weight, bias, running_mean, running_var = (t if t.dim() == 1 else t.flatten() for t in by_channel)
        y, _ = batch_norm(options, x.to(dtype), residual, weight, bias, running_mean, running_var, None)
        return y

    return fused_frozen


def call_for(match: Match) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A function, with its arguments and keywords. Nodes stand for tensors."""
    if match.op in ("var", "std"):
        return getattr(moments, match.op), match.core.args, match.core.kwargs
    if match.op == "frozen_batch_norm":
        by_channel = (match.arguments[name] for name in ("weight", "bias", "running_mean", "running_var"))
        return _frozen(match), (match.x, match.residual, *by_channel), {}
    if not match.dims:
        return _channels(match), (match.x, match.residual), match.arguments
    weight, scale = (None if term is None else term.node for term in (match.weight, match.scale))
    return _rows(match), (match.x, match.residual, weight, match.bias, scale, match.shift, match.gate), {}


def formula(match: Match) -> str:
    """In a few words, for `explain` and the log."""
    text = f"{match.op}(x)" if match.total is None else f"{match.op}(x + residual)"
    text += " + residual" * (match.residual is not None and not match.dims)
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

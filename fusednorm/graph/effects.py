"""What a node of Dynamo's graph may do besides computing its result. When in doubt, it may do anything."""

import inspect
import operator
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, fx

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelNorm
from fusednorm.ops.traced import decoded, fused_norm

_AUGMENTED = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift concat"
_IN_PLACE = {f"i{name}" for name in _AUGMENTED.split()} | {"setitem", "delitem"}
# After one of these, a fake tensor no longer shows the shape that it had at an earlier node.
_RESHAPING = "t transpose swapaxes swapdims squeeze unsqueeze resize resize_as as_strided set detach requires_grad"
_PURE_PACKAGES = ("torch.functional", "torch.nn.functional", "torch._C", "torch._tensor", "_operator", "math", "einops")


def function_of(node: fx.Node) -> Any:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target


def _name(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name[2:-2] if name.startswith("__") else name.partition(".")[0]


def reshapes_in_place(node: fx.Node) -> bool:
    """Or changes what autograd makes of a tensor."""
    name = _name(node)
    is_assignment = name in ("setattr", "set") or "set_data" in name
    return node.op != "placeholder" and (is_assignment or (name.endswith("_") and name[:-1] in _RESHAPING.split()))


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, where the function is written in Python."""
    function = function_of(node)
    if not inspect.isfunction(function):
        return dict(node.kwargs)
    return dict(zip(inspect.signature(function).parameters, node.args, strict=False)) | dict(node.kwargs)


@cache
def _operator_writes(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()] if packet is not None else []
    writes = any(a.alias_info and a.alias_info.is_write and not a.is_out for s in schemas for a in s.arguments)
    return writes or "batch_norm" in name or "instance_norm" in name  # whose schemas hide their updates


def written_over(node: fx.Node) -> Any:
    """The argument that an in-place operator writes."""
    name, arguments = _name(node), _arguments(node)
    if arguments.get("out") is not None:
        return arguments["out"]
    is_in_place = name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_", "not_", "is_"))
    if is_in_place or arguments.get("inplace") or arguments.get("max_norm") is not None:
        return arguments.get("weight") if "embedding" in name else next(iter((*node.args, *node.kwargs.values())), None)
    return None


def updated_statistics(node: fx.Node) -> list[Any] | None:
    """Of a norm, which has no other effect; None for any other call. A collective counts as an update."""
    if node.target is fused_norm:
        call, operands = decoded(*cast(Any, node.args))
        if not (isinstance(call, ChannelNorm) and call.from_input):
            return []
        updates = [
            buffer for buffer in (operands.running_mean, operands.running_var, operands.batches) if buffer is not None
        ]
        if call.ranks is not None and not updates:
            return [None]  # the collective
        return updates
    if node.target not in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        return None
    arguments = _arguments(node)
    updates = arguments.get("training", arguments.get("use_input_stats", _name(node) == "instance_norm"))
    return [arguments[name] for name in ("running_mean", "running_var") if updates and arguments.get(name) is not None]


def is_pure(node: fx.Node, value: Any) -> bool:
    """Given that it is no in-place operator. `value` is its fake result."""
    function = function_of(node)
    if node.op not in ("call_function", "call_method") or written_over(node) is not None:
        return False
    if function in (operator.getitem, getattr, torch.Size):
        return True
    results = compat.leaves(tuple(value) if isinstance(value, tuple) else value)
    if not results or not all(
        isinstance(result, Tensor | int | float | torch.SymInt | torch.SymFloat) for result in results
    ):
        return False  # a change of mode, a hook, a stream
    package = str(getattr(function, "__module__", None))
    is_torchs = package.startswith(_PURE_PACKAGES) or (package == "torch" and inspect.isbuiltin(function))
    return (is_torchs or node.op == "call_method") and not _operator_writes(_name(node))

"""A norm is one node in Dynamo's graph.

So the fusing back end can read it, and Dynamo guards none of the planning. Other back ends trace into the node, and
get the custom op or the inlined maths.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.ops import dispatch

CALLS: dict[str, Callable[..., Sequence[Any]]] = {}


def fused_norm(name: str, options: tuple[Any, ...], *operands: Any) -> Any:
    """The result; or, from a row norm with a residual, the result and the sum."""
    was_in_graph, dispatch.choice.in_graph = dispatch.choice.in_graph, True
    try:
        results = CALLS[name](options, *operands)
    finally:
        dispatch.choice.in_graph = was_in_graph
    return tuple(results[:2]) if name == "row_norm" and operands[1] is not None else results[0]


@compat.constant_under_compile
def _tell_dynamo() -> bool:
    """Not at import, since importing Dynamo takes seconds."""
    torch.compiler.allow_in_graph(fused_norm)
    return True


def can_be_whole(operands: Sequence[Any]) -> bool:
    tensors = [operand for operand in operands if operand is not None]
    if not all(isinstance(tensor, Tensor) for tensor in (operands[0], *tensors)):
        return False
    return dispatch.may_run_kernels(operands[0], tensors) and _tell_dynamo()


def as_one_node(name: str, options: tuple[Any, ...], operands: Sequence[Any]) -> Sequence[Any]:
    plain = tuple([tuple(option) if isinstance(option, tuple) else option for option in options])
    result = fused_norm(name, plain, *operands)
    if name != "row_norm":
        return result, None
    return (result, None, None) if operands[1] is None else (*result, None)

"""A norm is one node in Dynamo's graph.

So the fusing compiler can read it, and Dynamo guards none of the planning. Inductor and others trace into the node, and
get the custom op or the inlined maths.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelOperands, RowOperands
from fusednorm.ops import dispatch
from fusednorm.ops.calls import ChannelNormCall, RowNormCall

# The planners import this module, so each enters its function here.
FUNCTIONS: dict[type, Callable[..., Any]] = {}
# `graph/` reads the calls that are defined here, so it enters its rewrite of Dynamo's graphs too.
REWRITES: list[Callable[[Any], None]] = []


def decoded(options: Sequence[Any], *operands: Any) -> tuple[Any, Any]:
    """The call and the operands in a node's arguments, which can only be plain values."""
    if options[0].endswith(("layer_norm", "rms_norm")):
        return RowNormCall(*options), RowOperands(*operands)
    return ChannelNormCall(*options), ChannelOperands(*operands)


def in_a_graph(call: Any, operands: Any, recompute: bool = False, stamp: str = "") -> Any:
    """The `stamp` is only there to be in the key of a compiler's cache."""
    choice = dispatch.choice
    before, choice.in_graph, choice.recompute = (choice.in_graph, choice.recompute), True, recompute
    try:
        return FUNCTIONS[type(call)](call, *operands)
    finally:
        choice.in_graph, choice.recompute = before


def fused_norm(options: tuple[Any, ...], *operands: Any, **for_a_compiler: Any) -> Any:
    return in_a_graph(*decoded(options, *operands), **for_a_compiler)


@compat.constant_under_compile
def ask_for_fusion() -> bool:
    """Whichever compiler is to get Dynamo's graph, it gets it with the norms fused. The user's line stays as it is."""
    if not compat.is_exporting():
        for rewrite in REWRITES:
            compat.before_the_backend(rewrite, unless="fusednorm")
    return True


@compat.constant_under_compile
def _tell_dynamo() -> bool:
    """This cannot happen at import, since importing Dynamo takes seconds."""
    torch.compiler.allow_in_graph(fused_norm)
    return True


def _can_be_whole(operands: Any) -> bool:
    tensors = [operand for operand in operands if operand is not None]
    if not all(isinstance(tensor, Tensor) for tensor in (operands.x, *tensors)):
        return False
    return dispatch.may_run_kernels(operands.x, tensors) and _tell_dynamo() and ask_for_fusion()


def under_dynamo(planner: Callable[[Any, Any], Any], call: Any, operands: Any) -> Any:
    """Makes the call one node if it may run the kernels. Otherwise Dynamo traces its plan."""
    if not _can_be_whole(operands):
        return planner(call, operands)(*operands)
    return fused_norm(tuple([tuple(option) if isinstance(option, tuple) else option for option in call]), *operands)

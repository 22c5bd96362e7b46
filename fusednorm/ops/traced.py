"""A norm is one node in Dynamo's graph.

So the fusing compiler can read it, and Dynamo guards none of the planning. Inductor and others trace into the node, and
get the custom op or the inlined maths.
"""

from collections.abc import Sequence
from typing import Any

from fusednorm import compat
from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands, RowNorm, RowOperands
from fusednorm.ops import dispatch
from fusednorm.ops.channel_norm import channel_norm
from fusednorm.ops.row_norm import row_norm


def run(norm: RowNorm | ChannelNorm, operands: Any) -> Any:
    return row_norm(norm, operands) if isinstance(norm, RowNorm) else channel_norm(norm, operands)


def decoded(options: Sequence[Any], *operands: Any) -> tuple[Any, Any]:
    """The norm and the operands in a node's arguments, which can only be plain values."""
    if options[0].endswith(("layer_norm", "rms_norm")):
        return RowNorm(*options), RowOperands(*operands)
    return ChannelNorm(*options), ChannelOperands(*operands)


def in_a_graph(
    norm: RowNorm | ChannelNorm,
    operands: Any,
    recompute: bool = False,
    recompute_sum: bool = False,
    generates_code: bool = True,
    stamp: str = "",
) -> Any:
    """The `stamp` is only there to be in the key of a compiler's cache."""
    if type(operands.x) in compat.PLAIN_TENSORS:  # the graph is being run, and not compiled
        return run(norm, operands)
    choice = dispatch.choice
    before, choice.compiler = choice.compiler, dispatch.Compiler(generates_code, recompute, recompute_sum)
    try:
        return run(norm, operands)
    finally:
        choice.compiler = before


def fused_norm(options: tuple[Any, ...], *operands: Any, **for_a_compiler: Any) -> Any:
    return in_a_graph(*decoded(options, *operands), **for_a_compiler)

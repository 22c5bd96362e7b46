"""The way from the modules and the functions to `ops/`. Under Dynamo, a norm becomes one node of the graph."""

from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.graph.for_compilers import fuse_converted
from fusednorm.kernels.contracts import ChannelNorm, RowNorm
from fusednorm.ops import dispatch, distributed, traced
from fusednorm.ops.channel_norm import channel_norm
from fusednorm.ops.row_norm import can_run_on_shards, row_norm

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def normalize(norm: RowNorm | ChannelNorm, operands: Any) -> Any:
    """Returns y, and updates any buffers. A row norm with a residual returns y and the sum."""
    if _is_dynamo_compiling():
        return _under_dynamo(norm, operands)
    return row_norm(norm, operands) if isinstance(norm, RowNorm) else channel_norm(norm, operands)


@compat.constant_under_compile
def ask_for_fusion() -> bool:
    """Whichever compiler is to get Dynamo's graph, it gets it with the norms fused. The user's line stays as it is."""
    if not compat.is_exporting():
        compat.before_the_backend(fuse_converted, unless="fusednorm")
    return True


@compat.constant_under_compile
def _tell_dynamo() -> bool:
    """This cannot happen at import, since importing Dynamo takes seconds."""
    torch.compiler.allow_in_graph(traced.fused_norm)
    return True


def _can_be_one_node(operands: Any) -> bool:
    tensors = [operand for operand in operands if operand is not None]
    if not all(isinstance(tensor, Tensor) for tensor in (operands.x, *tensors)):
        return False
    return dispatch.may_run_kernels(operands.x, tensors) and _tell_dynamo() and ask_for_fusion()


def _under_dynamo(norm: RowNorm | ChannelNorm, operands: Any) -> Any:
    """Makes the call one node if it may run the kernels. Otherwise Dynamo traces its plan."""
    if _can_be_one_node(operands):
        options = [tuple(option) if isinstance(option, tuple) else option for option in norm]
        return traced.fused_norm(tuple(options), *operands)
    if isinstance(norm, RowNorm) and can_run_on_shards(norm, operands):
        return distributed.on_local_rows(normalize, norm, operands)
    return traced.run(norm, operands)

"""Plans GroupNorm on the channel passes."""

import torch
from torch import Tensor

from fusednorm.kernels.contracts import ChannelOperands
from fusednorm.ops import channels, checks, dispatch, native
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.dispatch import Path

OP = "group_norm"
# num_groups, eps, activation, negative_slope: as the caller gave them.
Options = tuple[int, float, str | None, float]


def _plan(options: Options, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Run:
    groups, eps, name, negative_slope = options
    checks.tensors(OP, x, weight=weight, bias=bias)
    activation = checks.activation(OP, name, negative_slope)
    path, backend, _ = dispatch.route(OP, x, residual, weight, bias)
    if path is Path.TORCH:
        return lambda x, residual, weight, bias: (
            native.group_norm(x, groups, weight, bias, eps, activation, residual),
            None,
        )
    given = ChannelOperands(x, residual, weight, bias)
    checks.groups(x, groups)
    channels.check_forward(OP, given)
    dtype = native.autocast_dtype(x, x.dtype)
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    spec = channels.ChannelSpec(OP, int(groups), checks.epsilon(OP, eps), *activation, dtype, backend)
    if path in (Path.INLINED, Path.REFERENCE):
        return lambda *operands: channels.in_plain_torch(path, spec, ChannelOperands(*operands))
    if channels.gains_from_a_copy(path, given, spec.groups):
        return lambda x, *others: group_norm(options, x.contiguous(), *others)
    run = channels.OPERATION.plan(path, given, spec)
    return lambda x, residual, weight, bias: run(x, residual, weight, bias, None, None, None)


# (options, x, residual, weight, bias) -> y, and a value of no use to the caller.
group_norm = planned(_plan, node=OP)

"""Plans GroupNorm on the channel passes."""

from torch import Tensor

from fusednorm.kernels.contracts import ChannelOperands
from fusednorm.ops import channels, checks, dispatch, native
from fusednorm.ops.cache import Run, planned
from fusednorm.ops.dispatch import Path

# num_groups, eps, activation, negative_slope: as the caller gave them.
Options = tuple[int, float, str | None, float]


def _plan(options: Options, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Run:
    op, (groups, eps, name, negative_slope) = "group_norm", options
    checks.tensors(op, x, weight=weight, bias=bias)
    activation = checks.activation(op, name, negative_slope)
    path, backend, _ = dispatch.route(op, x, weight, bias)
    if path is Path.TORCH:
        return lambda x, weight, bias: (native.group_norm(x, groups, weight, bias, eps, activation), None)
    given = ChannelOperands(x, None, weight, bias, None, None, None)
    checks.groups(x, groups)
    channels.check_forward(op, given)
    out_dtype = native.autocast_dtype(x, x.dtype)
    spec = channels.ChannelSpec(op, int(groups), checks.epsilon(op, eps), *activation, out_dtype, backend)

    if path in (Path.INLINED, Path.REFERENCE):
        return lambda x, weight, bias: channels.in_plain_torch(path, spec, ChannelOperands(x, None, weight, bias))
    if channels.gains_from_a_copy(path, given, spec.groups):
        return lambda x, weight, bias: group_norm(options, x.contiguous(), weight, bias)
    run = channels.OPERATION.plan(path, given, spec)
    return lambda x, weight, bias: run(x, None, weight, bias, None, None, None)


# (options, x, weight, bias) -> y, and a value of no use to the caller.
group_norm = planned(_plan, node="group_norm")

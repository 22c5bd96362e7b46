"""One small call of every operation and fusion, for tests that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch.nn import functional as F

import fusednorm
from fusednorm import functional as fn
from helpers import F32, affine, exact_channel_norm, exact_row_norm, exact_var_mean, randn


class Case(NamedTuple):
    fused: Callable
    exact: Callable
    roles: str  # x input, r residual, g gate, w and b by row, W and B by channel, s and S by sample

    def inputs(self, shape=(3, 4, 5), dtype=F32, offset=0.0):
        made = dict(zip("wbWB", (*affine(shape[-1], dtype=dtype), *affine(shape[1], dtype=dtype)), strict=True))
        made |= {"x": randn(*shape, dtype=dtype, offset=offset), "r": randn(*shape, seed=3, dtype=dtype)}
        made |= dict(
            zip("sS", affine(shape[0], *[1] * (len(shape) - 2), shape[-1], dtype=dtype), strict=True), g=made["r"]
        )
        return [made[role] for role in self.roles]


def _running(x):
    ramp = x.new_ones(x.shape[1]).cumsum(0).detach() % 4
    return ramp / 4, ramp + 1


def _batch_norm(activation, roles, training=True):
    def fused(x, w, b, r=None):
        running = (None, None) if training else _running(x)
        return fn.batch_norm(x, *running, w, b, training, activation=activation, residual=r)

    def exact(x, *rest):
        return exact_channel_norm(x, *rest, activation=activation, running=None if training else _running(x))

    return Case(fused, exact, roles)


def _group_norm(activation):
    return Case(
        lambda x, w, b: fn.group_norm(x, 2, w, b, activation=activation),
        lambda *inputs: exact_channel_norm(*inputs, groups=2, activation=activation),
        "xWB",
    )


def _exact_std_mean(x):
    variance, mean = exact_var_mean(x, 0)
    return variance.sqrt(), mean


PLAIN = {
    "var_mean": Case(lambda x: fusednorm.var_mean(x, -1), lambda x: exact_var_mean(x, -1), "x"),
    "std_mean": Case(lambda x: fusednorm.std_mean(x, 0), _exact_std_mean, "x"),
    "layer_norm": Case(lambda x, w, b: fn.layer_norm(x, x.shape[-1:], w, b), exact_row_norm, "xwb"),
    "rms_norm": Case(
        lambda x, w: fn.rms_norm(x, x.shape[-1:], w, 1e-5, weight_offset=1),
        lambda x, w: exact_row_norm(x, w + 1, center=False),
        "xw",
    ),
    "batch_norm": _batch_norm(None, "xWB"),
    "group_norm": _group_norm(None),
}
CASES = PLAIN | {
    "add_layer_norm": Case(
        lambda x, r, w, b: fn.add_layer_norm(x, r, x.shape[-1:], w, b),
        lambda x, r, w, b: (exact_row_norm(x + r, w, b), x + r),
        "xrwb",
    ),
    "add_rms_norm": Case(
        lambda x, r, w: fn.add_rms_norm(x, r, x.shape[-1:], w, 1e-5),
        lambda x, r, w: (exact_row_norm(x + r, w, center=False), x + r),
        "xrw",
    ),
    "batch_norm_eval": _batch_norm(None, "xWB", training=False),
    "batch_norm_eval_add_silu": _batch_norm("silu", "xWBr", training=False),
    "batch_norm_add": _batch_norm(None, "xWBr"),
    "batch_norm_add_relu": _batch_norm("relu", "xWBr"),
    "batch_norm_gelu": _batch_norm("gelu", "xWB"),
    "group_norm_silu": _group_norm("silu"),
    "instance_norm": Case(
        lambda x, w, b: (
            fn.instance_norm(x, weight=w, bias=b)
            if x.dim() > 2
            else fn.instance_norm(x.t()[None], weight=w, bias=b)[0].t()
        ),
        lambda x, w, b: exact_channel_norm(x, w, b, groups=x.shape[1] * (x.dim() > 2)),
        "xWB",
    ),
    "gated_rms_norm": Case(
        lambda x, gate, w: fn.rms_norm(x, x.shape[-1:], w, 1e-5, gate=gate, activation="silu"),
        lambda x, gate, w: exact_row_norm(x, w, center=False) * F.silu(gate),
        "xgw",
    ),
    "ada_layer_norm": Case(
        lambda x, scale, shift: fn.layer_norm(x, x.shape[-1:], scale=scale, shift=shift),
        lambda x, scale, shift: exact_row_norm(x, 1 + scale, shift),
        "xsS",
    ),
    "channel_layer_norm": Case(
        lambda x, w, b: fn.layer_norm(x, w.shape, w, b, dim=1),
        lambda x, w, b: exact_row_norm(x.movedim(1, -1), w, b).movedim(-1, 1),
        "xWB",
    ),
}
# On a GPU, moments over fewer values than this shape gives them save no statistics.
WITH_SAVED_MOMENTS = (130, 2, 130)

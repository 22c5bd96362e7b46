import math

import pytest
import torch

import fusednorm
from fusednorm import functional as fn
from helpers import primitive_calls, randn

# Each call takes x of shape [4, 3] and a vector v of 3 ones.
BAD_CALLS = [
    (TypeError, "input", lambda x, v: fn.layer_norm([1.0], (1,))),
    (TypeError, "weight", lambda x, v: fn.layer_norm(x, (3,), [1, 1, 1])),
    (TypeError, "normalized_shape", lambda x, v: fn.layer_norm(x, 3)),
    (RuntimeError, "normalized_shape", lambda x, v: fn.layer_norm(x, ())),
    (RuntimeError, "normalized_shape", lambda x, v: fn.layer_norm(x, (4,))),
    (RuntimeError, "normalized_shape", lambda x, v: fn.layer_norm(x, (1, 4, 3))),
    (ValueError, "normalized_shape", lambda x, v: fn.rms_norm(x, (1, 4, 3))),
    (RuntimeError, "weight", lambda x, v: fn.layer_norm(x, (3,), v[:2])),
    (RuntimeError, "bias", lambda x, v: fn.layer_norm(x, (3,), v, v[None])),
    (RuntimeError, "weight", lambda x, v: fn.rms_norm(x, (3,), v.long())),
    (RuntimeError, "weight is on meta", lambda x, v: fn.layer_norm(x, (3,), v.to("meta"))),
    (NotImplementedError, "input", lambda x, v: fn.layer_norm(x.long(), (3,))),
    (TypeError, "eps", lambda x, v: fn.layer_norm(x, (3,), eps="small")),
    (TypeError, "eps", lambda x, v: fn.layer_norm(x, (3,), eps=None)),
    (ValueError, "eps", lambda x, v: fn.layer_norm(x, (3,), eps=-1)),
    (ValueError, "eps", lambda x, v: fn.group_norm(x, 1, eps=math.nan)),
    (TypeError, "out_dtype", lambda x, v: fn.layer_norm(x, (3,), out_dtype=torch.int32)),
    (RuntimeError, "residual", lambda x, v: fn.add_layer_norm(x, x[:2], (3,))),
    (TypeError, "residual", lambda x, v: fn.add_rms_norm(x, None, (3,))),
    (RuntimeError, "running_mean", lambda x, v: fn.batch_norm(x, None, None)),
    (RuntimeError, "running_var", lambda x, v: fn.batch_norm(x, v, v[:2], training=True)),
    (ValueError, "running_var", lambda x, v: fn.batch_norm(x, v, None, training=True)),
    (RuntimeError, "running_var", lambda x, v: fn.batch_norm(x, v, v[:1].expand(3), training=True)),
    (RuntimeError, "running_mean", lambda x, v: fn.batch_norm(x, v.clone().requires_grad_(), v)),
    (RuntimeError, "weight", lambda x, v: fn.batch_norm(x, v, v, v[:2], training=True)),
    (IndexError, "input", lambda x, v: fn.batch_norm(v, None, None, training=True)),
    (ValueError, "more than 1 value", lambda x, v: fn.batch_norm(x[:1], v, v, training=True)),
    (ValueError, "eps", lambda x, v: fn.batch_norm(x, v, v, training=True, eps=0)),
    (ValueError, "eps", lambda x, v: fn.batch_norm(x, v, v, eps=-1e-5)),
    (TypeError, "momentum", lambda x, v: fn.batch_norm(x, v, v, training=True, momentum=None)),
    (ValueError, "activation", lambda x, v: fn.batch_norm(x, v, v, training=True, activation="tanh")),
    (RuntimeError, "residual", lambda x, v: fn.batch_norm(x, v, v, training=True, residual=v)),
    (RuntimeError, "num_groups", lambda x, v: fn.group_norm(x, 2)),
    (RuntimeError, "num_groups", lambda x, v: fn.group_norm(x, -1)),
    (TypeError, "num_groups", lambda x, v: fn.group_norm(x, 1.0)),
    (RuntimeError, "input", lambda x, v: fn.group_norm(v, 1)),
    (ValueError, "more than 1 value", lambda x, v: fn.group_norm(x[:1], 3)),
    (RuntimeError, "bias", lambda x, v: fn.group_norm(x, 1, v, v[:1])),
    (RuntimeError, "input", lambda x, v: fusednorm.var(x.long())),
    (IndexError, "dim", lambda x, v: fusednorm.var(x, 2)),
    (RuntimeError, "dim 0 appears multiple", lambda x, v: fusednorm.std(x, (0, -2))),
    (TypeError, "dim", lambda x, v: fusednorm.var(x, 0.5)),
    (TypeError, "unbiased", lambda x, v: fusednorm.var_mean(x, 0, 2)),
    (TypeError, "unbiased or correction", lambda x, v: fusednorm.var(x, 0, unbiased=True, correction=1)),
    (TypeError, "dims", lambda x, v: fusednorm.var(x, dims=0)),
]


@pytest.mark.parametrize(("error", "names", "call"), BAD_CALLS, ids=[names for _, names, _ in BAD_CALLS])
def test_bad_input_is_named_before_any_launch(backend, error, names, call):
    x = randn(4, 3)
    ones = x.new_ones(3)
    with primitive_calls() as calls, pytest.raises(error, match=names):
        call(x, ones)
    assert not calls and ones.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("error", "shape"), [(ValueError, (1, 3, 1, 1)), (ValueError, (4, 3)), (RuntimeError, (2, 4, 2, 2))]
)
def test_a_rejected_batch_is_not_counted(backend, error, shape):
    x = randn(*shape)
    norm = fusednorm.BatchNorm2d(3, device=x.device)
    with pytest.raises(error):
        norm(x)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()

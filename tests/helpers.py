"""Inputs, float64 textbook formulas, and the comparison that most tests share."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fusednorm import kernels
from fusednorm.kernels.description import Launch
from fusednorm.ops.plans import forget_plans

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = [F32, BF16, F16, F64]
# Largest error over largest value. Half types get one rounding to nearest, and no second.
TOLERANCE = {F64: 1e-12, F32: 2e-6, F16: 2**-11 + 2e-6, BF16: 2**-8 + 2e-6}
ACTIVATE = {
    None: lambda z: z,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    # On CUDA, torch's multiplies by a float32 1/6 even in float64.
    "hardswish": lambda z: F.hardswish(z.cpu()).to(z.device),
    **{name: getattr(F, name) for name in ("relu", "silu", "gelu", "relu6", "leaky_relu", "sigmoid")},
}
PRIMITIVES = [
    "rows_forward",
    "rows_backward",
    "rows_rebuild",
    "columns_forward",
    "columns_backward",
    "moments",
    "moments_backward",
    "merge",
    "channels_forward",
    "channels_normalize",
    "channels_backward",
    "channel_sums",
    "channel_dx",
    "checksum",
    "channels_rebuild",
]
# The fields of the owned config that give any small BatchNorm one launch each way, or three.
ARRANGEMENTS = {"owned": {}, "streamed": {"allowed": False}}
DEVICE = "cpu"
_watchers = []


@functools.cache
def watch_primitives(name):
    """From now on, every launch of this back end is reported to `primitive_calls`."""
    backend = kernels.load(name)
    for primitive in PRIMITIVES:

        def plan(*args, primitive=primitive, planner=getattr(backend, primitive), **options):  # noqa: B008
            def report(_):
                for calls in _watchers:
                    calls.append("channels_forward" if primitive == "channels_normalize" else primitive)

            return [Launch(report, [None]), *planner(*args, **options)]

        setattr(backend, primitive, plan)
    forget_plans()


@contextlib.contextmanager
def primitive_calls():
    _watchers.append(calls := [])
    try:
        yield calls
    finally:
        _watchers.pop()


@contextlib.contextmanager
def on_kernels(*expected):
    with primitive_calls() as calls:
        yield
    assert calls, "no kernel ran"
    assert set(expected) <= set(calls)


class CustomOpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusednorm":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def randn(*shape, seed=0, offset=0.0, scale=1.0, dtype=F32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)
    return (values * scale + offset).to(DEVICE, dtype)


def affine(*shape, dtype=F32):
    return randn(*shape, seed=1, offset=1, scale=0.3, dtype=dtype), randn(*shape, seed=2, dtype=dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_near(got, want, tolerance=None, what="value"):
    """Within tolerance of the largest finite value, with inf and NaN in the same places."""
    tolerance = TOLERANCE[got.dtype] if tolerance is None else tolerance
    got, want = got.detach().double().cpu(), torch.as_tensor(want, dtype=F64).detach().cpu()
    allowed = tolerance * want.nan_to_num(0, 0, 0).abs_().max().item() if want.numel() else 0
    if got.shape == want.shape and want.numel() and (got - want).abs_().max() <= allowed:
        return
    torch.testing.assert_close(got, want, rtol=0, atol=allowed, equal_nan=True, msg=lambda text: f"{what}: {text}")


def assert_parity(fused, exact, *inputs, grads=None, tolerance=None):
    """Outputs and all gradients match `exact` in float64, come from kernels, and leave the inputs alone."""
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    doubles = [x if x is None else x.detach().double().clone().requires_grad_() for x in inputs]
    with on_kernels():
        outputs = as_tuple(fused(*leaves))
    expected = as_tuple(exact(*doubles))
    grads = grads or [randn(*y.shape, seed=7 + i, dtype=y.dtype) for i, y in enumerate(outputs)]
    grads_before = [grad.clone() for grad in grads]
    with on_kernels():
        got = torch.autograd.grad(outputs, [x for x in leaves if x is not None], grads)
    want = torch.autograd.grad(expected, [x for x in doubles if x is not None], [grad.double() for grad in grads])
    for index, pair in enumerate(zip(outputs, expected, strict=True)):
        assert_near(*pair, tolerance, f"output {index}")
    for index, pair in enumerate(zip(got, want, strict=True)):
        assert_near(*pair, tolerance, f"gradient {index}")
    for now, before in zip([*inputs, *grads], [*doubles, *grads_before], strict=True):
        if now is not None:
            assert_near(now, before, 0, "a caller's tensor")
    return outputs


def exact_var_mean(x, dims, correction=1, keepdim=False):
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().sum(dims, keepdim=keepdim) / (x.numel() // mean.numel() - correction)
    return variance, mean.reshape(variance.shape)


def _standardized(x, dims, eps, center=True):
    d = x - x.mean(dims, keepdim=True) if center else x
    return d / (d.square().mean(dims, keepdim=True) + eps).sqrt()


def exact_row_norm(x, weight=None, bias=None, rank=1, eps=1e-5, center=True):
    y = _standardized(x, tuple(range(-rank, 0)), eps, center)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def exact_channel_norm(x, weight=None, bias=None, residual=None, *, activation=None, groups=0, running=None, eps=1e-5):
    def by_channel(values, default):
        return default if values is None else values.double().reshape(-1, *[1] * (x.dim() - 2))

    if running:
        y = (x - by_channel(running[0], 0)) / (by_channel(running[1], 1) + eps).sqrt()
    elif groups:
        y = _standardized(x.reshape(x.shape[0], groups, -1), 2, eps).reshape(x.shape)
    else:
        y = _standardized(x, (0, *range(2, x.dim())), eps)
    return ACTIVATE[activation](y * by_channel(weight, 1) + by_channel(bias, 0) + (0 if residual is None else residual))


def run_python(*args, cwd=None, check=True, **environment):
    """Run a fresh interpreter that can import these helpers."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=env, cwd=cwd, text=True, capture_output=True, timeout=900
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done

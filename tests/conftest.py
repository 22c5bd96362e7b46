import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSEDNORM_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores; tests of threading raise it again

from hypothesis import HealthCheck, settings

import fusednorm
import helpers
from fusednorm.ops.cache import forget_plans

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def faithful_interpreter():
    """The interpreter truncates to bfloat16 and misreads its subnormals; a GPU does neither."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def convert_exactly(data, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.from_numpy(np.array(data, np.float32)).bfloat16().view(torch.uint16).numpy()
        if source.is_bf16() and target.is_fp32():
            return data.astype(np.uint32) << 16
        return convert(data, source, target, mode)

    call = interpreter.InterpretedFunction.__call__

    def call_quickly(function, *args, **kwargs):
        # Every call of a device function patches triton.language again, which is most of the run time.
        ours = function.fn.__module__.startswith("fusednorm")
        return function.rewrite()(*args, **kwargs) if ours else call(function, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", convert_exactly)
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
        yield


def _serve(name, request, monkeypatch):
    if name == "triton":
        pytest.importorskip("triton")
        request.getfixturevalue("faithful_interpreter")
    helpers.watch_primitives(name)
    on_gpu = name == "triton" and torch.cuda.is_available()
    monkeypatch.setattr(helpers, "DEVICE", "cuda" if on_gpu else "cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with fusednorm.use_backend(name):
        yield name


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    yield from _serve(request.param, request, monkeypatch)


@pytest.fixture
def cpu(request, monkeypatch):
    yield from _serve("cpu", request, monkeypatch)


@pytest.fixture
def triton(request, monkeypatch):
    yield from _serve("triton", request, monkeypatch)


@pytest.fixture
def fresh_plans():
    """For tests that change what a plan is made from."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def small_triton_tiles(fresh_plans, monkeypatch):
    """Small inputs then take the paths of large ones: streamed rows, long loops and many parts."""
    plans = pytest.importorskip("fusednorm.kernels.triton.plans")
    small = plans.Rules(widest_forward=64, stream_tile=64, widest_backward=64, backward_tile=64, channel_tile=128)
    parts_for = plans.parts_for
    monkeypatch.setattr(plans, "rules", small)
    monkeypatch.setattr(plans, "parts_for", lambda tiling, wave, *_: parts_for(tiling, 3 * tiling.columns))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

import threading

import pytest
import torch

import fusednorm
from fusednorm import functional as fn
from fusednorm import kernels
from helpers import on_kernels, primitive_calls, randn, run_python


def test_the_device_picks_unless_one_is_forced(monkeypatch):
    x = torch.ones(2)
    assert (kernels.choose(x), kernels.choose(x.to("meta"))) == ("cpu", "torch")
    monkeypatch.setenv("FUSEDNORM_BACKEND", "reference")
    assert kernels.choose(x) == "reference"
    with fusednorm.use_backend("auto"):
        assert kernels.choose(x) == "cpu"
    assert kernels.choose(x) == "reference"


def test_a_forced_back_end_belongs_to_its_thread():
    seen = []
    with fusednorm.use_backend("reference"):
        other = threading.Thread(target=lambda: seen.append(kernels.choose(torch.ones(1))))
        other.start()
        other.join()
    assert seen == ["cpu"]


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="auto, triton, cpu, reference"), fusednorm.use_backend("cuda"):
        pass
    monkeypatch.setenv("FUSEDNORM_BACKEND", "gpu")
    with pytest.raises(ValueError, match="FUSEDNORM_BACKEND"):
        fusednorm.var(torch.ones(2))


def test_a_back_end_that_cannot_serve_says_why(monkeypatch):
    with torch._subclasses.FakeTensorMode():
        on_gpu = torch.empty(2, device="cuda")
    with fusednorm.use_backend("cpu"), pytest.raises(RuntimeError, match="input is on cuda"):
        fusednorm.var(on_gpu)
    monkeypatch.setattr(kernels, "HAS_TRITON", True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with fusednorm.use_backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        fusednorm.var(torch.ones(2))
    monkeypatch.setattr(kernels, "HAS_TRITON", False)
    with fusednorm.use_backend("triton"), pytest.raises(RuntimeError, match="not installed"):
        fusednorm.var(torch.ones(2))
    assert kernels.choose(on_gpu) == "torch"


def test_backward_uses_the_back_end_of_forward(backend):
    x = randn(3, 5).requires_grad_()
    y = fn.layer_norm(x, (5,))
    with fusednorm.use_backend("reference"):
        with on_kernels("rows_backward"):
            y.sum().backward()
        y = fn.layer_norm(x, (5,))
    with primitive_calls() as calls:
        y.sum().backward()
    assert not calls


def test_importing_loads_no_compiler_and_does_not_touch_cuda():
    heavy = "{'numba', 'triton', 'hydra', 'lightning', 'timm', 'transformers'}"
    script = f"import sys, torch, fusednorm; print({heavy} & set(sys.modules), torch.cuda.is_initialized())"
    assert run_python("-c", script).stdout.strip() == "set() False"

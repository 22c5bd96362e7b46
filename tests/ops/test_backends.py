import logging
import os
import threading
import warnings
from unittest import mock

import pytest
import torch

import fusednorm
from cases import CASES
from fusednorm import functional as fn
from fusednorm.ops import dispatch
from helpers import as_tuple, assert_near, on_kernels, primitive_calls, randn, run_python

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def chosen(device=CPU):
    return dispatch.choose(device)[0]


@pytest.fixture
def unprobed(fresh_plans):
    dispatch._obstacle.cache_clear()
    dispatch._warn_once.cache_clear()
    yield
    dispatch._obstacle.cache_clear()


def test_the_device_picks_unless_one_is_forced(monkeypatch):
    assert (chosen(), chosen(torch.device("meta"))) == ("cpu", "torch")
    monkeypatch.setenv("FUSEDNORM_BACKEND", "reference")
    assert chosen() == "reference"
    with fusednorm.use_backend("auto"):
        assert chosen() == "cpu"
    assert chosen() == "reference"


def test_a_forced_back_end_belongs_to_its_thread():
    seen = []
    with fusednorm.use_backend("reference"):
        other = threading.Thread(target=lambda: seen.append(chosen()))
        other.start()
        other.join()
    assert seen == ["cpu"]


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="auto, triton, cpu, reference, torch"), fusednorm.use_backend("cuda"):
        pass
    fusednorm.var(torch.ones(2))
    monkeypatch.setenv("FUSEDNORM_BACKEND", "gpu")
    with pytest.raises(ValueError, match="FUSEDNORM_BACKEND"):
        fusednorm.var(torch.ones(2))


@pytest.mark.parametrize("name", CASES)
def test_the_torch_back_end_runs_torchs_operators(cpu, monkeypatch, name):
    inputs = CASES[name].inputs()
    want = as_tuple(CASES[name].fused(*inputs))
    monkeypatch.setenv("FUSEDNORM_BACKEND", "torch")
    for forced in "torch", None:
        with (
            mock.patch.object(dispatch.choice, "name", forced),
            primitive_calls() as calls,
            torch.profiler.profile() as profile,
        ):
            got = as_tuple(CASES[name].fused(*inputs))
        operators = {event.name.removeprefix("aten::") for event in profile.events()}
        assert not calls and any(operator in name for operator in operators if operator.endswith(("norm", "_mean")))
        assert_near(got[0], want[0], 1e-5)


def test_the_torch_back_end_gives_a_converted_model_torchs_bits():
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(5)), randn(3, 4, 5, offset=100)
    want = model(x)
    with fusednorm.use_backend("torch"):
        assert torch.equal(fusednorm.convert(model)(x), want)
    assert not torch.equal(model(x), want)


def test_each_new_plan_is_logged_with_its_reason(fresh_plans, caplog):
    x = randn(3, 5).requires_grad_()
    with caplog.at_level(logging.DEBUG, "fusednorm"):
        for _ in range(3):
            fn.layer_norm(x, (5,)).backward(x.detach())
        torch.autograd.grad(fn.layer_norm(x, (5,)), x, x, create_graph=True)
        with fusednorm.use_backend("torch"):
            fn.layer_norm(x, (5,))
    assert [record.message for record in caplog.records if record.levelno == logging.DEBUG] == [
        "layer_norm of torch.float32 [3, 5] on cpu takes cpu kernels: it serves cpu",
        "layer_norm_backward of torch.float32 [3, 5] on cpu takes cpu kernels: forward did",
        "layer_norm_backward of torch.float32 [3, 5] on cpu takes the reference maths: "
        "the gradients must themselves be differentiable",
        "layer_norm_backward of torch.float32 [3, 5] on cpu takes cpu kernels: forward did",
        "layer_norm of torch.float32 [3, 5] on cpu takes torch's operator: use_backend chose it",
    ]


def test_a_forced_back_end_that_cannot_serve_says_why(unprobed, monkeypatch):
    probe = pytest.importorskip("fusednorm.kernels.triton.probe")
    with torch._subclasses.FakeTensorMode():
        on_gpu = torch.empty(2, device="cuda")
    with fusednorm.use_backend("cpu"), pytest.raises(RuntimeError, match="input is on cuda"):
        fusednorm.var(on_gpu)
    monkeypatch.setattr(probe._probe, "interpreted", False)
    with fusednorm.use_backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        fusednorm.var(torch.ones(2))


@pytest.mark.parametrize("cause", ["not installed", "needs a C compiler", "cannot build for this GPU.*sm_60"])
def test_without_a_working_triton_auto_warns_once_and_a_forced_one_raises(unprobed, monkeypatch, cause):
    probe = pytest.importorskip("fusednorm.kernels.triton.probe")

    def refuse(*_):
        raise RuntimeError("ptxas fatal: Value 'sm_60' is not defined")

    monkeypatch.setattr(probe._probe, "interpreted", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(probe, "Build", refuse)
    monkeypatch.setenv("CC", "no-such-compiler" if "compiler" in cause else "sh")
    if cause == "not installed":
        monkeypatch.setitem(dispatch._COMPILERS, "triton", "no_such_triton")
    with pytest.warns(RuntimeWarning, match=cause):
        assert chosen(GPU) == "torch"
    with warnings.catch_warnings(action="error"):
        assert (chosen(GPU), chosen(torch.device("cuda", 1)), chosen(CPU)) == ("torch", "torch", "cpu")
    with fusednorm.use_backend("triton"), pytest.raises(RuntimeError, match=f"was forced, but .*{cause}"):
        chosen(GPU)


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


_IS_ADVISED = """
import re, fusednorm, torch
y = fusednorm.functional.layer_norm(torch.ones(2**15, 2**8), (2**8,))
for low, high, flags in re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S):
    if int(low, 16) <= y[2**14].data_ptr() < int(high, 16):
        print("hg" in flags.split())
"""


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="needs Linux's huge pages")
@pytest.mark.parametrize(("setting", "output"), [("", "True"), ("0", "False"), ("off", "must be 0 or 1")])
def test_the_request_for_huge_pages_can_be_switched_off(setting, output):
    done = run_python("-c", _IS_ADVISED, check=False, FUSEDNORM_HUGE_PAGES=setting)
    assert output in (done.stdout or done.stderr)

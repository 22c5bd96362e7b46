"""fusednorm's norms with Liger's SwiGLU and rotary kernels. With no GPU, Liger's run in Triton's interpreter."""

import copy
import sys

import numpy as np
import pytest
import torch

import fusednorm
import helpers
from fusing import fused
from helpers import assert_near, primitive_calls, randn

pytest.importorskip("transformers")
liger = pytest.importorskip("liger_kernel.transformers")
import transformers  # noqa: E402
from transformers.models.qwen3 import modeling_qwen3  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*adapter", "ignore::FutureWarning")]
NORMS, TOKENS = 9, torch.arange(64).view(2, 32)


def let_the_interpreter_run_liger(monkeypatch):
    """It has no libdevice, and leaves a float argument as Python's."""
    import triton.language as tl
    from triton.runtime import interpreter

    def converted(value, others=interpreter._implicit_cvt):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return others(value)

    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
    for module in [module for name, module in sys.modules.items() if name.startswith("liger_kernel.ops")]:
        if "rsqrt" in vars(module):
            monkeypatch.setattr(module, "rsqrt", lambda x: tl.rsqrt(x))


@pytest.fixture
def kernels(request, monkeypatch):
    """Liger patches transformers for the whole process, and this undoes that."""
    for name in "apply_rotary_pos_emb", "Qwen3RMSNorm", "Qwen3MLP":
        monkeypatch.setattr(modeling_qwen3, name, getattr(modeling_qwen3, name))
    if not torch.cuda.is_available():
        let_the_interpreter_run_liger(monkeypatch)
    return request.getfixturevalue("triton" if torch.cuda.is_available() else "cpu")


def qwen():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, vocab_size=64, head_dim=16, num_hidden_layers=2, use_cache=False)
    return transformers.Qwen3ForCausalLM(config).to(helpers.DEVICE)


def patch(model=None):
    liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
    return model


def convert(model):
    return fusednorm.convert(model, recompute=True)


def gradients(model):
    tokens = TOKENS.to(helpers.DEVICE)
    with primitive_calls() as calls:
        found = torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
    return found, calls


ORDERS = {
    "its classes first": lambda: patch() or convert(qwen()),
    "its patch first": lambda: convert(patch(qwen())),
    "its patch last": lambda: patch(convert(qwen())),
    "its classes first and its patch last": lambda: patch() or patch(convert(qwen())),
    "both of its ways first": lambda: patch() or convert(patch(qwen())),
    "a copy": lambda: copy.deepcopy(patch(convert(qwen()))),
}


@pytest.mark.parametrize("order", ORDERS)
def test_its_norms_convert_and_are_rebuilt_in_any_order(kernels, order):
    want, _ = gradients(qwen())
    model = ORDERS[order]()
    gradients(model)  # it compares each norm with Liger's own
    got, calls = gradients(model)
    assert calls.count("rows_backward") == NORMS and calls.count("rows_rebuild") >= 4
    assert fusednorm.explain(model).endswith(f"{NORMS} of {NORMS} fused")
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-4)
    assert not gradients(fusednorm.revert(model))[1]


@pytest.mark.parametrize("compiler", [lambda norm: norm, fused], ids=["eager", "fused"])
def test_a_patched_norm_follows_ligers_options(kernels, compiler):
    from liger_kernel.transformers.monkey_patch import _patch_rms_norm_module

    torch.compiler.reset()
    model = fusednorm.convert(torch.nn.Sequential(modeling_qwen3.Qwen3RMSNorm(32).to(helpers.DEVICE)))
    _patch_rms_norm_module(model[0], offset=1.0, casting_mode="gemma")
    x = randn(4, 32)
    with helpers.on_kernels("rows_forward"):
        y = compiler(model)(x)
    assert_near(y, 2 * helpers.exact_row_norm(x.double(), eps=1e-6, center=False))


def test_any_other_forward_on_the_module_still_runs(kernels):
    norm = patch(convert(qwen())).model.norm
    norm.forward = torch.neg
    assert torch.equal(norm(x := randn(4, 32)), -x)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_use_liger_kernel(kernels, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        use_liger_kernel=True,
        liger_kernel_config={"fused_linear_cross_entropy": False},
        save_strategy="no",
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    with primitive_calls() as calls:
        transformers.Trainer(model := convert(qwen()), arguments, train_dataset=data).train()
    assert "Liger" in repr(model.model.layers[0].mlp)
    assert calls.count("rows_backward") == NORMS and calls.count("rows_rebuild") >= 4

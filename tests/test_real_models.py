"""Models of other libraries, built from configs with no download."""

import copy
import pickle

import pytest
import torch

import fusednorm
from helpers import BF16, F32, assert_near, on_kernels, randn


def assert_conversion_keeps(plain, x, output=lambda y: y, tolerance=1e-9):
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    fused = fusednorm.convert(copy.deepcopy(plain))
    assert "skipped" not in fusednorm.explain(fused)
    with on_kernels():
        results = [output(model(x)) for model in (fused, plain)]
        for y in results:
            y.sin().sum().backward()
    assert_near(*results, tolerance)
    assert_near(*(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (fused, plain)), tolerance)
    for pair in zip(fused.buffers(), plain.buffers(), strict=True):
        assert_near(*pair, tolerance)
    assert_near(output(pickle.loads(pickle.dumps(fused.eval()))(x)), output(plain.eval()(x)), tolerance)
    return fused


@pytest.mark.parametrize("source", ["torchvision", "timm", "timm with BatchNormAct2d"])
def test_vision_models(cpu, source):
    if source == "torchvision":
        model = pytest.importorskip("torchvision").models.shufflenet_v2_x0_5(num_classes=3)
    else:
        name = "test_resnet" if source == "timm" else "test_efficientnet"
        model = pytest.importorskip("timm").create_model(name, num_classes=3)
    x = randn(4, 3, 40, 40, dtype=torch.float64)
    fused = assert_conversion_keeps(model.double(), x)
    assert_near(torch.jit.script(fused)(x), model(x), 1e-9)
    assert [type(m) for m in fusednorm.revert(fused).modules()] == [type(m) for m in model.modules()]


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"])
def test_language_models(cpu, family):
    assert_conversion_keeps(language_model(family), torch.randint(20, (2, 7)), lambda y: y.logits, 2e-5)


@pytest.mark.parametrize("name", [name for name in fusednorm.adapters._BY_NAME if name.startswith("transformers")])
@pytest.mark.parametrize(("data", "weights"), [(BF16, F32), (F32, BF16), (BF16, BF16)], ids=str)
def test_adapters_keep_the_formula_and_the_output_dtype(cpu, name, data, weights):
    module, _, class_name = name.rpartition(".")
    norm, x = getattr(pytest.importorskip(module), class_name)(16, eps=0.5).to(weights), randn(3, 16, dtype=data)
    torch.nn.init.normal_(norm.weight)
    want = norm(x)
    with on_kernels():
        y = fusednorm.convert(norm)(x)
    assert y.dtype == want.dtype
    assert_near(y, want, 2**-7 if data is BF16 else 2e-6)  # the original rounds twice


def test_timms_other_activations_run_after_the_norm(cpu):
    layers = pytest.importorskip("timm.layers")
    for options in {"act_layer": torch.nn.Hardswish}, {"apply_act": False}, {"act_layer": "gelu_tanh"}:
        assert_conversion_keeps(layers.BatchNormAct2d(3, **options).double(), randn(4, 3, 2, 2, dtype=torch.float64))

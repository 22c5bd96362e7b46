"""Models of other libraries, built from configs with no download."""

import copy
import pickle
import re
from collections import Counter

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


FAMILIES = ["Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Gemma", "Gemma2", "Gemma3"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("data", "weights"), [(BF16, F32), (F32, BF16), (BF16, BF16)], ids=str)
def test_written_out_norms_keep_the_formula_and_the_output_dtype(cpu, family, data, weights):
    package = family.lower().replace("moe", "_moe")
    kind = getattr(pytest.importorskip(f"transformers.models.{package}.modeling_{package}"), f"{family}RMSNorm")
    norm, x = kind(16, eps=0.5).to(weights), randn(3, 16, dtype=data)
    torch.nn.init.normal_(norm.weight)
    want = norm(x)
    with on_kernels():
        y = fusednorm.convert(norm)(x)
    assert y.dtype == want.dtype
    assert_near(y, want, 2**-7 if data is BF16 else 2e-6)  # the original rounds twice


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = pytest.importorskip("diffusers").UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks)
    return model, lambda model: model(randn(2, 3, 8, 8), 5).sample


def dynunet():
    networks = pytest.importorskip("monai.networks.nets")
    model = networks.DynUNet(3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[4, 4, 4])
    return model, lambda model: model(randn(2, 1, 8, 8, 8))


def from_timm(name, side=32, **options):
    return lambda: (
        pytest.importorskip("timm").create_model(name, **options),
        lambda model: model(randn(2, 3, side, side)),
    )


WHOLE_MODELS = {
    "ResNet-50": lambda: (
        pytest.importorskip("torchvision").models.resnet50(),
        lambda model: model(randn(2, 3, 32, 32)),
    ),
    "EfficientNet-B0": from_timm("efficientnet_b0"),
    "ViT": from_timm("vit_tiny_patch16_224", img_size=32, depth=2),
    "ConvNeXt": from_timm("test_convnext"),
    "LeViT": from_timm("levit_128s", 64, img_size=64),
    "Qwen3": lambda: (language_model("qwen3"), lambda model: model(torch.arange(14).view(2, 7)).logits),
    "U-Net": unet,
    "DynUNet": dynunet,
}


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_torch_runs_no_norm_in_a_training_step(cpu, name):
    model, run = WHOLE_MODELS[name]()

    def norms_in_a_step():
        run(model)
        with torch.profiler.profile() as profile:
            run(model).sum().backward()
        return Counter(
            event.name for event in profile.events() if re.search("^aten::.*(_norm|rsqrt)|^fusednorm::", event.name)
        )

    assert any(op.startswith("aten::") for op in norms_in_a_step())
    fusednorm.convert(model)
    ops, report = norms_in_a_step(), fusednorm.explain(model).splitlines()
    calls = sum(count for op, count in ops.items() if not op.endswith("backward"))
    assert (
        all(op.startswith("fusednorm::") for op in ops)
        and report[-1] == f"{calls} of {calls} fused"
        and len(report) < 8
    )


def test_timms_norm_classes_run_kernels_and_none_differs(cpu):
    pytest.importorskip("timm")
    coverage = pytest.importorskip("fusednorm.bench.coverage")
    outcome = coverage.survey(kind for kind in coverage.norm_classes("timm") if ".layers.norm" in kind.__module__)
    assert not outcome["wrong"] and not outcome["left"] and len(outcome["fused"]) > 20


def test_timms_other_activations(cpu):
    layers = pytest.importorskip("timm.layers")
    for options in (
        {"act_layer": torch.nn.Hardswish},
        {"act_layer": torch.nn.Mish},
        {"apply_act": False},
        {"act_layer": "gelu_tanh"},
    ):
        assert_conversion_keeps(layers.BatchNormAct2d(3, **options).double(), randn(4, 3, 2, 2, dtype=torch.float64))


def test_a_subclass_that_reads_its_count_of_batches_trains_as_it_was_written(cpu):
    plain, x = pytest.importorskip("timm.layers").BatchNormAct2d(3, momentum=None), randn(4, 3, 2, 2)
    fused = fusednorm.convert(copy.deepcopy(plain))
    assert all(torch.equal(fused(x * step), plain(x * step)) for step in (1, 2))
    with on_kernels():
        assert_near(fused.eval()(x), plain.eval()(x))
    assert "runs as it was written" in fusednorm.explain(fused)

"""fusednorm-train on models that it does not know. Nothing here needs a network."""

import sys

import pytest
import torch

from commands import SHORT, call, log, needs_extra, run, weights
from helpers import on_kernels

pytestmark = needs_extra
BRIEF = [setting for setting in SHORT if not setting.startswith("model.")] + ["optimizer.lr=1e-5"]
NET = """
from torch import nn
class Net(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 16, 1), nn.GroupNorm(2, 16), nn.SiLU(), nn.Conv2d(16, 1, 1))
        self.body.append(nn.GroupNorm(1, 1))  # what follows the last norm is kept
        self.head, self.unused = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, classes)), nn.Linear(1, 1)
    def forward(self, x):
        return self.head(self.body(x)), "more"
"""
OWN = ["model=custom", "model._target_=users_models.Net", "+model.channels=data.channels"]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_models.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))


def losses(folder, norm):
    return [float(row["train_loss"]) for row in log(folder, norm)]


def test_a_users_model_trains_alike_with_each_one_liner(cpu, tmp_path, capsys):
    held = []
    for chosen, count in ("[convert]", 1), ("null", 2), ("[recompute,backend,convert]", 2):
        with on_kernels("channels_backward"):
            results = run("train", tmp_path, *BRIEF, *OWN, "+model.classes=data.classes", f"one_liners={chosen}")
        assert losses(tmp_path, "fused") == pytest.approx(losses(tmp_path, "torch"), abs=1e-5)
        assert len(results["one_liners"]) == count and ", ".join(results["one_liners"]) in capsys.readouterr().out
        held.append(results["fused"]["saved_for_backward_bytes"])
    one_tensor = pytest.approx(8 * 16 * 64 * 4, rel=0.1)
    assert held[0] - held[1] == one_tensor and held[1] - held[2] == one_tensor
    assert call("train", f"resume={tmp_path}").endswith(f"add: {OWN[1]}")
    run("train", tmp_path / "again", f"resume={tmp_path}", OWN[1])
    assert log(tmp_path / "again") == log(tmp_path)


def test_a_built_in_model_can_take_the_one_liners_in_place_of_its_fusions(cpu, tmp_path, capsys):
    run("train", tmp_path, *BRIEF, "model=mlp", "norm=fused", "one_liners=[backend]", "hydra.verbose=fusednorm")
    printed = capsys.readouterr().out
    assert "× relu(batch_norm(x))" in printed and "hand-placed" not in printed


@pytest.mark.parametrize(("library", "name"), [("timm", "test_resnet"), ("torchvision", "shufflenet_v2_x0_5")])
def test_a_librarys_model_by_name(cpu, tmp_path, library, name):
    pytest.importorskip(library)
    with on_kernels("channels_backward"):
        arguments = [f"model={library}", f"model.name={name}", "model.size=32", "one_liners=[convert]"]
        run("train", tmp_path, *BRIEF, *arguments, "trainer.max_steps=2")
    assert weights(tmp_path, "fused")["model.fc.weight"].shape[0] == 10
    library = sys.modules[library]
    fresh = (getattr(library, "create_model", None) or library.models.get_model)(name, num_classes=10)
    fresh.load_state_dict(torch.load(tmp_path / "fused" / "seed0" / "weights.pt"))
    assert fresh.fc.weight.equal(weights(tmp_path, "fused")["model.fc.weight"])


def test_torchvisions_weights_are_kept_but_for_the_last_layer(monkeypatch):
    models = pytest.importorskip("torchvision.models")
    from fusednorm.train.libraries import from_torchvision

    stored = models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: stored)
    model = from_torchvision("shufflenet_v2_x0_5", True, None, 7, white=2)
    assert model.conv1[0].weight.equal(stored["conv1.0.weight"]) and model.fc.out_features == 7
    assert first_input(model, model.conv1, 2.0) == pytest.approx([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225])


def first_input(model, layer, pixel):
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.eval()(torch.full((1, 1, 32, 32), pixel))
    return seen[0][0, :, 0, 0].tolist()


def test_pretrained_models_get_their_normalisation_and_a_lower_rate(tmp_path):
    hub, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    from fusednorm.train import libraries

    config = hub.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    hub.ResNetForImageClassification(config).save_pretrained("stored")
    (tmp_path / "stored" / "preprocessor_config.json").write_text('{"image_mean": [0, 1, 2], "image_std": [1, 1, 4]}')
    model = libraries.from_huggingface("stored", True, None, 2, False, white=16)
    assert first_input(model, model.resnet.embedder, 16.0) == [1, 0, -0.25]
    torch.save(timm.create_model("test_resnet").state_dict(), "timm.pt")
    overlay = {"file": "timm.pt", "mean": (1, 2, 3), "std": (2, 2, 2)}
    model = libraries.from_timm("test_resnet", True, None, 2, white=1, pretrained_cfg_overlay=overlay)
    assert first_input(model, model.conv1, 1.0) == [0, -0.5, -1]
    arguments = [*BRIEF[:-1], "model=huggingface", "model.name=stored", "model.pretrained=true", "norm=torch"]
    assert run("train", tmp_path / "run", *arguments)["settings"]["optimizer"]["lr"] == 2e-4


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("is_text", [False, True])
def test_hugging_face_models(cpu, tmp_path, is_text, pretrained):
    hub = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if is_text:
        stored = hub.LlamaForCausalLM(hub.LlamaConfig(vocab_size=300, **sizes))
    else:
        stored = hub.ViTForImageClassification(hub.ViTConfig(image_size=8, patch_size=4, **sizes))
    torch.nn.init.constant_(next(stored.parameters())[0], 0.5)
    stored.save_pretrained(tmp_path / "stored")
    arguments = ["model=huggingface", "model.name=stored", f"model.pretrained={pretrained}", "trainer.max_steps=2"]
    with on_kernels("rows_backward"):
        run("train", tmp_path, *BRIEF, *arguments, *["data=pydoc", "batch_size=128"] * is_text, "one_liners=[convert]")
    first = next(iter(weights(tmp_path, "fused").values()))
    assert ((first[0] - 0.5).abs().max() < 0.01) == pretrained


def test_text_through_a_tokenizer(tmp_path):
    hub = pytest.importorskip("transformers")
    from fusednorm.train.data import Text

    (tokenizer := hub.ByT5Tokenizer()).save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "text").write_text("abcd" * 50)
    data = Text("text", 4, "tokenizer").load()
    assert data.classes == len(tokenizer) and tokenizer.decode(data.train[1][0]) == "bcda"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=custom"], "_target_ needs a value"),
        (["model=custom", "model._target_=no.such.Net"], "no.such.Net failed"),
        (["model=custom", "model._target_=builtins.dict"], "not an nn.Module"),
        (OWN, "missing 1 required"),
        ([*OWN, "+model.classes=3"], "the data needs [2, 10]"),
        ([*OWN, "+model.classes=3", "data=pydoc"], "cannot read a batch of shape [2, 32]"),
        (["one_liners=[fuse]"], "one_liners must be one of convert"),
        (["one_liners=[recompute]"], "must have convert or backend"),
        (["one_liners=[backend]", "compile=true"], "cannot have backend"),
    ],
)
def test_a_mistake_gets_a_short_message(tmp_path, overrides, message):
    assert message in call("train", f"hydra.run.dir={tmp_path}", *overrides)


NARROW = """
import torch
from torch import nn

class Norm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

class Net(nn.Module):
    def __init__(self, has_float64):
        super().__init__()
        self.has_float64 = has_float64
        blocks = [layer for _ in range(12) for layer in (Norm(), nn.Linear(64, 64))]
        self.layers = nn.Sequential(nn.Flatten(), *blocks, nn.Linear(64, 10))

    def forward(self, x):
        if x.dtype is torch.float64 and not self.has_float64:
            raise RuntimeError("not implemented for 'Double'")
        for index, layer in enumerate(self.layers):
            x = layer(x) if index % 2 or not index else (8 * layer(x)).sin()
        return x
"""


@pytest.mark.parametrize(("has_float64", "precision"), [(True, "float64"), (False, "float32")])
def test_a_model_that_computes_in_float32_is_not_blamed(tmp_path, monkeypatch, has_float64, precision):
    (tmp_path / f"narrow_{precision}.py").write_text(NARROW)
    monkeypatch.chdir(tmp_path)
    model = "model=custom", f"model._target_=narrow_{precision}.Net", f"+model.has_float64={has_float64}"
    brief = "trainer.max_steps=1", "timing.steps=1", "batch_size=8", "trainer.accelerator=cpu", "verdict.tolerance=9"
    _, check, _ = run("train", tmp_path / "run", *model, *brief)["verdict"]["checks"]
    assert check["passed"] and check["error"] > 1e-6 and check["detail"].startswith(precision)

"""The programs in examples/, and the one call under Hugging Face's trainers."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import fusednorm
from helpers import primitive_calls

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*pin_memory")


def rebuilds(calls):
    results = sum(name.endswith(("forward", "rebuild")) for name in calls)
    return results - sum(name.endswith("backward") for name in calls)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the CPU's kernels")
@pytest.mark.parametrize(
    ("name", "library"),
    [("plain_loop", "torchvision"), ("trainer_with_lora", "peft"), ("lightning_callback", "lightning")],
)
def test_an_example_learns_and_recomputes(cpu, capsys, name, library):
    pytest.importorskip(library)
    with primitive_calls() as calls:
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
    losses = [float(loss) for loss in re.findall(r"\bloss\W+(\d+\.\d+)", capsys.readouterr().out)]
    assert losses[-1] < 0.9 * losses[0]
    assert rebuilds(calls) >= len(losses) / 4


def language_model(lora):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, vocab_size=64, head_dim=16, num_hidden_layers=2)
    model = transformers.Qwen3ForCausalLM(config)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    return model


TEXTS = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(8, 8)]


def under_the_trainer(model, folder, **options):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(folder, max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    return Trainer(model, settings, train_dataset=TEXTS).train().training_loss


def under_accelerate(model, folder):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in torch.utils.data.DataLoader(TEXTS, 4):
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize(
    ("train", "lora"), [(under_the_trainer, False), (under_the_trainer, True), (under_accelerate, False)]
)
def test_a_trainer_recomputes_and_ends_with_the_same_weights(cpu, tmp_path, train, lora):
    models, counts = [], []
    for recompute in False, True:
        models.append(fusednorm.convert(language_model(lora), recompute=recompute))
        with primitive_calls() as calls:
            loss = train(models[-1], tmp_path)
        counts.append(rebuilds(calls))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert counts[1] > counts[0]
    assert loss == pytest.approx(train(language_model(lora), tmp_path), rel=1e-5)

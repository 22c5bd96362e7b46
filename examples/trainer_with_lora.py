"""Fine-tunes DistilGPT2 with LoRA under Hugging Face's Trainer.

It needs: pip install transformers accelerate peft
"""

import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import fusednorm

NAME = "distilbert/distilgpt2"
set_seed(0)
lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
fusednorm.convert(model, recompute=True)

tokens = AutoTokenizer.from_pretrained(NAME)("A norm's output is rebuilt in backward, and need not be kept.").input_ids
with tempfile.TemporaryDirectory() as folder:
    # Add torch_compile=True to get the same fusions and recomputing under Inductor.
    settings = TrainingArguments(folder, max_steps=8, learning_rate=3e-3, logging_steps=1, save_strategy="no")
    Trainer(model, settings, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 4).train()

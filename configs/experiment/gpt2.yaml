# @package _global_
# For speed on a GPU: GPT-2 small on synthetic batches.
defaults:
  - override /model: gpt2_small
  - override /data: synthetic_tokens

batch_size: 8
optimizer:
  lr: 1.0e-4
trainer:
  precision: bf16-mixed
  max_steps: 50

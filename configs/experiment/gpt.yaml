# @package _global_
# A small byte-level GPT on Python's own documentation.
defaults:
  - override /model: gpt
  - override /data: pydoc

batch_size: 96
trainer:
  max_steps: 250

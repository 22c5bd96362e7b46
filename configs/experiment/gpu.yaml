# @package _global_
# What runs on a GPU with no arguments: ResNet-50 on enlarged digits, with a batch that keeps the card busy.
defaults:
  - override /model: resnet50
  - override /data: digits

data:
  size: 224
batch_size: ${batch_for_the_card:43,512}  # the MiB that torch needs for an image, and the most images
channels_last: true
one_liners: [convert, backend, recompute]
optimizer:
  lr: 1.0e-3
trainer:
  precision: bf16-mixed
  max_steps: 120
  eval_every: 40

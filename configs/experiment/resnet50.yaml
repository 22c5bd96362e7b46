# @package _global_
# For speed on a GPU: ResNet-50 on synthetic batches.
defaults:
  - override /model: resnet50
  - override /data: synthetic_images

batch_size: 128
channels_last: true
optimizer:
  lr: 1.0e-4
trainer:
  precision: bf16-mixed
  max_steps: 50

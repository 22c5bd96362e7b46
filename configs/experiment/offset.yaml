# @package _global_
# Badly centred data: a BatchNorm reads raw pixels that sit a million from zero.
defaults:
  - override /model: mlp
  - override /data: digits

data:
  offset: 1.0e6
  noise: 2.0
batch_size: 256
trainer:
  max_steps: 400
verdict:
  allow_better: true

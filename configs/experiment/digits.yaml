# @package _global_
# The default run: a small ResNet on scikit-learn's digits.
defaults:
  - override /model: resnet
  - override /data: digits

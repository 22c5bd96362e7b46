# @package _global_
# A ResNet on scikit-learn's digits, so tiny that Python decides its speed.
defaults:
  - override /model: resnet
  - override /data: digits

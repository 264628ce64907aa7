# @package _global_
loss:
  name: jem

# The published recipe. Its 1,000 steps of warm-up are about this share of its training.
optimizer: adamw
lr: 0.0001
weight_decay: 0
warmup: 0.01
input_noise: 0.03
prior_ratio: 1

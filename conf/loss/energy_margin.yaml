# @package _global_
loss:
  name: energy_margin
  weight: 0.1
  margin_in: -23  # as published for CIFAR-10; -27 for CIFAR-100
  margin_out: -5

prior_ratio: 2  # as published

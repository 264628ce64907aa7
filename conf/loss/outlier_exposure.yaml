# @package _global_
loss:
  name: outlier_exposure
  weight: 0.5

prior_ratio: 2  # as published

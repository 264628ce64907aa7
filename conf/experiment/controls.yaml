# @package _global_
# The controls for experiment=paper, to be run into the same out_dir: α = 1 at the paper's rate of
# 0.01 divided by each of its other α, which are 2, 3, 4, 6, 8, 10 and 14.
alpha: 1
hydra:
  sweeper:
    params:
      dataset: cifar10,cifar100,mnist
      loss: conditional_ce,joint_ce,joint_intersection
      lr: 0.005,0.003333,0.0025,0.001667,0.00125,0.001,0.0007143
      batch_size: 64,128,256
      seed: range(5)

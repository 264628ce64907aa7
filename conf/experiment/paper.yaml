# @package _global_
hydra:
  sweeper:
    params:
      dataset: cifar10,cifar100,mnist
      loss: conditional_ce,joint_ce,joint_intersection
      alpha: 1,2,3,4,6,8,10,14
      batch_size: 64,128,256
      seed: range(5)

# @package _global_
# A narrow network, started so that it learns within one epoch. Not the paper's recipe.
defaults:
  - override /model: crelu

model:
  width: 16
  init: he
epochs: 1
hydra:
  sweeper:
    params:
      dataset: cifar10,mnist
      loss: conditional_ce,joint_ce,joint_intersection
      alpha: 1,4
      seed: range(3)

# @package _global_
# A small batch-norm network with its own recipe: CIFAR-10 in minutes. Not the paper's experiment.
defaults:
  - override /model: compact
  - override /dataset: cifar10

validation: 0.1
hydra:
  sweeper:
    params:
      loss: cross_entropy,joint_ce

# @package _global_
# A narrow network, started so that it learns within an epoch or two. Not the paper's recipe.
defaults:
  - override /model: crelu

model:
  width: 16
  init: he
_epochs: {cifar10: 2}
epochs: ${oc.select:_epochs.${dataset.name},1}
hydra:
  sweeper:
    params:
      dataset: cifar10,mnist
      loss: conditional_ce,joint_ce,joint_intersection
      alpha: 1,4
      seed: range(3)

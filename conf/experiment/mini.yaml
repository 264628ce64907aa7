# @package _global_
# A narrow network, started so that it learns within an epoch or two. Not the paper's recipe.
defaults:
  - override /model: crelu

model:
  width: 16
  init: he
_epochs: {cifar10: 2}
epochs: ${oc.select:_epochs.${dataset.name},1}
# α = 1 runs a second time at a quarter of the rate, as the control for α = 4. At any other α, or
# with lr=..., both values of _control give the same run, which counts once.
_control: false
_lr: {alpha_1_control_True: 0.0025}
lr: ${oc.select:_lr.alpha_${alpha}_control_${_control},0.01}
hydra:
  sweeper:
    params:
      dataset: cifar10,mnist
      loss: conditional_ce,joint_ce,joint_intersection
      _control: false,true
      alpha: 1,4
      seed: range(3)

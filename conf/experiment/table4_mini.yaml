# @package _global_
# table4 for two cores: four epochs, a narrow compact network in place of the WideResNet, and five sets.
defaults:
  - override /dataset: cifar10

ood: [mnist, kmnist, fashion_mnist, svhn, stl10]
ood_split: test
ood_fit: pad
validation: 0.1
noise_levels: [0.1, 0.2, 0.4]
epochs: 4
_outliers: cifar100

_compact: &compact {model: compact, model.width: 32, model.head: linear, loss: cross_entropy}
_mpt: &mpt {model.head: layer_norm, loss: "cross_entropy,joint_ce"}
_odin: &odin {detector: odin, detector.eps: 0.0005}
_mahalanobis: &mahalanobis {detector: mahalanobis, detector.eps: 0.006}
_exposed: &exposed {prior: "${_outliers}", prior_ratio: 0.5}

grids:
  odin: {<<: [*odin, *compact]}
  odin_mpt: {<<: [*odin, *mpt, *compact], seed: range(3)}
  mahalanobis: {<<: [*mahalanobis, *compact]}
  mahalanobis_mpt: {<<: [*mahalanobis, *mpt, *compact], seed: range(3)}
  godin: {<<: *compact, model.head: godin_plain, detector: godin}
  godin_mpt: {<<: *compact, model.head: godin, loss: joint_ce, detector: godin}
  # The heads, margins and α of these three were chosen on validation images.
  outlier_exposure: {<<: [*exposed, *compact], loss: outlier_exposure}
  energy_margin: {<<: [*exposed, *compact], loss: energy_margin, loss.margin_in: -8, loss.margin_out: -3}
  outliers_mpt: {<<: [*exposed, *mpt, *compact], loss: joint_ce, alpha: 1}
  langevin_mpt: {<<: [*mpt, *compact], loss: joint_ce, prior: langevin}
  mood_mpt: {<<: *mpt, model: msdnet, detector: mood}

# @package _global_
# The systems of the paper's Table 4 and their successors, with and without MPT, on the same sets.
defaults:
  - override /dataset: cifar10

# MOOD's sets, as it prepares them. For its tenth, add extra_ood=[path/to/iSUN].
ood: [mnist, kmnist, fashion_mnist, svhn, stl10, textures, places365, lsun_crop, lsun_resize]
ood_split: test
ood_fit: pad
_outliers: cifar100

hydra:
  sweeper:
    params:
      seed: range(5)
      epochs: 100

# A network as it was published; and with the head that a joint loss needs, with and without MPT.
_wrn: &wrn {model: wrn40, model.width: 4, model.head: linear, loss: cross_entropy}
_msdnet: &msdnet {model: msdnet, model.head: linear, loss: cross_entropy}
_mpt: &mpt {model.head: layer_norm, loss: "cross_entropy,joint_ce"}
# MOOD's steps of 0.001 and 0.012, which are on inputs of unit variance.
_odin: &odin {detector: odin, detector.eps: 0.0005}
_mahalanobis: &mahalanobis {detector: mahalanobis, detector.eps: 0.006}
_crelu: &crelu {model: crelu, model.init: he}

# Every run also has the softmax, energy and max-energy scores. Grids share the runs that they repeat.
grids:
  wrn_odin: {<<: [*odin, *wrn]}
  wrn_odin_mpt: {<<: [*odin, *mpt, *wrn]}
  wrn_mahalanobis: {<<: [*mahalanobis, *wrn]}
  wrn_mahalanobis_mpt: {<<: [*mahalanobis, *mpt, *wrn]}
  msdnet_mahalanobis: {<<: [*mahalanobis, *msdnet]}
  msdnet_mahalanobis_mpt: {<<: [*mahalanobis, *mpt, *msdnet]}
  mood: {<<: *msdnet, detector: mood}
  mood_mpt: {<<: [*mpt, *msdnet], detector: mood}
  paper: {model: crelu, loss: "cross_entropy,joint_intersection", alpha: 6, batch_size: 128, epochs: 150}
  godin: {<<: *wrn, model.head: godin_plain, detector: godin}
  godin_mpt: {<<: [*mpt, *wrn], model.head: godin, detector: godin}
  outliers: {<<: *wrn, loss: "outlier_exposure,energy_margin", prior: "${_outliers}"}
  outliers_mpt: {<<: [*mpt, *wrn], loss: joint_ce, prior: "${_outliers}", prior_ratio: 2}
  langevin: {<<: *crelu, loss: "cross_entropy,jem,joint_ce", prior: langevin}

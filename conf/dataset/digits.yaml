# @package _global_
defaults:
  - override /model: small

dataset:
  name: digits
  size: null
  ood: [photos]
epochs: 30

# @package _global_
defaults:
  - override /model: small

dataset:
  name: digits
  ood: [photos]
epochs: 30

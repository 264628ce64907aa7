# A small batch-norm network that learns CIFAR-10 in minutes.
defaults:
  - /recipe

name: compact
width: 64         # of the first stage; the others have twice and four times as many channels
head: layer_norm  # or linear, or godin

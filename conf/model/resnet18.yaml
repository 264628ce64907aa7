defaults:
  - /recipe

name: resnet18
head: layer_norm  # or linear, or godin

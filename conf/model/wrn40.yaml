defaults:
  - /recipe

name: wrn40
width: 2          # the widening factor
head: layer_norm  # or linear, or godin

# A multi-scale dense network with an exit after each block, which detector=mood chooses among.
defaults:
  - /recipe

name: msdnet
blocks: 5         # of four layers each
head: layer_norm  # or linear, or godin

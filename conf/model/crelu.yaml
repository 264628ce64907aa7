# The paper's network.
name: crelu
depth: 12
width: 64
init: default  # or he
head: null     # or godin, layer_norm or linear, on the maxima of a wider last layer

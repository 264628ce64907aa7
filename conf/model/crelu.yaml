# The paper's network.
name: crelu
depth: 12
width: 64
init: default  # or he

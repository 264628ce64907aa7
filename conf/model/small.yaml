# The same kind of network, sized for 8×8 digits.
name: crelu
depth: 3
width: 32
init: he
head: null

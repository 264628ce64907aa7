# softmax, energy and max_energy are always measured.
name: none

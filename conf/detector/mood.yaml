# For model=msdnet.
name: mood
band: null  # bytes of PNG from one exit to the next; null is 540 at 32×32, and follows the size
score: auto  # energy, as published; under a joint loss, max_energy

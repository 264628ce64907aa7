# For model=msdnet.
name: mood
band: null  # bytes of PNG from one exit to the next; null is 540 at 32×32, and follows the size
score: energy  # or max_energy, which suits the joint losses

# Test accuracy under a PGD attack. Sizes are shares of the range from black to white.
name: pgd
eps: 8/255       # how far each pixel value may move
steps: 20
step_size: null  # null is 2.5 × eps / steps
images: null     # attack a fixed sample of this many; null for all

# Generalized ODIN, for model.head=godin.
name: godin
eps: null  # the step on the [-1, 1] image; null chooses it on training images

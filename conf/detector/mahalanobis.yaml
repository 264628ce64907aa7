name: mahalanobis
eps: 0  # a step on the [-1, 1] image, towards the nearest class

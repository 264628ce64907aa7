name: cross_entropy

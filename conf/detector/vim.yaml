name: vim
d: null  # principal dimensions; null is half the features

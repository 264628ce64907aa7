"""The built-in choices of `measurement=`, one in each file."""

name: wrn40
width: 2  # the widening factor

_target_: ???
name: null  # null takes the last part of _target_

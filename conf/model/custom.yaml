_target_: ???
name: null  # null takes the last part of _target_
head: null  # layer_norm or godin puts that head in place of the last nn.Linear

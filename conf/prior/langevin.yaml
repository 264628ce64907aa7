name: langevin
steps: 20       # for each training step
step_size: 1
noise: 0.01
chains: 10000
restart: 0.05   # the chance that a chain starts again from uniform noise

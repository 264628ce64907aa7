# @package _global_
# For a model's file to include: these follow the network and the size of the data.
optimizer: auto
lr: auto
weight_decay: auto
schedule: auto
warmup: auto
clip: auto
epochs: auto
batch_size: auto
crop: auto
flip: auto
prior_ratio: auto

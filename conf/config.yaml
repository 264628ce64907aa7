defaults:
  - _self_
  - model: crelu
  - loss: joint_ce
  - prior: auto
  - dataset: digits
  - detector: none
  - measurement: none
  - experiment: null
  - override hydra/launcher: local
  - override hydra/help: mpt_sweep

# Training. A change here makes a new run. These defaults are the paper's; most other networks
# bring their own. docs/sweeps.md explains every setting.
alpha: 4            # the strength of MPT regularisation; 1 for none
batch_size: 64
seed: 0
epochs: 150         # 0 only measures the weights
weights: null       # a run's folder or a file of weights, to start from
optimizer: sgd      # or adamw
lr: 0.01
momentum: 0.9
weight_decay: 0
schedule: constant  # or cosine
warmup: 0           # steps over which lr ramps up; below 1, a share of all the steps
clip: 0             # the largest norm of the gradient; 0 for no limit
crop: 0             # pixels of padding before a random crop
flip: false
input_noise: 0      # the standard deviation of Gaussian noise on the training images
prior_ratio: 1      # prior images per real image, for the losses that use them
precision: auto     # bf16 where the hardware has it; or bf16, fp32
validation: auto    # the data's own split, if any; or a share of each class to hold out; 0 for none

# Evaluation. A change here reuses the stored weights.
ood: null           # a list of names or paths, or groups: {near: [...]}; null takes dataset.ood
extra_ood: []       # added to that list
validation_ood: []  # outliers to tune on; they cannot be in ood too
ood_fit: resize     # for OOD images of another size; or pad, keep
ood_split: all      # or test: only the test images of an OOD set that has splits
shifted: []         # paths of further labelled sets to measure accuracy on, such as CIFAR-10-C
noise_levels: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
keep_scores: false  # keep each image's OOD scores in the run's folder

# Where and how to run.
data_dir: data
out_dir: results
cache_dir: null     # decoded images, pretrained weights and features; null is out_dir/cache
site: null          # a YAML file of SLURM settings
device: auto        # or cpu, cuda, cuda:1
workers: auto       # processes that train at once
threads: auto       # for each run on a CPU
runs_per_gpu: auto  # runs that share a GPU; auto is up to 4
compile: auto       # or true, false; auto decides by the run's cost
cuda_graph: true
checkpoint_seconds: 60
same_code: false    # true, or a hash: keep the stored runs after a harmless edit to your code
tensorboard: false  # true writes curves and figures for out_dir/tensorboard
dry_run: false      # true lists the runs, their states and their cost, and trains nothing

grids: {}  # for an experiment that is several grids, as table4 is

hydra:
  job:
    name: mpt_sweep
  hydra_logging:
    version: 1
    disable_existing_loggers: false

name: slurm

partition: null
account: null
qos: null
constraint: null
gpus_per_node: 1           # 0 for none
gres: null                 # such as gpu:a100:1; replaces gpus_per_node
cpus_per_task: 2
mem_gb: 16                 # null leaves it to the site
timeout_min: 240
signal_delay_s: 90         # time to save checkpoints before the limit
array_parallelism: null    # most tasks running at once
max_tasks: 64              # most tasks in one submission
runs_per_task: null        # null packs by cost
setup: []                  # shell lines, such as module load
additional_parameters: {}  # any further sbatch option
report_parameters: {}      # sbatch options for the report job alone
wait: false

"""Where runs are trained: a pool of local workers, or that pool inside SLURM tasks."""

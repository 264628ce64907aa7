"""Where jobs run: a pool of local workers, or that pool inside SLURM tasks."""

"""Models, training and evaluation. Knows nothing of Hydra, SLURM or the store."""

"""Plain files under out_dir: plans, claims, checkpoints and records."""

"""From overrides to frozen runs. Hydra goes no further than this package."""

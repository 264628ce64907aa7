"""Imported by the server that forks the workers, so that they start with torch loaded."""

from contextlib import suppress

# If this fails, as under a memory cap, it fails again in a child, which can say why.
with suppress(Exception):
    import mpt_sweep.runner.worker  # noqa: F401

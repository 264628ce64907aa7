"""Imported by the server that forks the workers, so that they start with torch loaded."""

import mmap
from contextlib import suppress

# If this fails, as under a memory cap, it fails again in a child, which can say why.
# The mapping keeps some memory back for it to do that with.
with suppress(Exception), mmap.mmap(-1, 2**24):
    import mpt_sweep.runner.worker  # noqa: F401

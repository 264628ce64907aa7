"""Imported by the server that forks the workers, so that they start with torch loaded."""

import gc
import mmap
from contextlib import suppress

# What importing makes lives for good, so looking for garbage in it, now or later, is wasted.
gc.disable()
# If this fails, as under a memory cap, it fails again in a child, which can say why.
# The mapping keeps some memory back for it to do that with.
with suppress(Exception), mmap.mmap(-1, 2**24):
    import mpt_sweep.runner.worker  # noqa: F401
gc.freeze()
gc.enable()

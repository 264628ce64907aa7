"""Separate random streams, each a function of the seed and the position in training.

Nothing random needs saving in a checkpoint, and a seed gives the same start and order under
every loss and α.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(name: str, *keys: int) -> np.random.Generator:
    """The generator for one use of randomness, such as "shuffle" with a seed and an epoch."""
    return np.random.default_rng([zlib.crc32(name.encode()), *keys])


def torch_seed(name: str, *keys: int) -> int:
    """A seed for one of torch's generators, from the stream of that name."""
    return int(stream(name, *keys).integers(2**62))


def seed_global(seed: int, device: torch.device) -> None:
    """Seed torch, NumPy and Python, for code that takes no generator, such as dropout or mixup."""
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(divmod(seed, 2**32))
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's global generators within this, and put them back as they were after it."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_global(seed, torch.device("cpu"))
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)

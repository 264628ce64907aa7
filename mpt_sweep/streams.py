"""Separate random streams, each a function of the seed and the position in training.

Nothing random needs saving in a checkpoint, and a seed gives the same start and order under
every loss and α.
"""

import zlib

import numpy as np
import torch


def stream(name: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), *keys])


def torch_seed(name: str, *keys: int) -> int:
    return int(stream(name, *keys).integers(2**62))


def seed_global(seed: int, device: torch.device) -> None:
    """For code that takes no generator, such as dropout. torch.manual_seed is far slower."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)

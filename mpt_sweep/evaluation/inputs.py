"""Sets of images as batches of network inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt_sweep import streams
from mpt_sweep.device_images import DeviceImages, fixed_batch, to_input


@dataclass(frozen=True)
class Inputs:
    """A set as batches of network inputs and labels, which can be gone through repeatedly."""

    load: Callable[[], DeviceImages]
    layout: torch.memory_format
    noise: float = 0
    shuffled: bool = False
    before_batch: Callable[[], None] = lambda: None
    # Images in a batch. None is as many as on any device, for code whose results may depend on it.
    size: int | None = None
    # For a part of a set, the even number of images before it, so that it gets their noise.
    first: int = 0

    def __len__(self) -> int:
        return len(self._rows(self.load()))

    def _rows(self, data: DeviceImages) -> tuple[Tensor, ...]:
        count, device = len(data), data.pixels.device
        order = streams.stream("fit").permutation(count) if self.shuffled else np.arange(count)
        size = self.size or fixed_batch(*data.pixels.shape[1:3])
        return torch.from_numpy(order).to(device).split(size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data = self.load()
        # Drawn on the host, so that every run on every device sees the same noise, which
        # is one stream however it is cut into batches.
        random = streams.stream("noise", round(self.noise * 1e9))
        bits: Any = random.bit_generator
        bits.advance(self.first * data.pixels[0].numel() // 2)  # two values a draw
        for rows in self._rows(data):
            self.before_batch()
            pixels = data.pixels.index_select(0, rows)
            images = to_input(pixels)
            if self.noise:
                uniform = torch.from_numpy(random.random(pixels.shape, np.float32))
                noise = uniform.to(images.device).permute(0, 3, 1, 2).mul_(2).sub_(1)
                images.add_(noise, alpha=self.noise).clamp_(-1, 1)
            yield images.contiguous(memory_format=self.layout), data.labels[rows]


@dataclass(frozen=True)
class Sets:
    """A run's data, as a measurement gets it. Each set yields batches of (images, labels)."""

    train: Inputs
    test: Inputs
    ood: dict[str, Inputs]
    validation: Inputs | None
    validation_ood: dict[str, Inputs]

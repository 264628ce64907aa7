"""Training batches, cut on the device from a set that stays there as bytes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpt_sweep import streams
from mpt_sweep.device_images import DeviceImages, to_input
from mpt_sweep.specs.runs import Training


class Batches:
    """Any step's batch can be made without making those before it."""

    def __init__(self, data: DeviceImages, settings: Training) -> None:
        self._data, self._settings = data, settings
        self._device = data.pixels.device
        self._generator = torch.Generator(self._device)
        self._prior_seed = streams.torch_seed("prior", settings.seed)
        self._epoch = -1
        self.per_epoch = math.ceil(len(data) / settings.batch_size)

    def size(self, step: int) -> int:
        batch = self._settings.batch_size
        return min(batch, len(self._data) - step % self.per_epoch * batch)

    def fill(self, step: int, inputs: Tensor, labels: Tensor) -> None:
        """Write the real images into the first rows of `inputs`, and prior images after them."""
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._draw_epoch(epoch)
        start = position * self._settings.batch_size
        rows = slice(start, start + len(labels))
        pixels = self._data.pixels.index_select(0, self._order[rows])
        if self._settings.crop or self._settings.flip:
            pixels = self._augment(pixels, self._moves[rows])
        inputs[: len(labels)] = to_input(pixels)
        torch.index_select(self._data.labels, 0, self._order[rows], out=labels)
        if len(inputs) > len(labels):
            self._generator.manual_seed(self._prior_seed + step)
            inputs[len(labels) :].uniform_(-1, 1, generator=self._generator)

    def _draw_epoch(self, epoch: int) -> None:
        settings, count = self._settings, len(self._data)
        order = streams.stream("shuffle", settings.seed, epoch).permutation(count)
        self._epoch, self._order = epoch, torch.from_numpy(order).to(self._device)
        if settings.crop or settings.flip:
            choices = np.array([2 * settings.crop + 1] * 2 + [1 + settings.flip])
            moves = streams.stream("augment", settings.seed, epoch).integers(
                choices, size=(count, 3)
            )
            self._moves = torch.from_numpy(moves).to(self._device)

    def _augment(self, pixels: Tensor, moves: Tensor) -> Tensor:
        """Pad with black, then take each image's window, mirrored or not, in one gather."""
        images, rows, columns = (torch.arange(n, device=self._device) for n in pixels.shape[:3])
        top, left, mirrored = moves[:, :, None].unbind(1)
        columns = torch.where(mirrored.bool(), columns.flip(0), columns) + left
        padded = functional.pad(pixels, (0, 0, *[self._settings.crop] * 4))
        return padded[images[:, None, None], (rows + top)[:, :, None], columns[:, None, :]]

"""Training batches, cut on the device from a set that stays there as bytes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpt_sweep import streams
from mpt_sweep.device_images import DeviceImages, to_input
from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import Training
from mpt_sweep.training.build import PriorSetting, build_prior
from mpt_sweep.training.method import Batch, Forward


class Batches:
    """Makes any step's batch without making those before it, always in the same memory."""

    def __init__(
        self, data: DeviceImages, settings: Training, network: Forward, *, with_prior: bool
    ) -> None:
        self._data, self._settings = data, settings
        self._device = device = data.pixels.device
        # Seeded anew at each step, so it is no part of a checkpoint.
        self.generator = torch.Generator(device)
        self._prior_seed = streams.torch_seed("prior", settings.seed)
        self._noise_seed = streams.torch_seed("input noise", settings.seed)
        with_prior = with_prior and settings.prior_ratio > 0 and settings.epochs > 0
        self._epoch = -1
        # Of an augmented image's top, its left, and whether it is mirrored.
        self._choices = (2 * settings.crop + 1, 2 * settings.crop + 1, 1 + settings.flip)
        self.per_epoch = math.ceil(len(data) / settings.batch_size)
        # What makes the prior images, unless they are stored or there are none.
        self.prior: Callable[[Tensor], Tensor] | None = None
        if with_prior and data.prior_pixels is None:
            size = data.pixels.shape[1:3]
            setting = PriorSetting(network, self.generator, settings.seed, settings.alpha, size)
            self.prior = build_prior(settings.prior, setting)
        self.draw_prior = self._draw_stored if self.prior is None else self.prior
        # Uniform on [0, 1) and new at each step, for a method's shortcut.
        self.draw = torch.zeros((), device=device)

        # Noise fills memory in order, so this must not follow the device's choice of layout.
        layout = torch.contiguous_format if settings.model.target else torch.channels_last
        real, shape = min(settings.batch_size, len(data)), to_input(data.pixels[:1]).shape[1:]
        images, prior = (
            torch.empty(count, *shape, device=device, memory_format=layout)
            for count in (real, settings.prior_count(real) if with_prior else 0)
        )
        labels = torch.empty(real, dtype=torch.int64, device=device)
        self.full = Batch(images, labels, prior if len(prior) else None)

    def at(self, step: int) -> Batch:
        """The batch of this step: `full` itself, unless it is the short one that ends an epoch."""
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._draw_epoch(epoch)
        start, batch = position * self._settings.batch_size, self.full
        if (real := len(self._data) - start) < len(batch.labels):
            prior = batch.prior_images
            prior = None if prior is None else prior[: self._settings.prior_count(real)]
            batch = Batch(batch.images[:real], batch.labels[:real], prior)
        rows = slice(start, start + len(batch.labels))
        pixels = self._data.pixels.index_select(0, self._order[rows])
        if self._settings.crop or self._settings.flip:
            pixels = self._augment(pixels, self._moves[rows])
        batch.images.copy_(to_input(pixels))
        torch.index_select(self._data.labels, 0, self._order[rows], out=batch.labels)
        if self._settings.input_noise:
            self.generator.manual_seed(self._noise_seed + step)
            self._with_noise(batch.images)
        if batch.prior_images is not None:
            self._fill_prior(step, batch.prior_images)
        return batch

    def _with_noise(self, images: Tensor) -> Tensor:
        noise = torch.empty_like(images).normal_(generator=self.generator)
        return images.add_(noise, alpha=self._settings.input_noise).clamp_(-1, 1)

    def _fill_prior(self, step: int, blank: Tensor) -> None:
        self.generator.manual_seed(self._prior_seed + step)
        # Detached, so that a prior that takes gradients leaves no mark on the batch's own tensor.
        drawn = self.draw_prior(lent := blank.detach())
        if not isinstance(drawn, Tensor) or drawn.shape != blank.shape:
            name, shape = self._settings.prior.name, tuple(blank.shape)
            raise UserError(f"prior {name} must return a tensor of its argument's shape, {shape}")
        if drawn is not lent:
            blank.copy_(drawn.detach().clone())  # it may be a view of the blank
        self.draw.uniform_(generator=self.generator)

    def _draw_stored(self, blank: Tensor) -> Tensor:
        """Augmented as the real ones are, or the padding alone would tell the two apart."""
        stored, settings = self._data.prior_pixels, self._settings
        assert stored is not None

        def below(limit: int) -> Tensor:
            return torch.randint(
                limit, (len(blank),), generator=self.generator, device=self._device
            )

        pixels = stored.index_select(0, below(len(stored)))
        if settings.crop or settings.flip:
            pixels = self._augment(pixels, torch.stack([*map(below, self._choices)], dim=1))
        images = to_input(pixels)
        return self._with_noise(images) if settings.input_noise else images

    def _draw_epoch(self, epoch: int) -> None:
        settings, count = self._settings, len(self._data)
        order = streams.stream("shuffle", settings.seed, epoch).permutation(count)
        self._epoch, self._order = epoch, torch.from_numpy(order).to(self._device)
        if settings.crop or settings.flip:
            random = streams.stream("augment", settings.seed, epoch)
            moves = random.integers(np.array(self._choices), size=(count, 3))
            self._moves = torch.from_numpy(moves).to(self._device)

    def _augment(self, pixels: Tensor, moves: Tensor) -> Tensor:
        """Pad with black, then take each image's window, mirrored or not, in one gather."""
        images, rows, columns = (torch.arange(n, device=self._device) for n in pixels.shape[:3])
        top, left, mirrored = moves[:, :, None].unbind(1)
        columns = torch.where(mirrored.bool(), columns.flip(0), columns) + left
        padded = functional.pad(pixels, (0, 0, *[self._settings.crop] * 4))
        return padded[images[:, None, None], (rows + top)[:, :, None], columns[:, None, :]]

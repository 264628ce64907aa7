"""A method: what one training step computes from the network and a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mpt_sweep.training.batchnorm import StatisticsFromRealImages


@dataclass(frozen=True)
class Batch:
    """One step's data on the device. Images are N×3×H×W floats in [-1, 1]."""

    images: Tensor
    labels: Tensor
    # None unless the method sets `uses_prior` and `prior_ratio` is above 0.
    prior_images: Tensor | None = None


def run_model(model: nn.Module, inputs: Tensor, real: int | None) -> Any:
    """The part of a step that is compiled. Only the first `real` rows, if given, are real."""
    if real is None:
        return model(inputs)
    with StatisticsFromRealImages(real, len(inputs)):
        return model(inputs)


@dataclass(frozen=True)
class Forward:
    """Calls the network in the run's precision, and gives its outputs in float32."""

    model: nn.Module
    bfloat16: bool
    may_have_batch_norm: bool
    layout: torch.memory_format = torch.contiguous_format
    layout_without_gradients: torch.memory_format = torch.contiguous_format
    run: Callable[[nn.Module, Tensor, int | None], Any] = run_model

    def __call__(self, images: Tensor) -> Any:
        """The network's outputs for these images."""
        return self._outputs(images, len(images))

    def with_prior(self, images: Tensor, prior_images: Tensor | None) -> tuple[Any, Any]:
        """Outputs for real and for prior images, where only the real ones shape batch norm."""
        if prior_images is None:
            return self(images), None
        real = len(images)
        outputs = self._outputs(torch.cat([images, prior_images]), real)
        return (
            tree_map_only(Tensor, lambda each: each[:real], outputs),
            tree_map_only(Tensor, lambda each: each[real:], outputs),
        )

    def _outputs(self, inputs: Tensor, real: int) -> Any:
        special = self.may_have_batch_norm and (real < len(inputs) or real == 1)
        layout = self.layout if torch.is_grad_enabled() else self.layout_without_gradients
        inputs = inputs.contiguous(memory_format=layout)
        # Cached casts would go stale inside a CUDA graph.
        with torch.autocast(
            inputs.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False
        ):
            outputs = self.run(self.model, inputs, real if special else None)
        return tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, outputs)


class Method(nn.Module):
    """What one training step computes. Subclass it, and choose it by `loss._target_`.

    Its parameters are trained along with the network's. Its buffers and other attributes are
    saved in checkpoints.
    """

    # Whether batches come with prior images.
    uses_prior: bool = False

    def forward(self, network: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the real images' logits for the curve of accuracy."""
        raise NotImplementedError


class MethodWithShortcut(Method):
    """A method with a cheaper step, which finds out as it goes whether it was good enough.

    Both kinds of step set `shortcut_unsafe` to 0 or 1. The trainer takes the shortcut after a 0,
    and does a shortcut's step again in full if that set it to 1.
    """

    shortcut_unsafe: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shortcut_unsafe", torch.ones(()))

    def shortcut_pays(self, batch: Batch) -> bool:
        """Whether the shortcut saves anything on batches of this size."""
        raise NotImplementedError

    def shortcut(self, network: Forward, batch: Batch, draw: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, with an unbiased gradient. `draw` is uniform on [0, 1)."""
        raise NotImplementedError


class LossOnLogits(Method):
    """The method of a plain loss, called as `loss(logits, labels[, prior_logits=...])`."""

    def __init__(self, loss: Callable[..., Tensor], uses_prior: bool) -> None:
        super().__init__()
        self.loss, self.uses_prior = loss, uses_prior
        # As a submodule, it moves to the device and has its parameters trained.
        self.called = getattr(loss, "func", loss)

    def forward(self, network: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, prior_logits = network.with_prior(batch.images, batch.prior_images)
        prior = {"prior_logits": prior_logits} if self.uses_prior else {}
        return self.loss(logits, batch.labels, **prior), logits

"""A method: what one training step computes from the network and a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mpt_sweep.models.exits import WithExits
from mpt_sweep.training.batchnorm import StatisticsFromRealImages


@dataclass(frozen=True)
class Batch:
    """One step's data on the device. Images are N×3×H×W floats in [-1, 1]."""

    images: Tensor
    labels: Tensor
    # None unless the method sets `uses_prior` and `prior_ratio` is above 0.
    prior_images: Tensor | None = None


def run_model(model: nn.Module, inputs: Tensor, real: int | None, exits: bool = False) -> Any:
    """The part of a step that is compiled. Only the first `real` rows, if given, are real."""
    call = model.at_exits if exits and isinstance(model, WithExits) else model
    if real is None:
        return call(inputs)
    with StatisticsFromRealImages(real, len(inputs)):
        return call(inputs)


@dataclass(frozen=True)
class Forward:
    """Calls the network in the run's precision, and gives its outputs in float32."""

    model: nn.Module
    bfloat16: bool
    may_have_batch_norm: bool
    layout: torch.memory_format = torch.contiguous_format
    layout_without_gradients: torch.memory_format = torch.contiguous_format
    run: Callable[[nn.Module, Tensor, int | None, bool], Any] = run_model

    def __call__(self, images: Tensor) -> Any:
        """The network's outputs for these images, at its last exit if it has several."""
        return self._outputs(images, len(images))

    def with_prior(self, images: Tensor, prior_images: Tensor | None) -> tuple[Any, Any]:
        """Outputs for real and for prior images, where only the real ones shape batch norm."""
        return self._with_prior(images, prior_images, exits=False)

    def at_exits(self, images: Tensor, prior_images: Tensor | None = None) -> list[tuple[Any, Any]]:
        """What `with_prior` gives, for each of the network's exits in turn. Most have one."""
        if not isinstance(self.model, WithExits):
            return [self.with_prior(images, prior_images)]
        real, prior = self._with_prior(images, prior_images, exits=True)
        return [
            (logits, None if prior is None else prior[:, at])
            for at, logits in enumerate(real.unbind(dim=1))
        ]

    def _with_prior(self, images: Tensor, prior: Tensor | None, exits: bool) -> tuple[Any, Any]:
        real = len(images)
        if prior is None:
            return self._outputs(images, real, exits), None
        outputs = self._outputs(torch.cat([images, prior]), real, exits)
        return (
            tree_map_only(Tensor, lambda each: each[:real], outputs),
            tree_map_only(Tensor, lambda each: each[real:], outputs),
        )

    def _outputs(self, inputs: Tensor, real: int, exits: bool = False) -> Any:
        special = self.may_have_batch_norm and (real < len(inputs) or real == 1)
        layout = self.layout if torch.is_grad_enabled() else self.layout_without_gradients
        inputs = inputs.contiguous(memory_format=layout)
        # Cached casts would go stale inside a CUDA graph.
        with torch.autocast(
            inputs.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False
        ):
            outputs = self.run(self.model, inputs, real if special else None, exits)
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
    """The method of a plain loss, called as `loss(logits, labels[, prior_logits=...])`.

    On a network with several exits, it is called for each, and the results are summed.
    """

    def __init__(self, loss: Callable[..., Tensor], uses_prior: bool) -> None:
        super().__init__()
        self.loss, self.uses_prior = loss, uses_prior
        # As a submodule, it moves to the device and has its parameters trained.
        self.called = getattr(loss, "func", loss)

    def forward(self, network: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        def loss(logits: Tensor, prior_logits: Tensor | None) -> Tensor:
            prior = {"prior_logits": prior_logits} if self.uses_prior else {}
            return self.loss(logits, batch.labels, **prior)

        return summed_over(network.at_exits(batch.images, batch.prior_images), loss)


def summed_over(
    exits: Sequence[tuple[Tensor, Any]], loss: Callable[[Tensor, Any], Tensor]
) -> tuple[Tensor, Tensor]:
    """What a method returns: the sum of the exits' losses, and the last exit's logits."""
    first, *later = starmap(loss, exits)
    return sum(later, first), exits[-1][0]

"""The joint losses, with a backward pass for only a few of the prior images.

A prior image enters the gradient in proportion to its weight in Z, and once the network learns
those weights are tiny. So all of them get a forward pass, which makes the loss exact, and a few
that are drawn by weight stand for the rest in the gradient.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mpt_sweep.training.method import Batch, Forward, MethodWithShortcut, summed_over

# One prior image in this many gets a backward pass.
ONE_IN = 16
# The prior images' share of Z above which they all do. docs/speed.md has the error that it allows.
HEAVIEST_SHARE = 0.01
# A shortcut that fails is wasted work, so it is only tried some way below that limit.
_MARGIN = 0.7

# The real and the prior images' logits, at each exit of the network.
_Exits = list[tuple[Tensor, Tensor]]


class JointLoss(MethodWithShortcut):
    """A loss whose prior logits enter only through Z = LSE(αf) / α."""

    uses_prior = True

    def __init__(self, loss: Callable[..., Tensor], alpha: float) -> None:
        super().__init__()
        self.loss, self.alpha, self.heaviest_share = loss, alpha, HEAVIEST_SHARE

    def forward(self, network: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        exits = network.at_exits(batch.images, batch.prior_images)
        if batch.prior_images is not None:
            self._judge(exits, _MARGIN * self.heaviest_share)
        return self._summed(exits, batch.labels)

    def always_take_shortcut(self) -> None:
        """For checks and timings, on weights that have not learnt."""
        self.heaviest_share = math.inf
        self.shortcut_unsafe.zero_()

    def shortcut_pays(self, batch: Batch) -> bool:
        return batch.prior_images is not None and len(batch.prior_images) >= 2 * ONE_IN

    def shortcut(self, network: Forward, batch: Batch, draw: Tensor) -> tuple[Tensor, Tensor]:
        assert batch.prior_images is not None
        prior_logits = _without_trace(network, batch.images, batch.prior_images)
        # One draw serves all the exits, so it favours an image that weighs much at any of them.
        weights = [(self.alpha * each).logsumexp(dim=1).softmax(dim=0) for each in prior_logits]
        chances = torch.stack(weights).mean(dim=0)
        count = len(chances) // ONE_IN
        # Evenly spaced points, so that an image with a large chance cannot be missed.
        points = (torch.arange(count, device=draw.device) + draw) / count
        drawn = torch.searchsorted(chances.cumsum(dim=0), points, right=True)
        drawn = drawn.clamp_(max=len(chances) - 1)

        # Zeros carry each drawn image's gradient, over how often it is expected to be drawn.
        expected = (count * chances[drawn, None]).clamp_(min=1e-20)
        traced = network.at_exits(batch.images, batch.prior_images[drawn])
        exits = [
            (logits, prior.index_add(0, drawn, (few - few.detach()) / expected))
            for (logits, few), prior in zip(traced, prior_logits, strict=True)
        ]
        self._judge(exits, self.heaviest_share)
        return self._summed(exits, batch.labels)

    def _summed(self, exits: _Exits, labels: Tensor) -> tuple[Tensor, Tensor]:
        return summed_over(exits, lambda real, prior: self.loss(real, labels, self.alpha, prior))

    @torch.no_grad()
    def _judge(self, exits: _Exits, limit: float) -> None:
        real, prior = (
            (self.alpha * torch.stack(each)).logsumexp(dim=(1, 2))
            for each in zip(*exits, strict=True)
        )
        # Negated, so that a share that is not a number is unsafe too.
        self.shortcut_unsafe.copy_(~((prior - real).sigmoid() <= limit).all())


@torch.no_grad()
def _without_trace(network: Forward, images: Tensor, prior_images: Tensor) -> list[Tensor]:
    """The prior images' logits at each exit, leaving no graph and no mark on running statistics."""
    if not network.may_have_batch_norm:
        return [logits for logits, _ in network.at_exits(prior_images)]
    buffers = list(network.model.buffers())
    before = [buffer.clone() for buffer in buffers]
    exits = network.at_exits(images, prior_images)
    torch._foreach_copy_(buffers, before)
    return [prior_logits for _, prior_logits in exits]

"""Langevin dynamics on chains that last from one training step to the next."""

import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.training.build import PriorSetting
from mpt_sweep.training.validation import evaluating


class Chains(nn.Module):
    """Each call advances some chains by x ← x + step_size · ∇ LSE(αf(x)) + noise · N(0, 1).

    With noise² = 2 · step_size that samples the density exp LSE(αf); with less noise, a power of
    it. Images are kept within [-1, 1], the support of the prior.
    """

    images: Tensor

    def __init__(
        self,
        setting: PriorSetting,
        steps: int,
        step_size: float,
        noise: float,
        chains: int,
        restart: float,
    ) -> None:
        super().__init__()
        # A closure, so that a checkpoint does not take the network for a part of this.
        self._setting = lambda: setting
        self._steps, self._step_size, self._noise, self._restart = steps, step_size, noise, restart
        random = torch.Generator().manual_seed(streams.torch_seed("chains", setting.seed))
        start = torch.empty(chains, 3, *setting.size).uniform_(-1, 1, generator=random)
        self.register_buffer("images", start.to(setting.generator.device))

    def forward(self, blank: Tensor) -> Tensor:
        """As many samples as `blank` has rows."""
        setting = self._setting()
        random: dict = {"generator": setting.generator, "device": blank.device}
        # No chain twice, since which of its two new states is kept would be up to the device.
        rows = torch.randperm(len(self.images), **random)[: len(blank)]
        restarted = torch.rand(len(blank), 1, 1, 1, **random) < self._restart
        blank.uniform_(-1, 1, generator=setting.generator)
        images = torch.where(restarted, blank, self.images[rows])
        with evaluating(setting.network.model), torch.enable_grad():
            for _ in range(self._steps):
                logits = setting.network(images.requires_grad_())
                density = (setting.alpha * logits).logsumexp(dim=1).sum()
                (gradient,) = torch.autograd.grad(density, images)
                kick = blank.normal_(0, self._noise, generator=setting.generator)
                images = (images.detach() + kick).add_(gradient, alpha=self._step_size)
                images.clamp_(-1, 1)
        self.images[rows] = images
        return images

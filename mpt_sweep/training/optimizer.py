"""A run's update rule: torch.optim's SGD or AdamW, with its schedule, warm-up and clipping."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# torch.optim's functions, since its classes import the compiler, which takes two seconds.
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from mpt_sweep.specs.runs import Training


def learning_rate(settings: Training, step: int, steps: int) -> float:
    """The schedule's value at this step, times a linear ramp while warming up."""
    warmup = settings.warmup * steps if settings.warmup < 1 else settings.warmup
    ramp = min(1, (step + 1) / warmup) if warmup else 1
    decay = (1 + math.cos(math.pi * step / steps)) / 2 if settings.schedule == "cosine" else 1
    return settings.lr * ramp * decay


class Optimizer:
    """Updates tensors that never move, and never makes the host wait, so it can be captured.

    `shares` has the weights that learn at only a share of the rate. A weight whose attribute
    `decays` is false gets no weight decay.
    """

    def __init__(
        self,
        settings: Training,
        weights: Sequence[Tensor],
        shares: Mapping[Tensor, float] | None = None,
    ) -> None:
        self._settings, self.weights = settings, list(weights)
        self._groups: dict[tuple[float, float], list[int]] = {}
        for at, weight in enumerate(weights):
            decay = settings.weight_decay if getattr(weight, "decays", True) else 0
            self._groups.setdefault(((shares or {}).get(weight, 1), decay), []).append(at)
        device = self.weights[0].device
        self.lr = torch.tensor(settings.lr, device=device)
        self._fused = all(weight.is_floating_point() for weight in weights)
        self._state = {"velocity": [torch.zeros_like(weight) for weight in weights]}
        if settings.optimizer == "adamw":
            self._state["square"] = [torch.zeros_like(weight) for weight in weights]
            self._state["updates"] = [torch.zeros((), device=device) for _ in weights]

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor], skip: Tensor | None = None) -> None:
        """Take one step, unless `skip` holds 1."""
        settings = self._settings
        gradients = list(map(_laid_out_like, self.weights, gradients))
        if settings.clip:
            norm = torch.nn.utils.get_total_norm(gradients)
            factor = (settings.clip / (norm + 1e-6)).clamp_(max=1)
            gradients = list(torch._foreach_mul(gradients, factor))
        for (share, decay), places in self._groups.items():
            lists = (self.weights, gradients, *self._state.values())
            lr = self.lr if share == 1 else self.lr * share
            self._update_group(lr, decay, skip, *([each[at] for at in places] for each in lists))

    def _update_group(
        self, lr: Tensor, decay: float, skip: Tensor | None, *lists: list[Tensor]
    ) -> None:
        settings, (weights, gradients, *state) = self._settings, lists
        common: dict = {"lr": lr, "weight_decay": decay, "maximize": False}
        common |= {"fused": self._fused, "foreach": False, "found_inf": skip}
        if settings.optimizer == "sgd":
            rule: dict = {"momentum": settings.momentum, "dampening": 0, "nesterov": False}
            sgd(weights, gradients, [*state[0]], **rule, **common)
        else:
            rule = {"beta1": settings.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            mean, square, updates = state
            adamw(weights, gradients, mean, square, [], updates, **rule, **common)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors themselves, to be saved or filled in place."""
        lists = self._state.items()
        return {f"{name}.{at}": each for name, tensors in lists for at, each in enumerate(tensors)}


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The fused kernels pair values by their place in memory."""
    if not gradient.is_sparse and gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient.to_dense())

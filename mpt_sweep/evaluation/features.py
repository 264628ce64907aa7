"""The inner values of a network, which detectors need besides its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError


@dataclass(frozen=True)
class Outputs:
    images: Tensor
    logits: Tensor
    # What the head receives; None where no detector needs it.
    inner: Tensor | None = None

    @property
    def maps(self) -> Tensor:
        assert self.inner is not None
        return self.inner if self.inner.dim() == 4 else self.inner.flatten(1)[:, :, None, None]

    @property
    def features(self) -> Tensor:
        return self.maps.mean(dim=(2, 3))


class SplitAtHead:
    """Finds a model's head: its `head` attribute, or else the last nn.Linear that it calls."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self.model = model
        head = getattr(model, "head", None)
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        self._candidates: list[nn.Module] = [head] if isinstance(head, nn.Module) else [*linears]
        logits, calls = self._trace(sample)
        if not calls or not _same(calls[-1][0](calls[-1][1]), logits):
            raise UserError(
                "this detector needs features: the model must end in an nn.Linear, or in a "
                "submodule named head, whose output is the logits"
            )
        self.head, inner = calls[-1]
        self._candidates, self._flat = [self.head], inner.dim() != 4

    @torch.no_grad()
    def _trace(self, images: Tensor) -> tuple[Tensor, list[tuple[nn.Module, Tensor]]]:
        calls: list[tuple[nn.Module, Tensor]] = []
        hooks = [
            module.register_forward_pre_hook(lambda module, args: calls.append((module, args[0])))
            for module in self._candidates
        ]
        try:
            return self.model(images), calls
        finally:
            for hook in hooks:
                hook.remove()

    def __call__(self, images: Tensor) -> Outputs:
        logits, calls = self._trace(images)
        return Outputs(images, logits, calls[-1][1])

    def features(self, images: Tensor) -> Tensor:
        """With gradients, for detectors that perturb their input."""
        inner: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, args: inner.append(args[0])):
            return Outputs(images, self.model(images), inner[-1]).features

    def maps(self, images: Tensor) -> Tensor:
        return self(images).maps

    def head_on_maps(self, maps: Tensor) -> Tensor:
        return self.head(maps.flatten(1) if self._flat else maps)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-4, equal_nan=True)

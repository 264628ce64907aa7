"""A timm network as a function from images in [-1, 1] to their features."""

from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from mpt_sweep import host
from mpt_sweep.errors import UserError


class _OneDnnLinear(nn.Linear):
    """Evaluates in float32 through oneDNN. On a Zen 5, MKL takes four times as long."""

    def forward(self, values: Tensor) -> Tensor:
        is_special = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        is_plain = not is_special and values.is_cpu and values.dtype == torch.float32
        if torch.is_grad_enabled() or not is_plain:
            return super().forward(values)
        return super().forward(values.contiguous().to_mkldnn()).to_dense()


class Encoder(nn.Module):
    """Built from timm's own code with random weights, so it never reads a file or the network.

    If it is frozen, so are its statistics.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, name: str, arguments: dict[str, Any], frozen: bool) -> None:
        super().__init__()
        architecture = name.partition(".")[0]
        if not timm.is_model(architecture):
            raise UserError(f"timm {timm.__version__} has no network named {architecture}")
        create = timm.models.model_entrypoint(architecture)
        self.network = create(pretrained=False, **arguments | {"num_classes": 0})
        self.frozen = frozen
        if host.has_avx512() and torch.backends.mkldnn.is_available():
            for layer in self.network.modules():
                if type(layer) is nn.Linear:
                    layer.__class__ = _OneDnnLinear
        self.register_buffer("scale", torch.ones(3, 1, 1))
        self.register_buffer("shift", torch.zeros(3, 1, 1))
        self.requires_grad_(not frozen).train()

    def normalise_as(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        """Give the network its inputs as timm does: from 0 to 1, less `mean`, over `deviation`."""
        centre, spread = (torch.tensor(each).view(-1, 1, 1) for each in (mean, deviation))
        self.scale.copy_(0.5 / spread)
        self.shift.copy_((0.5 - centre) / spread)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images * self.scale + self.shift)

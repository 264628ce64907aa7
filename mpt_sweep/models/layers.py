"""The modules that the built-in networks are made of."""

from typing import Any

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    """A backbone and a head, which detectors use separately."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        # bfloat16 would round a logit of 20 by up to 0.06, and α multiplies that in an exponent.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features.to(torch.promote_types(features.dtype, torch.float32)))


def _crelu(x: Tensor) -> Tensor:
    both = torch.cat([x, -x], dim=1)
    # In place, it would compile to an extra copy.
    return both.relu() if torch.compiler.is_compiling() else both.relu_()


class _LeanCReLU(torch.autograd.Function):
    """The same gradient as autograd's, from the output, which the next layer keeps anyway.

    Eagerly that saves a pass over memory. Compiled, it saves masks that a CPU is slow to read.
    """

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        output = _crelu(x)
        context.save_for_backward(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        masked = torch.ops.aten.threshold_backward(gradient, context.saved_tensors[0], 0)
        positive, negative = masked.chunk(2, dim=1)
        return positive - negative


class CReLU(nn.Module):
    """The positive parts of the channels, then their negative parts (Shang et al., 2016)."""

    def forward(self, x: Tensor) -> Tensor:
        return _LeanCReLU.apply(x) if x.requires_grad else _crelu(x)


class SpatialMaximum(nn.Module):
    """The largest value of each map."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax(dim=(2, 3))

"""The modules that the built-in networks are made of."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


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
            return self.head(widened(features))


def widened(values: Tensor) -> Tensor:
    """In float32, unless they are more precise already."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class _StridedConv2d(nn.Conv2d):
    """Takes no stride across maps that are one value wide, where it would change nothing.

    With that stride, oneDNN's gradient of the weights in bfloat16 is uninitialised memory.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[-1] > 1:
            return super().forward(maps)
        stride, rest = (self.stride[0], 1), (self.dilation, self.groups)
        return functional.conv2d(maps, self.weight, self.bias, stride, self.padding, *rest)


def safe_on_narrow_maps(network: nn.Module) -> nn.Module:
    """The same network, whose strided convolutions now train on small images too."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.stride[1] > 1 and layer.padding_mode == "zeros":
            reach = layer.dilation[1] * (layer.kernel_size[1] - 1)
            if reach and 2 * int(layer.padding[1]) == reach:
                layer.__class__ = _StridedConv2d
    return network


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
        # In bfloat16, the compiler's own backward pass is the faster one.
        compiled_in_bfloat16 = torch.compiler.is_compiling() and x.dtype == torch.bfloat16
        return _LeanCReLU.apply(x) if x.requires_grad and not compiled_in_bfloat16 else _crelu(x)


class SpatialMaximum(nn.Module):
    """The largest value of each map."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax(dim=(2, 3))


class Whitening(nn.Module):
    """Each 2×2 patch as 12 nearly uncorrelated values of unit size, and then their negatives.

    The values are sums and differences over rows, columns and colours. In photographs those are
    close to the patches' principal components, so nothing has to be fitted.
    """

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        pair = torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5
        colours = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        basis = torch.einsum("ac,by,dx->abdcyx", colours, pair, pair).reshape(12, 3, 2, 2)
        filters = basis / torch.tensor(_TYPICAL_SIZES).view(12, 1, 1, 1)
        self.register_buffer("filters", torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(images, self.filters)


# Of those values in small photographs: brightness and two colour contrasts, each as the sum, the
# two edges and the diagonal. The smallest are raised, or compression noise would be amplified.
_TYPICAL_SIZES = (1.6, 0.3, 0.3, 0.12, 0.45, 0.07, 0.07, 0.05, 0.23, 0.05, 0.05, 0.05)

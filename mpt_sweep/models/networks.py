"""The built-in networks, and the user's. All map N×3×H×W images in [-1, 1] to logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.errors import UserError
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component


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
    return torch.cat([x, -x], dim=1).relu_()


class _LeanCReLU(torch.autograd.Function):
    """The same gradient as autograd's, with one pass over memory fewer."""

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
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.cat([x, -x], dim=1).relu()  # in place, it would compile to an extra copy
        return _LeanCReLU.apply(x) if self.training else _crelu(x)


class SpatialMaximum(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax(dim=(2, 3))


def crelu(classes: int, depth: int, width: int, init: str) -> Classifier:
    """Unpadded 3×3 convolutions with CReLU between them; the paper has depth 12 and width 64."""
    inputs = [3] + [2 * width] * (depth - 1)
    outputs = [width] * (depth - 1) + [classes]
    layers = [nn.Conv2d(*channels, 3) for channels in zip(inputs, outputs, strict=True)]
    if init == "he":
        for index, layer in enumerate(layers):
            variance = (2 if index else 1) / (9 * layer.in_channels)
            scale = 0.1 if index == depth - 1 else 1
            nn.init.normal_(layer.weight, std=scale * math.sqrt(variance))
            nn.init.zeros_(layer.get_parameter("bias"))
    backbone = nn.Sequential(*(module for layer in layers[:-1] for module in (layer, CReLU())))
    return Classifier(backbone, nn.Sequential(layers[-1], SpatialMaximum()))


def resnet18(classes: int) -> Classifier:
    """torchvision's, with the usual stem for small images: 3×3, stride 1, no pooling."""
    from torchvision import models

    network = models.resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out")
    head, network.fc, network.maxpool = network.fc, nn.Identity(), nn.Identity()
    return Classifier(network, head)


def wrn40(classes: int, width: int) -> Classifier:
    """pytorch-ood's WideResNet-40 without dropout, pooled so that it takes any image size."""
    from pytorch_ood.model import WideResNet

    wide = WideResNet(classes, depth=40, widen_factor=width, drop_rate=0)
    stages = (wide.conv1, wide.block1, wide.block2, wide.block3, wide.bn1, wide.relu)
    return Classifier(nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten()), wide.fc)


_BUILTIN: dict[str, Callable[..., Classifier]] = {
    "crelu": crelu,
    "resnet18": resnet18,
    "wrn40": wrn40,
}


def build_model(
    model: Component,
    classes: int,
    seed: int,
    size: Sequence[int],
    factory: Callable[..., Any] | None = None,
) -> nn.Module:
    """Initialised on the CPU, so that a seed gives the same start on every device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(streams.torch_seed("init", seed))
        if model.target is None:
            network = _BUILTIN[model.name](classes, **model.options)
            return network.to(memory_format=torch.channels_last)
        factory = factory or targets.resolve(model.target)
        given = {"num_classes": classes} if targets.accepts(factory, "num_classes") else {}
        network = factory(**given | model.options)
        if not isinstance(network, nn.Module):
            raise UserError(f"{model.target} gave a {type(network).__name__}, not an nn.Module")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            with torch.no_grad():
                network.eval()(torch.zeros(2, 3, *size))
        return network


def layout(model: Component) -> torch.memory_format:
    """A user's model may call .view(), which fails on channels-last tensors."""
    return torch.channels_last if model.target is None else torch.contiguous_format

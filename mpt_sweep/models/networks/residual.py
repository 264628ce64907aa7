"""Residual networks with batch norm, from torchvision and pytorch-ood."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mpt_sweep.models.entry import Head, NetworkWithHead
from mpt_sweep.specs.base import Integer, Real
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import nn

    from mpt_sweep.models.layers import Classifier


PerChannel = Real | list[Real]


class _Residual(NetworkWithHead):
    # What a run of format 1 has. The files in conf/model choose the other head.
    head: Head = "linear"
    input_mean: PerChannel | None = None
    input_std: PerChannel | None = None

    def build(self, classes: int, size: tuple[int, int]) -> "Classifier":
        from mpt_sweep.models.input_scale import rescale_inputs

        network = super().build(classes, size)
        rescale_inputs(network, self.input_mean, self.input_std)
        return network


class ResNet18(_Residual):
    """torchvision's, with the usual stem for small images: 3×3, stride 1, no pooling."""

    name = "resnet18"

    def parts(self, classes: int, size: tuple[int, int]) -> tuple["nn.Module", "nn.Linear"]:
        from torch import nn
        from torchvision import models

        network = models.resnet18(num_classes=classes)
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out")
        head, network.fc, network.maxpool = network.fc, nn.Identity(), nn.Identity()
        return network, head

    def own_name(self, name: str) -> str:
        return name.replace("fc", "head") if name.startswith("fc.") else f"backbone.{name}"

    def forward_flops(self, images: ImageSet) -> float:
        return 1.11e9 * images.height * images.width / 32**2

    def activations(self, images: ImageSet) -> float:
        return 1500 * images.height * images.width


class WideResNet40(_Residual):
    """pytorch-ood's WideResNet-40 without dropout, pooled so that it takes any image size."""

    name = "wrn40"
    always_hashed = ("width",)

    width: Annotated[Integer, Field(ge=1, le=32)] = 2

    def parts(self, classes: int, size: tuple[int, int]) -> tuple["nn.Module", "nn.Linear"]:
        from pytorch_ood.model import WideResNet
        from torch import nn

        wide = WideResNet(classes, depth=40, widen_factor=self.width, drop_rate=0)
        stages = (wide.conv1, wide.block1, wide.block2, wide.block3, wide.bn1, wide.relu)
        return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten()), wide.fc

    def own_name(self, name: str) -> str:
        stages = ("conv1", "block1", "block2", "block3", "bn1")
        places = {stage: f"backbone.{at}" for at, stage in enumerate(stages)} | {"fc": "head"}
        stage, dot, rest = name.partition(".")
        return places.get(stage, stage) + dot + rest

    def forward_flops(self, images: ImageSet) -> float:
        return 1.64e8 * self.width**2 * images.height * images.width / 32**2

    def activations(self, images: ImageSet) -> float:
        # Twelve layers at each of 16, 8 and 4 values a pixel, before and after batch norm.
        return 750 * self.width * images.height * images.width

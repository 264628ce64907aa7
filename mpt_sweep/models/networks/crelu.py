"""The paper's network."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.models import recipes
from mpt_sweep.models.entry import Head, Network
from mpt_sweep.specs.base import Integer
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from mpt_sweep.models.layers import Classifier


class CReLUNetwork(Network):
    """Unpadded 3×3 convolutions with CReLU between them. A logit is the maximum of its last map.

    With a `head`, the last convolution gives 2 × `width` maps, whose maxima are its features.
    """

    name = "crelu"
    always_hashed = ("depth", "width", "init")

    depth: Annotated[Integer, Field(ge=2, le=200)] = 12
    width: Annotated[Integer, Field(ge=1, le=2048)] = 64
    init: Literal["default", "he"] = "default"
    head: Head | None = None

    def _channels(self, classes: int) -> list[tuple[int, int]]:
        """Into and out of each convolution."""
        middle = [(2 * self.width, self.width)] * (self.depth - 2)
        return [
            (3, self.width),
            *middle,
            (2 * self.width, 2 * self.width if self.head else classes),
        ]

    def build(self, classes: int, size: tuple[int, int]) -> "Classifier":
        from torch import nn

        from mpt_sweep.models.heads import with_head
        from mpt_sweep.models.layers import Classifier, CReLU, SpatialMaximum

        layers = [nn.Conv2d(*channels, 3) for channels in self._channels(classes)]
        if self.init == "he":
            for index, layer in enumerate(layers):
                variance = (2 if index else 1) / (9 * layer.in_channels)
                scale = 0.1 if layer is layers[-1] and not self.head else 1
                nn.init.normal_(layer.weight, std=scale * math.sqrt(variance))
                nn.init.zeros_(layer.get_parameter("bias"))
        backbone = nn.Sequential(*(module for layer in layers[:-1] for module in (layer, CReLU())))
        maxima = nn.Sequential(layers[-1], SpatialMaximum())
        if self.head is None:
            return Classifier(backbone, maxima)
        return with_head(backbone + maxima, nn.Linear(2 * self.width, classes), self.head)

    def recipe(self, train: ImageSet, optimizer: str | None) -> recipes.Recipe:
        return recipes.PAPER

    def _outputs(self, images: ImageSet) -> list[tuple[int, int]]:
        """For each convolution, its input channels and how many values it puts out."""
        return [
            (into, out * (images.height - 2 * layer) * (images.width - 2 * layer))
            for layer, (into, out) in enumerate(self._channels(images.classes), 1)
        ]

    def forward_flops(self, images: ImageSet) -> float:
        return sum(18 * into * values for into, values in self._outputs(images))

    def activations(self, images: ImageSet) -> float:
        return sum(3 * values for _, values in self._outputs(images))

    def check_fits(self, images: ImageSet) -> None:
        side = min(images.height, images.width)
        if side <= 2 * self.depth:
            raise UserError(
                f"{images.name} images are {images.height}×{images.width}, too small for "
                f"model.depth={self.depth}, which needs {2 * self.depth + 1} pixels a side; "
                f"the deepest network that fits has {(side - 1) // 2} layers"
            )

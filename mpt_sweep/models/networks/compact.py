"""A small batch-norm network that learns CIFAR-10 in minutes."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.models import recipes
from mpt_sweep.models.entry import NetworkWithHead
from mpt_sweep.specs.base import Integer
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import nn

_STEM = 24


class Compact(NetworkWithHead):
    """A fixed whitening layer, then three stages of two convolutions with pooling between them.

    Its shape follows airbench (Jordan, 2024), whose whitening is fitted to the data.
    """

    name = "compact"
    always_hashed = ("width", "head")

    width: Annotated[Integer, Field(ge=1, le=1024)] = 64

    def _stages(self) -> list[tuple[int, int]]:
        """The channels into and out of each."""
        widths = [self.width, 2 * self.width, 4 * self.width]
        return list(zip([_STEM, *widths], widths, strict=False))

    def parts(self, classes: int, size: tuple[int, int]) -> tuple["nn.Module", "nn.Linear"]:
        from torch import nn

        from mpt_sweep.models.layers import Whitening
        from mpt_sweep.models.pooling import Halve

        def convolution(into: int, out: int) -> nn.Conv2d:
            layer = nn.Conv2d(into, out, 3, padding=1, bias=False)
            # Starting as the identity, a deep stack learns from its first steps.
            nn.init.dirac_(layer.weight[:into])
            return layer

        layers: list[nn.Module] = [Whitening(), nn.GELU()]
        for into, out in self._stages():
            layers += [convolution(into, out), Halve(), nn.BatchNorm2d(out), nn.GELU()]
            layers += [convolution(out, out), nn.BatchNorm2d(out), nn.GELU()]
        # Not amax, whose compiled gradient is NaN in bfloat16.
        layers += [nn.AdaptiveMaxPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers), nn.Linear(4 * self.width, classes)

    def recipe(self, train: ImageSet, optimizer: str | None) -> recipes.Recipe:
        return recipes.quick(train, optimizer)

    def _outputs(self, images: ImageSet) -> list[tuple[int, int]]:
        """For each convolution, the values that it reads for one output, and its outputs."""
        height, width = images.height - 1, images.width - 1
        found = [(12, _STEM * height * width)]
        for into, out in self._stages():
            found.append((9 * into, out * height * width))
            if min(height, width) >= 4:
                height, width = height // 2, width // 2
            found.append((9 * out, out * height * width))
        return found

    def forward_flops(self, images: ImageSet) -> float:
        return sum(2 * reads * values for reads, values in self._outputs(images))

    def activations(self, images: ImageSet) -> float:
        return sum(3 * values for _, values in self._outputs(images))

    def check_fits(self, images: ImageSet) -> None:
        if min(images.size) < 2:
            raise UserError(f"compact needs 2 pixels a side, which {images.name} images lack")

"""Accuracy under projected gradient descent on the input (Madry et al., 2018)."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from mpt_sweep.evaluation.measurement_entry import MeasurementEntry
from mpt_sweep.specs.base import Integer

if TYPE_CHECKING:
    from torch import nn

    from mpt_sweep.evaluation.inputs import Sets


def _share(text: object) -> float:
    above, _, below = str(text).partition("/")
    return float(above) / float(below or 1)


def _one_spelling(value: Any) -> float | str:
    """Whole grey levels are written as 8/255, however they were given, and the rest as numbers."""
    try:
        share = _share(value)
    except (ValueError, ZeroDivisionError):
        share = -1
    if not 0 <= share < 1:
        raise ValueError("must be a share of the range from black to white, such as 8/255 or 0.03")
    levels = round(255 * share)
    return f"{levels}/255" if abs(255 * share - levels) < 1e-6 else share


Share = Annotated[float | str, BeforeValidator(_one_spelling)]


class Pgd(MeasurementEntry):
    """The share of test images that stay right while each pixel value may move by up to `eps`.

    `eps` and `step_size` are shares of the range from black to white. Without a `step_size`, all
    the steps together go 2.5 `eps`. With `images`, a fixed sample of that many is attacked.
    """

    name = "pgd"
    always_hashed = ("eps", "steps", "step_size", "images")

    eps: Share = "8/255"
    steps: Annotated[Integer, Field(ge=1, le=10_000)] = 20
    step_size: Share | None = None
    images: Annotated[Integer, Field(ge=1)] | None = None

    def measure(self, model: "nn.Module", sets: "Sets") -> float:
        from mpt_sweep.evaluation.attack import Attack

        eps = _share(self.eps)
        step = 2.5 * eps / self.steps if self.step_size is None else _share(self.step_size)
        # Inputs run from -1 to 1.
        return Attack(model, 2 * eps, 2 * step, self.steps).accuracy(sets.test, self.images)

    def forward_passes(self, test_images: int) -> float:
        # A step's backward pass needs no gradient of the weights, so it costs one forward pass.
        return min(self.images or test_images, test_images) * (2 * self.steps + 2)

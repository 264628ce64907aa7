"""What a built-in measurement says of itself, and how any chosen measurement is built."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component, Entry
from mpt_sweep.specs.measurements import ChosenMeasurement, Scale, Values

if TYPE_CHECKING:
    from torch import nn

    from mpt_sweep.evaluation.inputs import Sets


class MeasurementEntry(Entry):
    """A built-in choice of `measurement=`. It looks only at the network and the test images."""

    kind = "measurement"
    package = "mpt_sweep.evaluation.measurements"
    scale: ClassVar[Scale] = Scale()

    def measure(self, model: "nn.Module", sets: "Sets") -> float | Values:
        """One figure, or the named parts of a mean, as a user's measurement gives them."""
        raise NotImplementedError

    def forward_passes(self, test_images: int) -> float:
        """At most how many images' forward passes it costs as much as."""
        raise NotImplementedError

    def component(self) -> ChosenMeasurement:
        return ChosenMeasurement(**dict(super().component()), **vars(self.scale))


def build_measurement(spec: Component) -> Callable[["nn.Module", "Sets"], Any]:
    """A measurement with its options bound. Fails now if it could not be called."""
    if spec.target is None:
        return MeasurementEntry.of(spec).measure
    measure: Any = targets.resolve(spec.target)
    options = spec.options
    if inspect.isclass(measure):
        measure, options = measure(**options), {}
    targets.signature(measure).bind(None, None, **options)
    return lambda model, sets: measure(model, sets, **options)

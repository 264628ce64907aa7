"""What a built-in detector says of itself, for planning, and how any detector is built."""

from typing import TYPE_CHECKING, ClassVar, Self

from mpt_sweep.specs.components import Component, Entry, Quantity
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpt_sweep.evaluation.detector import Detector


class DetectorEntry(Entry):
    """A built-in OOD score beyond the three that every run gets."""

    kind = "detector"
    package = "mpt_sweep.evaluation.detectors"
    # What `Detector.with_quantities` gives, such as `(Quantity(name="saved"),)`. Their means become
    # figures, which `specs.measurements.DetectorQuantities` names.
    quantities: ClassVar[tuple[Quantity, ...]] = ()

    def component(self) -> Component:
        return super().component().but(quantities=self.quantities)

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        """A detector for this model, not yet fitted. `sample` is a few of its images."""
        raise NotImplementedError

    def suited_to(self, loss: Component) -> Self:
        """Itself, with any option that is `auto` settled for a run under this loss."""
        return self

    def check_fits(self, train: ImageSet) -> None:
        """Refuse a training set that the detector cannot be fitted on."""

    def check_network(self, model: Component) -> None:
        """Refuse a network that lacks what the detector reads."""

    @property
    def needs_images(self) -> bool:
        """Whether it needs more of an image than its features and logits."""
        return False

    @property
    def needs_trying_out(self) -> bool:
        """Whether only building it on the network shows that its options are possible."""
        return False


def build_detector(
    spec: Component, model: "nn.Module", sample: "Tensor", classes: int
) -> "Detector":
    """A built-in detector, or the pytorch-ood one that a `_target_` names."""
    if spec.target is None:
        return DetectorEntry.of(spec).build(model, sample)
    from mpt_sweep.evaluation.library_detector import LibraryDetector  # seconds to import

    return LibraryDetector(spec, model, sample, classes)

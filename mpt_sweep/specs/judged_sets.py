"""Sets that a run is judged on, where an `ImageSet` does not say enough."""

from typing import Literal

from mpt_sweep.specs.base import Line, Spec
from mpt_sweep.specs.catalogue import published_splits
from mpt_sweep.specs.runs import ImageSet

# CIFAR-10-C has these four beside the fifteen over which published means are taken.
_EXTRA_CORRUPTIONS = ("gaussian_blur", "saturate", "spatter", "speckle_noise")


class OodTestSplit(ImageSet):
    """An OOD set of which only the test images were asked for."""

    only: Literal["test"]

    @property
    def subset_of(self) -> int | None:
        whole = published_splits(self.name).get(self.only)
        return None if whole == self.count else whole


OodSet = OodTestSplit | ImageSet


class ShiftedSet(Spec):
    """Further images of the training classes, on which accuracy is measured."""

    name: Line
    # One, of the same name, or one for each corruption, named as in CIFAR-10-C/fog.
    parts: tuple[ImageSet, ...]
    # Each part is this many equal blocks of images, from the mildest on.
    severities: int = 1

    @property
    def averaged(self) -> tuple[ImageSet, ...]:
        """The parts that count in the set's accuracy."""
        usual = (p for p in self.parts if p.name.rpartition("/")[2] not in _EXTRA_CORRUPTIONS)
        return tuple(usual) or self.parts

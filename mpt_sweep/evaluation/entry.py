"""What a built-in detector says of itself, for planning, and how it is built."""

from collections.abc import Callable
from typing import Any

from mpt_sweep.specs.components import Entry
from mpt_sweep.specs.runs import ImageSet


class DetectorEntry(Entry):
    """A built-in OOD score beyond the three that every run gets."""

    kind = "detector"
    package = "mpt_sweep.evaluation.detectors"

    def constructor(self) -> Callable[..., Any]:
        """A pytorch-ood detector's class. It gets the options, and the model's parts by name."""
        raise NotImplementedError

    def check_fits(self, train: ImageSet) -> None:
        """Refuse a training set that the detector cannot be fitted on."""

    @property
    def needs_trying_out(self) -> bool:
        """Whether only building it on the network shows that its options are possible."""
        return False

"""What a built-in network says of itself, for planning, and how it is built."""

from typing import TYPE_CHECKING

from mpt_sweep.specs.components import Entry
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from mpt_sweep.models.layers import Classifier


class Network(Entry):
    """A built-in network."""

    kind = "model"
    package = "mpt_sweep.models.networks"

    def build(self, classes: int) -> "Classifier":
        """A new network, initialised from torch's global generator."""
        raise NotImplementedError

    def forward_flops(self, images: ImageSet) -> float:
        """The arithmetic of a forward pass over one of these images."""
        raise NotImplementedError

    def activations(self, images: ImageSet) -> float:
        """About how many values a training step keeps for one of these images."""
        raise NotImplementedError

    def check_fits(self, images: ImageSet) -> None:
        """Refuse images that the network cannot take."""

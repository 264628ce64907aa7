"""What built-in methods and priors say of themselves, for planning, and how they are built."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from mpt_sweep.specs.components import Entry
from mpt_sweep.specs.runs import ImageSet, Run

if TYPE_CHECKING:
    from torch import Tensor

    from mpt_sweep.training.build import PriorSetting
    from mpt_sweep.training.method import Method


class MethodEntry(Entry):
    """A built-in method, which `loss=` chooses."""

    kind = "loss"
    package = "mpt_sweep.training.methods"
    takes_alpha: ClassVar[bool] = False
    uses_prior: ClassVar[bool] = False
    # Whether it has no meaning without prior images.
    needs_prior: ClassVar[bool] = False
    # What `prior=auto` stands for.
    usual_prior: ClassVar[str] = "uniform"

    def build(self, alpha: float) -> "Method":
        """The method for one run."""
        raise NotImplementedError


class PriorEntry(Entry):
    """A built-in source of the images that a method sets against the real ones."""

    kind = "prior"
    package = "mpt_sweep.training.priors"

    def build(self, setting: "PriorSetting") -> Callable[["Tensor"], "Tensor"]:
        """A function from a blank batch to prior images. If it has state, it is an nn.Module."""
        raise NotImplementedError

    def passes(self) -> float:
        """The forward passes of the network that making one image costs."""
        return 0

    def state_bytes(self, train: ImageSet) -> int:
        """The memory that it keeps on the device."""
        return 0

    def check_fits(self, run: Run) -> None:
        """Refuse a run that it cannot serve."""

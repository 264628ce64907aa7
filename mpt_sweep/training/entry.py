"""What built-in methods and priors say of themselves, for planning, and how they are built."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from mpt_sweep.specs.components import Entry

if TYPE_CHECKING:
    from torch import Tensor

    from mpt_sweep.training.method import Method


class MethodEntry(Entry):
    """A built-in method, which `loss=` chooses."""

    kind = "loss"
    package = "mpt_sweep.training.methods"
    takes_alpha: ClassVar[bool] = False
    uses_prior: ClassVar[bool] = False

    def build(self, alpha: float) -> "Method":
        """The method for one run."""
        raise NotImplementedError


class PriorEntry(Entry):
    """A built-in source of the images that a method sets against the real ones."""

    kind = "prior"
    package = "mpt_sweep.training.priors"

    def build(self) -> Callable[..., "Tensor"]:
        """A function from a blank batch to prior images, which may name `generator` and `model`."""
        raise NotImplementedError

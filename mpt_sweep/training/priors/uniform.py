"""The paper's prior."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from mpt_sweep.training.entry import PriorEntry

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Uniform(PriorEntry):
    """Fresh images whose every value is drawn uniformly from [-1, 1]."""

    name = "uniform"

    def build(self) -> Callable[..., "Tensor"]:
        def draw(blank: "Tensor", generator: "Generator") -> "Tensor":
            return blank.uniform_(-1, 1, generator=generator)

        return draw

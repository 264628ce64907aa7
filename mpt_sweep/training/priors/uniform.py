"""The paper's prior."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from mpt_sweep.training.entry import PriorEntry

if TYPE_CHECKING:
    from torch import Tensor

    from mpt_sweep.training.build import PriorSetting


class Uniform(PriorEntry):
    """Fresh images whose every value is drawn uniformly from [-1, 1]."""

    name = "uniform"

    def build(self, setting: "PriorSetting") -> Callable[["Tensor"], "Tensor"]:
        return lambda blank: blank.uniform_(-1, 1, generator=setting.generator)

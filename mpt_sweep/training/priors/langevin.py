"""The network's own samples as the prior."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.specs.base import Integer, Real
from mpt_sweep.specs.runs import ImageSet, Run
from mpt_sweep.training.entry import PriorEntry

if TYPE_CHECKING:
    from torch import Tensor

    from mpt_sweep.training.build import PriorSetting

_MOST_BYTES = 8 * 10**9


class Langevin(PriorEntry):
    """Lasting chains that climb the density exp LSE(αf). The defaults are JEM's."""

    name = "langevin"
    always_hashed = ("steps", "step_size", "noise", "chains", "restart")

    steps: Annotated[Integer, Field(ge=1, le=10_000)] = 20
    step_size: Annotated[Real, Field(gt=0)] = 1
    noise: Annotated[Real, Field(ge=0)] = 0.01
    chains: Annotated[Integer, Field(ge=1)] = 10_000
    # The chance that a chain starts again from uniform noise when it is drawn.
    restart: Annotated[Real, Field(ge=0, le=1)] = 0.05

    def build(self, setting: "PriorSetting") -> Callable[["Tensor"], "Tensor"]:
        from mpt_sweep.training.chains import Chains

        return Chains(setting, **dict(self))

    def passes(self) -> float:
        return 2 * self.steps  # a gradient by the image costs about as much as the way there

    def state_bytes(self, train: ImageSet) -> int:
        return 4 * self.chains * 3 * train.height * train.width

    def check_fits(self, run: Run) -> None:
        needed = run.settings.prior_count(min(run.settings.batch_size, run.train.count))
        if self.chains < needed:
            raise UserError(f"prior.chains={self.chains}, but each step draws {needed} of them")
        if (size := self.state_bytes(run.train)) > _MOST_BYTES:
            raise UserError(
                f"prior.chains={self.chains} would take {size / 1e9:.0f} GB at "
                f"{run.train.height}×{run.train.width}, in memory and in each checkpoint; the most "
                f"at this size is {_MOST_BYTES * self.chains // size}"
            )

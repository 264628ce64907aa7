"""The methods that are one function of the logits. `mpt_sweep.losses` has their formulas."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from mpt_sweep.specs.base import Real
from mpt_sweep.training.entry import MethodEntry

if TYPE_CHECKING:
    from mpt_sweep.training.method import Method


class _OnLogits(MethodEntry):
    def build(self, alpha: float) -> "Method":
        from mpt_sweep import losses
        from mpt_sweep.training.method import LossOnLogits

        options = dict(self) | ({"alpha": alpha} if self.takes_alpha else {})
        return LossOnLogits(partial(getattr(losses, self.name), **options), self.uses_prior)


class CrossEntropy(_OnLogits):
    """The usual loss, and the baseline for all the others."""

    name = "cross_entropy"


class ConditionalCrossEntropy(_OnLogits):
    """The cross entropy of αf, divided by α."""

    name = "conditional_ce"
    takes_alpha = True


class _Joint(_OnLogits):
    takes_alpha = True
    uses_prior = True

    def build(self, alpha: float) -> "Method":
        from mpt_sweep import losses
        from mpt_sweep.training.sampled_prior import JointLoss

        return JointLoss(getattr(losses, self.name), alpha)


class JointCrossEntropy(_Joint):
    """The paper's Eq. 17."""

    name = "joint_ce"


class JointIntersection(_Joint):
    """The paper's Eq. 16."""

    name = "joint_intersection"


class LabelSmoothing(_OnLogits):
    """Cross entropy against labels that spread `smoothing` evenly over all classes."""

    name = "label_smoothing"
    always_hashed = ("smoothing",)

    smoothing: Annotated[Real, Field(ge=0, lt=1)] = 0.1


class LogitNorm(_OnLogits):
    """Cross entropy of logits scaled to length 1 / `temperature`."""

    name = "logit_norm"
    always_hashed = ("temperature",)

    temperature: Annotated[Real, Field(gt=0)] = 0.04


class _AgainstPrior(_OnLogits):
    uses_prior = True
    needs_prior = True


class OutlierExposure(_AgainstPrior):
    """Cross entropy, with the prior images' probabilities pushed towards being all alike."""

    name = "outlier_exposure"
    always_hashed = ("weight",)

    weight: Annotated[Real, Field(gt=0)] = 0.5


class EnergyMargin(_AgainstPrior):
    """Cross entropy, with real energies pushed below one margin and the prior's above another."""

    name = "energy_margin"
    always_hashed = ("weight", "margin_in", "margin_out")

    weight: Annotated[Real, Field(gt=0)] = 0.1
    margin_in: Real = -23
    margin_out: Real = -5

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.margin_in > self.margin_out:
            raise ValueError("margin_in must not exceed margin_out: real images have less energy")
        return self


class JointEnergyModel(_AgainstPrior):
    """JEM: cross entropy, with the likelihood of the images under the density exp LSE(f)."""

    name = "jem"
    usual_prior = "langevin"

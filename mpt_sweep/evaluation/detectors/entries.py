"""The options of the built-in detectors."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.models.entry import GODIN_HEADS, Network
from mpt_sweep.specs.base import Integer, Real
from mpt_sweep.specs.components import JOINT_LOSSES, Component, Quantity
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpt_sweep.evaluation.detector import Detector

NEEDS_EXITS = "detector=mood needs a network with several exits: choose model=msdnet"
NEEDS_DECOMPOSED_HEAD = "detector=godin needs a network that is trained with model.head=godin"


class Odin(DetectorEntry):
    """The largest probability at a high temperature, after a step on the input that raises it."""

    name = "odin"
    always_hashed = ("temperature", "eps")

    temperature: Annotated[Real, Field(gt=0)] = 1000
    eps: Annotated[Real, Field(ge=0)] = 0.0028

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import detector

        return detector.Odin(model, self.temperature, self.eps)

    @property
    def needs_images(self) -> bool:
        return True


class Mahalanobis(DetectorEntry):
    """The distance of the features to the nearest class mean, under a shared covariance."""

    name = "mahalanobis"

    eps: Annotated[Real, Field(ge=0)] = 0

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import detector

        return detector.Mahalanobis(model, sample, self.eps)

    @property
    def needs_images(self) -> bool:
        return self.eps > 0


class NearestNeighbours(DetectorEntry):
    """The distance of the unit-length features to the k-th nearest training image's."""

    name = "knn"
    always_hashed = ("k",)

    k: Annotated[Integer, Field(ge=1)] = 50

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import detector

        return detector.NearestNeighbours(model, sample, self.k)

    def check_fits(self, train: ImageSet) -> None:
        if self.k > train.count:
            raise UserError(f"detector.k={self.k} exceeds the size of {train}")


class VirtualLogit(DetectorEntry):
    """Energy, less the features' length outside their `d` principal dimensions (ViM)."""

    name = "vim"
    always_hashed = ("d",)

    d: Annotated[Integer, Field(ge=1)] | None = None

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import detector

        return detector.VirtualLogit(model, sample, self.d)

    @property
    def needs_trying_out(self) -> bool:
        return self.d is not None


class Rectified(DetectorEntry):
    """Energy, with the features clipped at a percentile of the training set's (ReAct)."""

    name = "react"
    always_hashed = ("percentile",)

    percentile: Annotated[Real, Field(gt=0, le=1)] = 0.9

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import detector

        return detector.Rectified(model, sample, self.percentile)


class GeneralizedOdin(DetectorEntry):
    """The largest numerator of a `godin` head, after a step on the input that raises it."""

    name = "godin"

    eps: Annotated[Real, Field(ge=0)] | None = None

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import generalized_odin

        return generalized_odin.GeneralizedOdin(model, sample, self.eps)

    def check_network(self, model: Component) -> None:
        if model.options.get("head") not in GODIN_HEADS:
            raise UserError(NEEDS_DECOMPOSED_HEAD)

    @property
    def needs_images(self) -> bool:
        return self.eps != 0


class Mood(DetectorEntry):
    """The energy at an exit that is chosen by the image's size as a PNG, less its usual value."""

    name = "mood"
    quantities = (
        Quantity(name="saved"),
        Quantity(name="operations", higher_is_better=False),
        Quantity(name="accuracy", if_diverged=0, needs_labels=True),
    )

    band: Annotated[Integer, Field(ge=1)] | None = None
    score: Literal["auto", "energy", "max_energy"] = "energy"

    def suited_to(self, loss: Component) -> Self:
        """A joint loss trains the largest logit, and leaves the energy a poor score."""
        usual = "max_energy" if loss.name in JOINT_LOSSES else "energy"
        return self.but(score=usual) if self.score == "auto" else self

    def build(self, model: "nn.Module", sample: "Tensor") -> "Detector":
        from mpt_sweep.evaluation import mood

        return mood.Mood(model, self.band, self.score)

    def check_network(self, model: Component) -> None:
        if model.target or not Network.of(model).has_exits:
            raise UserError(f"{NEEDS_EXITS} in place of {model.name}")

    @property
    def needs_images(self) -> bool:
        return True

"""pytorch-ood's detectors that have a name here."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.specs.base import Integer, Real
from mpt_sweep.specs.runs import ImageSet


class _FromLibrary(DetectorEntry):
    class_name: ClassVar[str]

    def constructor(self) -> Callable[..., Any]:
        from pytorch_ood import detector

        return getattr(detector, self.class_name)


class Odin(_FromLibrary):
    """The largest probability at a high temperature, after a step on the input that raises it."""

    name, class_name = "odin", "ODIN"
    always_hashed = ("temperature", "eps")

    temperature: Annotated[Real, Field(gt=0)] = 1000
    eps: Annotated[Real, Field(ge=0)] = 0.0028


class Mahalanobis(_FromLibrary):
    """The distance of the features to the nearest class mean, under a shared covariance."""

    name, class_name = "mahalanobis", "Mahalanobis"


class NearestNeighbours(_FromLibrary):
    """The distance of the unit-length features to the k-th nearest training image's."""

    name, class_name = "knn", "KNN"
    always_hashed = ("k",)

    k: Annotated[Integer, Field(ge=1)] = 50

    def check_fits(self, train: ImageSet) -> None:
        if self.k > train.count:
            raise UserError(f"detector.k={self.k} exceeds the size of {train}")


class VirtualLogit(_FromLibrary):
    """Energy, less the features' length outside their `d` principal dimensions (ViM)."""

    name, class_name = "vim", "ViM"
    always_hashed = ("d",)

    d: Annotated[Integer, Field(ge=1)] | None = None

    @property
    def needs_trying_out(self) -> bool:
        return self.d is not None


class Rectified(_FromLibrary):
    """Energy, with the features clipped at a percentile of the training set's (ReAct)."""

    name, class_name = "react", "ReAct"
    always_hashed = ("percentile",)

    percentile: Annotated[Real, Field(gt=0, le=1)] = 0.9

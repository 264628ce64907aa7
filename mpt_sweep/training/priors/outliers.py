"""Real images as the prior."""

from typing import Annotated

from pydantic import Field

from mpt_sweep.specs.base import Line
from mpt_sweep.specs.runs import OUTLIER_PRIOR
from mpt_sweep.training.entry import PriorEntry


class Outliers(PriorEntry):
    """Images of another set. They come with the training set, and `Batches` draws them."""

    name = OUTLIER_PRIOR

    # As typed, a name or a path. Once the set is prepared, its name.
    images: Line
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""

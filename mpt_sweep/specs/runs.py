"""A run: all that decides a set of weights."""

import math
import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mpt_sweep.specs.base import Integer, Line, Real, Spec, digest
from mpt_sweep.specs.catalogue import official_count
from mpt_sweep.specs.components import Component

OodFit = Literal["resize", "pad", "keep"]
Split = Literal["train", "validation", "test", "ood"]

AXES = ("dataset", "loss", "alpha", "batch_size", "seed")
DEMO_NOTICE = "digits is the quick demo (8×8 images, a small network), not the paper's experiment."


UNIFORM_PRIOR = Component(name="uniform")
OUTLIER_PRIOR = "set"


def _off_is_zero(value: Any) -> Any:
    return 0 if value is None or value is False else value


class ImageSet(Spec):
    """Prepared images. The fingerprint covers every pixel and label, and names the cache file."""

    name: Line
    split: Split
    count: int
    height: int
    width: int
    classes: int
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]
    # The bits in use in a training set's 16-bit files, by which prediction scales them too.
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    # How many more images a training set had before they were held out for validation.
    held_out: int = 0

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def subset_of(self) -> int | None:
        """The size of the official set, if this one differs from it."""
        whole = official_count(self.name, self.split)
        return None if whole == self.count + self.held_out else whole

    def __str__(self) -> str:
        of = f" of {self.subset_of:,}" if self.subset_of else ""
        return f"{self.name} {self.split}: {self.count:,}{of} images"


class StartingWeights(Spec):
    """What `weights=` names. Its fingerprint names its cache file; only fingerprints are hashed."""

    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]
    name: Line
    # The labelled sets and the outliers that it was trained on, as far as its runs say.
    train: tuple[ImageSet, ...] = ()
    outliers: tuple[ImageSet, ...] = ()
    # Whether a run of ours trained it, with a built-in loss and prior.
    loss_is_known: bool = False
    # The fingerprint of a pretrained backbone that it holds unchanged, whose features it can use.
    backbone: str = ""

    def identity(self) -> dict[str, Any]:
        return {
            key: getattr(self, key) for key in ("fingerprint", "backbone") if getattr(self, key)
        }


class Training(Spec):
    """The training settings. One that is added takes the behaviour before it as its default."""

    dataset: Line
    loss: Component
    alpha: Annotated[Real, Field(gt=0, le=1e6)]
    batch_size: Annotated[Integer, Field(ge=1, le=65_536)]
    seed: Annotated[Integer, Field(ge=0, lt=2**63)]
    model: Component
    epochs: Annotated[Integer, Field(ge=0, le=100_000)]
    lr: Annotated[Real, Field(gt=0)]
    momentum: Annotated[Real, Field(ge=0, lt=1)]
    weight_decay: Annotated[Real, Field(ge=0)]
    schedule: Literal["constant", "cosine"]
    crop: Annotated[Integer, Field(ge=0, le=256)]
    flip: bool
    prior_ratio: Annotated[Real, Field(ge=0, le=64)]
    precision: Literal["auto", "bf16", "fp32"]
    optimizer: Literal["sgd", "adamw"] = "sgd"
    # Steps or, below 1, a share of all the steps.
    warmup: Annotated[Real, Field(ge=0), BeforeValidator(_off_is_zero)] = 0
    clip: Annotated[Real, Field(ge=0), BeforeValidator(_off_is_zero)] = 0
    prior: Component = UNIFORM_PRIOR
    # The standard deviation of Gaussian noise on the training images.
    input_noise: Annotated[Real, Field(ge=0, le=10), BeforeValidator(_off_is_zero)] = 0
    weights: StartingWeights | None = None

    @cached_property
    def name(self) -> str:
        words = (self.dataset, self.loss.name, f"a{self.alpha:g}", f"b{self.batch_size}")
        readable = "-".join(re.sub(r"[^A-Za-z0-9_.]+|^\.", "_", word)[:32] for word in words)
        return f"{readable}-s{self.seed}-{digest(self.identity())}"

    def flat(self) -> dict[str, Any]:
        """Under the keys that a user overrides, such as `model.width`."""
        flat = {key: getattr(self, key) for key in type(self).model_fields}
        for kind, part in (("loss", self.loss), ("model", self.model), ("prior", self.prior)):
            flat[kind] = part.name
            flat |= {f"{kind}.{key}": value for key, value in part.details().items()}
        if self.prior.name == OUTLIER_PRIOR:
            flat["prior"] = flat.pop("prior.images")
        flat["weights"] = self.weights.name if self.weights else ""
        return flat | ({"weights.fingerprint": self.weights.fingerprint} if self.weights else {})

    def prior_count(self, real: int) -> int:
        """How many prior images go with this many real ones."""
        # Rounded first, since 0.1 × 30 is a little over 3.
        return math.ceil(round(self.prior_ratio * real, 6))

    @property
    def components(self) -> tuple[Component, ...]:
        return self.model, self.loss, self.prior


def as_text(value: object) -> str:
    """As a user would type it."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


class Run(Spec):
    """One training: its settings and its images, which together give its name."""

    settings: Training
    train: ImageSet
    # The set that `prior=` names, if it names one. The prior's options hold its fingerprint.
    outliers: ImageSet | None = None

    @property
    def image_sets(self) -> tuple[ImageSet, ...]:
        """Those that it trains on."""
        return (self.train, self.outliers) if self.outliers else (self.train,)

    @cached_property
    def name(self) -> str:
        return f"{self.settings.name}-{self.train.fingerprint[:8]}"

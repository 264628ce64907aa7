"""A run is all that decides a set of weights; an evaluation is what to measure with them."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from mpt_sweep.specs.base import Integer, Line, Real, Spec, digest
from mpt_sweep.specs.catalogue import official_count
from mpt_sweep.specs.components import JOINT_LOSSES, LOGIT_SCORES, Component

OodFit = Literal["resize", "pad", "keep"]

AXES = ("dataset", "loss", "alpha", "batch_size", "seed")
TRAIN_KEY = "train"
DEMO_NOTICE = "digits is the quick demo (8×8 images, a small network), not the paper's experiment."


class Training(Spec):
    dataset: Line
    loss: Component
    alpha: Annotated[Real, Field(gt=0, le=1e6)]
    batch_size: Annotated[Integer, Field(ge=1, le=65_536)]
    seed: Annotated[Integer, Field(ge=0, lt=2**63)]
    model: Component
    epochs: Annotated[Integer, Field(ge=1, le=100_000)]
    lr: Annotated[Real, Field(gt=0)]
    momentum: Annotated[Real, Field(ge=0, lt=1)]
    weight_decay: Annotated[Real, Field(ge=0)]
    schedule: Literal["constant", "cosine"]
    crop: Annotated[Integer, Field(ge=0, le=256)]
    flip: bool
    prior_ratio: Annotated[Real, Field(ge=0, le=64)]
    precision: Literal["auto", "bf16", "fp32"]

    @cached_property
    def name(self) -> str:
        words = (self.dataset, self.loss.name, f"a{self.alpha:g}", f"b{self.batch_size}")
        readable = "-".join(re.sub(r"[^A-Za-z0-9_.]+|^\.", "_", word)[:32] for word in words)
        return f"{readable}-s{self.seed}-{digest(self.identity())}"

    def flat(self) -> dict[str, Any]:
        """Under the keys that a user overrides, such as `model.width`."""
        flat = {key: getattr(self, key) for key in type(self).model_fields}
        for kind, part in (("loss", self.loss), ("model", self.model)):
            flat[kind] = part.name
            flat |= {f"{kind}.{key}": value for key, value in part.details().items()}
        return flat

    @property
    def images_per_example(self) -> float:
        """Prior images included; a user's loss is assumed to want them."""
        joint = self.loss.target is not None or self.loss.name in JOINT_LOSSES
        return 1 + self.prior_ratio if joint else 1


def as_text(value: object) -> str:
    """As a user would type it."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def varying_settings(settings: Sequence[Training]) -> list[dict[str, str]]:
    """For each, the grid's axes and any other setting that varies among them."""
    flat = [{key: as_text(value) for key, value in each.flat().items()} for each in settings]
    keys = dict.fromkeys(key for row in flat for key in row)
    shown = [k for k in keys if k in AXES or len({row[k] for row in flat if k in row}) > 1]
    return [{key: row.get(key, "") for key in shown} for row in flat]


class ImageSet(Spec):
    """Prepared images. The fingerprint covers every pixel and label, and names the cache file."""

    name: Line
    split: Literal["train", "test", "ood"]
    count: int
    height: int
    width: int
    classes: int
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def subset_of(self) -> int | None:
        """The size of the official set, if this one differs from it."""
        whole = official_count(self.name, self.split)
        return None if whole == self.count else whole

    def __str__(self) -> str:
        of = f" of {self.subset_of:,}" if self.subset_of else ""
        return f"{self.name} {self.split}: {self.count:,}{of} images"


class Run(Spec):
    settings: Training
    train: ImageSet

    @cached_property
    def name(self) -> str:
        return f"{self.settings.name}-{self.train.fingerprint[:8]}"


class Evaluation(Spec):
    """Each measurement has its own key, so a changed evaluation computes only what is new."""

    test: ImageSet
    ood: tuple[ImageSet, ...]
    ood_fit: OodFit
    noise_levels: tuple[float, ...]
    detectors: tuple[Component, ...] = ()

    @cached_property
    def scores(self) -> tuple[Component, ...]:
        return (*(Component(name=name) for name in LOGIT_SCORES), *self.detectors)

    @cached_property
    def protocol(self) -> str:
        """Evaluations with the same protocol differ in their detectors at most."""
        return digest({k: v for k, v in self.identity().items() if k != "detectors"})

    def accuracy_key(self, noise: float = 0.0) -> str:
        return f"{self.test.fingerprint}/noise={float(noise)}"

    def threshold_key(self, score: Component) -> str:
        return f"{self.test.fingerprint}/{score.key}"

    def ood_key(self, score: Component, images: ImageSet) -> str:
        return f"{self.threshold_key(score)}/{images.fingerprint}"

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(
            [TRAIN_KEY, *map(self.accuracy_key, (0.0, *self.noise_levels))]
            + [self.threshold_key(score) for score in self.scores]
            + [self.ood_key(score, images) for score in self.scores for images in self.ood]
        )


def merge_evaluations(*evaluations: Evaluation) -> tuple[Evaluation, ...]:
    """One evaluation for each protocol, with all its detectors, in order of last mention."""
    merged: dict[str, Evaluation] = {}
    for evaluation in evaluations:
        earlier = merged.pop(evaluation.protocol, evaluation)
        if earlier is not evaluation:
            evaluation = with_detectors(earlier, evaluation.detectors)
        merged[evaluation.protocol] = evaluation
    return tuple(merged.values())


def with_detectors(evaluation: Evaluation, more: tuple[Component, ...]) -> Evaluation:
    detectors = {detector.key: detector for detector in (*evaluation.detectors, *more)}
    if len(detectors) == len(evaluation.detectors):
        return evaluation
    fields = {name: getattr(evaluation, name) for name in Evaluation.model_fields}
    return Evaluation(**fields | {"detectors": tuple(detectors.values())})


class Trial(Spec):
    """A run together with all that is to be measured of it: the unit of work."""

    run: Run
    evaluations: tuple[Evaluation, ...]

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def image_sets(self) -> list[ImageSet]:
        evaluated = (images for each in self.evaluations for images in (each.test, *each.ood))
        return list(dict.fromkeys((self.run.train, *evaluated)))

    @property
    def components(self) -> list[Component]:
        """The model, the loss and then the detectors."""
        detectors = {d.key: d for each in self.evaluations for d in each.detectors}
        return [self.run.settings.model, self.run.settings.loss, *detectors.values()]

    @property
    def keys(self) -> frozenset[str]:
        first, *others = (each.keys for each in self.evaluations)
        return first.union(*others) if others else first

"""What is measured of a run: each measurement's keys, its figures and how they count."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, TypeVar

from pydantic import ConfigDict, field_validator

from mpt_sweep.specs.base import Spec, digest
from mpt_sweep.specs.components import LOGIT_SCORES, Component
from mpt_sweep.specs.runs import ImageSet, OodFit, Run, Training, as_text

TRAIN_KEY = "train"

Values = dict[str, float]
# The name that a component's figures go by, where its own is not enough; by its key.
Labels = Mapping[str, str]


def labels_of(components: Sequence[Component]) -> dict[str, str]:
    """The label of each, by key. Those that share a name are told apart by their options."""
    parts = {each.key: each for each in components}
    names = Counter(part.name for part in parts.values())

    def label(part: Component) -> str:
        peers = [other.details() for other in parts.values() if other.name == part.name]
        differing = [
            f"{key}={as_text(value)}"
            for key, value in part.details().items()
            if any(peer.get(key) != value for peer in peers)
        ]
        return f"{part.name}({', '.join(differing)})"

    return {key: label(s) if names[s.name] > 1 else s.name for key, s in parts.items()}


@dataclass(frozen=True)
class Scale:
    """Which way a figure is better, and what a diverged run counts as (None: left out)."""

    higher_is_better: bool = True
    if_diverged: float | None = 0.0


class ChosenMeasurement(Component):
    """What `measurement=` names. Its scale is stored, since a report imports nothing."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="strings")

    higher_is_better: bool = True
    if_diverged: float | None = None

    @field_validator("if_diverged")
    @classmethod
    def _nan_is_left_out(cls, value: float | None) -> float | None:
        return None if value is None or math.isnan(value) else value


class Subject(Protocol):
    """A trained network with its data, of which measurements ask their questions."""

    def training_accuracy(self) -> float: ...
    def accuracy(self, images: ImageSet, noise: float) -> float: ...
    def threshold(self, score: Component) -> float: ...
    def separation(self, score: Component, inside: ImageSet, outside: ImageSet) -> Values: ...
    def apply(self, measurement: ChosenMeasurement) -> Values: ...


Computations = Iterator[tuple[str, Callable[[Subject], Values]]]


@dataclass(frozen=True)
class Measurement(ABC):
    """One thing that is measured. Its values are stored under keys, and computed only once."""

    evaluation: "Evaluation"

    @abstractmethod
    def computations(self) -> Computations:
        """Each key with what computes its values. A key names all that they depend on."""

    @abstractmethod
    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        """Named figures from the stored values, as far as they are there."""

    @abstractmethod
    def scales(self, labels: Labels) -> dict[str, Scale]:
        """The scale of each figure, apart from the parts of a mean."""


def _with_mean(name: str, parts: Mapping[str, float | None], mean_name: str = "") -> Values:
    """`name@part` for each, and their mean once all of them are there."""
    found = {f"{name}@{part}": value for part, value in parts.items() if value is not None}
    if not parts or len(found) < len(parts):
        return found
    # fsum refuses infinities of both signs, and sums beyond the range of a float.
    total = sum(found.values())
    total = math.fsum(found.values()) if math.isfinite(total) else total
    return found | {mean_name or name: total / len(found)}


class Accuracy(Measurement):
    """The share of the training, validation and test images that the final weights get right."""

    def _judged_sets(self) -> dict[str, ImageSet]:
        asked = self.evaluation
        sets = {"validation_accuracy": asked.validation, "test_accuracy": asked.test}
        return {name: images for name, images in sets.items() if images}

    def computations(self) -> Computations:
        yield TRAIN_KEY, lambda subject: {"accuracy": subject.training_accuracy()}
        for images in self._judged_sets().values():
            yield _accuracy_key(images), partial(_accuracy, images, 0.0)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        keys = {name: _accuracy_key(images) for name, images in self._judged_sets().items()}
        keys = {"train_accuracy": TRAIN_KEY} | keys
        return {name: stored[key]["accuracy"] for name, key in keys.items() if key in stored}

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return dict.fromkeys(("train_accuracy", *self._judged_sets()), Scale())


def _accuracy_key(images: ImageSet, noise: float = 0.0) -> str:
    return f"{images.fingerprint}/noise={float(noise)}"


def _accuracy(images: ImageSet, noise: float, subject: Subject) -> Values:
    return {"accuracy": subject.accuracy(images, noise)}


class NoiseRobustness(Measurement):
    """Test accuracy under each level of uniform noise, and its mean over the levels."""

    def computations(self) -> Computations:
        asked = self.evaluation
        for level in asked.noise_levels:
            yield asked.accuracy_key(level), partial(_accuracy, asked.test, level)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        parts = {
            f"{level:g}": stored.get(self.evaluation.accuracy_key(level), {}).get("accuracy")
            for level in self.evaluation.noise_levels
        }
        return _with_mean("noise_accuracy", parts, "noise_auc")

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {"noise_auc": Scale()} if self.evaluation.noise_levels else {}


_OOD_METRICS = {"auroc": Scale(), "fpr95": Scale(False, 1.0), "aupr": Scale()}


# Raise a detector's number when its stored values may be wrong. They are then measured again when
# it is next asked for, and earlier plans keep theirs. Revision 0 of these was fitted in float32.
_REVISIONS = {"mahalanobis": 1, "odin": 1, "vim": 1, "pytorch_ood.": 1}


def current_revision(detector: Component) -> int:
    """The revision of this detector that would be measured now."""
    package = f"{detector.target.partition('.')[0]}." if detector.target else None
    return _REVISIONS.get(package or detector.name, 0)


class Thresholds(Measurement):
    """The value of each score below which prediction calls an image OOD. They are no figures."""

    def computations(self) -> Computations:
        def threshold(score: Component, subject: Subject) -> Values:
            return {"threshold": subject.threshold(score)}

        for score in self.evaluation.scores:
            yield self.evaluation.threshold_key(score), partial(threshold, score)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        return {}

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {}


def separation_key(score: Component, inside: ImageSet, outside: ImageSet) -> str:
    """Where a record keeps how well a score tells two sets apart."""
    return f"{inside.fingerprint}/{score.key}/{outside.fingerprint}"


@dataclass(frozen=True)
class OodDetection(Measurement):
    """How well each score tells the images `inside` from each of the sets of `outliers`."""

    inside: ImageSet
    outliers: tuple[ImageSet, ...]
    # What the names of its figures start with.
    prefix: str = ""

    def computations(self) -> Computations:
        def separation(score: Component, images: ImageSet, subject: Subject) -> Values:
            return subject.separation(score, self.inside, images)

        # Set by set, since one pass over a set serves all its scores.
        for images in self.outliers:
            for score in self.evaluation.scores:
                yield separation_key(score, self.inside, images), partial(separation, score, images)

    def _name(self, metric: str, score: Component, labels: Labels) -> str:
        return f"{self.prefix}{metric}_{labels.get(score.key, score.name)}"

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        figures = Values()
        for score in self.evaluation.scores:
            keys = {each.name: separation_key(score, self.inside, each) for each in self.outliers}
            for metric in _OOD_METRICS:
                parts = {name: stored.get(key, {}).get(metric) for name, key in keys.items()}
                figures |= _with_mean(self._name(metric, score, labels), parts)
        return figures

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {
            self._name(metric, score, labels): scale
            for score in (self.evaluation.scores if self.outliers else ())
            for metric, scale in _OOD_METRICS.items()
        }


@dataclass(frozen=True)
class Chosen(Measurement):
    """Any further measurement. It gives one number, stored under "", or named parts of a mean."""

    chosen: ChosenMeasurement

    @cached_property
    def key(self) -> str:
        # It may look at any of the sets, and they may have been given other names.
        asked = self.evaluation
        sets = [(each.name, each.fingerprint) for each in (*asked.ood, *asked.validation_sets)]
        return f"{asked.test.fingerprint}/measurement={self.chosen.key}/{digest(sets, 8)}"

    def computations(self) -> Computations:
        yield self.key, lambda subject: subject.apply(self.chosen)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        name, values = labels.get(self.chosen.key, self.chosen.name), stored.get(self.key, {})
        return {name: values[""]} if "" in values else _with_mean(name, values)

    def scales(self, labels: Labels) -> dict[str, Scale]:
        scale = Scale(self.chosen.higher_is_better, self.chosen.if_diverged)
        return {labels.get(self.chosen.key, self.chosen.name): scale}


# A test of the report compares these with the columns that it really writes.
_FIXED_COLUMNS = (
    "run status state evaluated at_chance detectors cause folder hardware trained_in made_by "
    "train_data test_data ood ood_fit ood_data noise_levels diverged_at_step runs_on_device "
    "train_accuracy test_accuracy noise_auc noise_accuracy train_seconds evaluation_seconds "
    "validation_accuracy validation_data validation_ood validation_ood_data"
)


def is_reserved_column(name: str) -> bool:
    """Whether a chosen measurement of this name would clash with a column of runs.csv."""
    is_setting = name.partition(".")[0] in Training.model_fields
    is_ood = name.removeprefix("validation_").startswith(
        tuple(f"{metric}_" for metric in _OOD_METRICS)
    )
    return is_setting or is_ood or "@" in name or name in _FIXED_COLUMNS.split()


class Evaluation(Spec):
    """The sets that a run is judged on, and what is measured beyond the paper's three things."""

    test: ImageSet
    ood: tuple[ImageSet, ...]
    ood_fit: OodFit
    noise_levels: tuple[float, ...]
    detectors: tuple[Component, ...] = ()
    chosen: tuple[ChosenMeasurement, ...] = ()
    # The images and outliers on which choices are made, so that the test images steer none.
    validation: ImageSet | None = None
    validation_ood: tuple[ImageSet, ...] = ()

    @property
    def validation_sets(self) -> tuple[ImageSet, ...]:
        """The validation images, if there are any, and then their outliers."""
        return (self.validation, *self.validation_ood) if self.validation else ()

    @property
    def image_sets(self) -> tuple[ImageSet, ...]:
        return self.test, *self.ood, *self.validation_sets

    @property
    def threshold_set(self) -> ImageSet:
        """The images that set the thresholds: those for validation, or else the test images."""
        return self.validation or self.test

    @cached_property
    def scores(self) -> tuple[Component, ...]:
        return (*(Component(name=name) for name in LOGIT_SCORES), *self.detectors)

    @cached_property
    def protocol(self) -> str:
        """The same for evaluations that differ only in detectors and chosen measurements."""
        fields = self.identity()
        return digest({key: fields[key] for key in fields.keys() - {"detectors", "chosen"}})

    def accuracy_key(self, noise: float = 0.0) -> str:
        """Where a record keeps the test accuracy under this much noise."""
        return _accuracy_key(self.test, noise)

    def threshold_key(self, score: Component) -> str:
        """Where a record keeps the value of this score that 95% of `threshold_set` reach."""
        return f"{self.threshold_set.fingerprint}/{score.key}"

    def ood_key(self, score: Component, images: ImageSet) -> str:
        """Where a record keeps how well this score tells these images from the test set."""
        return separation_key(score, self.test, images)

    def detections(self) -> list[OodDetection]:
        """OOD detection on the test images and, if there are any, on the validation images."""
        found = [OodDetection(self, self.test, self.ood)]
        if self.validation:
            found.append(OodDetection(self, self.validation, self.validation_ood, "validation_"))
        return found

    def measurements(self) -> list[Measurement]:
        """The paper's three measurements with the thresholds, then the chosen ones."""
        usual = [Accuracy(self), NoiseRobustness(self), Thresholds(self), *self.detections()]
        return [*usual, *(Chosen(self, each) for each in self.chosen)]

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for each in self.measurements() for key, _ in each.computations())

    def figures(self, stored: Mapping[str, Values], labels: Labels | None = None) -> Values:
        """Every figure that the stored values give, under its column's name in runs.csv."""
        found = (each.figures(stored, labels or {}) for each in self.measurements())
        return {name: value for figures in found for name, value in figures.items()}

    def scales(self, labels: Labels | None = None) -> dict[str, Scale]:
        """How each of the figures that were asked for counts."""
        found = (each.scales(labels or {}) for each in self.measurements())
        return {name: scale for scales in found for name, scale in scales.items()}

    def after(self, earlier: "Evaluation") -> "Evaluation":
        """This, with what an evaluation of the same protocol asked for before it."""
        detectors = _joined(earlier.detectors, self.detectors)
        chosen = _joined(earlier.chosen, self.chosen)
        if (detectors, chosen) == (self.detectors, self.chosen):
            return self
        fields = {name: getattr(self, name) for name in Evaluation.model_fields}
        return Evaluation(**fields | {"detectors": detectors, "chosen": chosen})


C = TypeVar("C", bound=Component)


def _joined(earlier: tuple[C, ...], later: tuple[C, ...]) -> tuple[C, ...]:
    """Without those whose code has been edited since."""
    kept = [old for old in earlier if not any(map(old.is_revision_of, later))]
    return tuple({each.key: each for each in (*kept, *later)}.values())


def merge_evaluations(*evaluations: Evaluation) -> tuple[Evaluation, ...]:
    """One evaluation for each protocol, with all that it was asked, in order of last mention."""
    merged: dict[str, Evaluation] = {}
    for evaluation in evaluations:
        earlier = merged.pop(evaluation.protocol, None)
        merged[evaluation.protocol] = evaluation.after(earlier) if earlier else evaluation
    return tuple(merged.values())


class Trial(Spec):
    """A run together with all that is to be measured of it: the unit of work."""

    run: Run
    evaluations: tuple[Evaluation, ...]

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def image_sets(self) -> list[ImageSet]:
        evaluated = (images for each in self.evaluations for images in each.image_sets)
        return list(dict.fromkeys((self.run.train, *evaluated)))

    @property
    def validation(self) -> ImageSet | None:
        """The images whose accuracy is followed during training."""
        return next(filter(None, (each.validation for each in reversed(self.evaluations))), None)

    @property
    def components(self) -> list[Component]:
        """Those that train the run, then those that measure it."""
        judges = {c.key: c for each in self.evaluations for c in (*each.detectors, *each.chosen)}
        return [*self.run.settings.components, *judges.values()]

    @property
    def keys(self) -> frozenset[str]:
        first, *others = (each.keys for each in self.evaluations)
        return first.union(*others) if others else first

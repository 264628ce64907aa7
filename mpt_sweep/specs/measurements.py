"""Each kind of measurement: its keys, its figures and how they count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import TYPE_CHECKING, Protocol

from pydantic import ConfigDict, field_validator

from mpt_sweep.specs.base import digest
from mpt_sweep.specs.components import Component, Quantity
from mpt_sweep.specs.judged_sets import ShiftedSet
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from mpt_sweep.specs.evaluations import Evaluation

TRAIN_KEY = "train"

Values = dict[str, float]
# The name that a component's figures go by, where its own is not enough; by its key.
Labels = Mapping[str, str]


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
    def block_accuracies(self, images: ImageSet, blocks: int) -> list[float]: ...
    def calibration(self, images: ImageSet) -> Values: ...
    def threshold(self, score: Component) -> float: ...
    def separation(self, score: Component, inside: ImageSet, outside: ImageSet) -> Values: ...
    def quantities(self, score: Component, images: ImageSet) -> Values: ...
    def keep_scores(self, images: ImageSet) -> None: ...
    def apply(self, measurement: ChosenMeasurement) -> Values: ...


Computations = Iterator[tuple[str, Callable[[Subject], Values]]]
# A key, with a score and a set whose images must be given that score to compute it.
Scorings = Iterator[tuple[str, Component, ImageSet]]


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

    def scorings(self) -> Scorings:
        """The scores that its keys need, so that one pass over a set can give them all."""
        return iter(())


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
            yield accuracy_key(images), partial(_accuracy, images, 0.0)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        keys = {name: accuracy_key(images) for name, images in self._judged_sets().items()}
        keys = {"train_accuracy": TRAIN_KEY} | keys
        return {name: stored[key]["accuracy"] for name, key in keys.items() if key in stored}

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return dict.fromkeys(("train_accuracy", *self._judged_sets()), Scale())


def accuracy_key(images: ImageSet, noise: float = 0.0) -> str:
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


class ShiftedAccuracy(Measurement):
    """Accuracy on each shifted set, as `shifted_accuracy@name`, and the mean over the sets.

    A set of corruptions also has `@name/fog`, `@name/fog/severity3` and `@name/severity3`.
    """

    _NAME = "shifted_accuracy"

    @staticmethod
    def _key(images: ImageSet, severities: int) -> str:
        return f"{images.fingerprint}/severities={severities}"

    def computations(self) -> Computations:
        def accuracies(images: ImageSet, severities: int, subject: Subject) -> Values:
            found = subject.block_accuracies(images, severities)
            return {f"severity{level}": value for level, value in enumerate(found, 1)}

        for each in self.evaluation.shifted:
            for part in each.parts:
                yield self._key(part, each.severities), partial(accuracies, part, each.severities)

    def _parts(self, shifted: ShiftedSet, stored: Mapping[str, Values]) -> Values:
        by_part = {p.name: stored.get(self._key(p, shifted.severities), {}) for p in shifted.parts}
        averaged = [by_part[part.name] for part in shifted.averaged]
        if all(averaged):
            mean = {level: fmean(each[level] for each in averaged) for level in averaged[0]}
            by_part = {shifted.name: mean} | by_part
        found = {name: fmean(levels.values()) for name, levels in by_part.items() if levels}
        for name, levels in by_part.items() if shifted.severities > 1 else ():
            found |= {f"{name}/{level}": value for level, value in levels.items()}
        return found

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        sets = self.evaluation.shifted
        parts = {name: value for each in sets for name, value in self._parts(each, stored).items()}
        whole = _with_mean(self._NAME, {each.name: parts.get(each.name) for each in sets})
        return whole | {f"{self._NAME}@{name}": value for name, value in parts.items()}

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {self._NAME: Scale()}


# A network that gives no probabilities is as badly calibrated as one can be.
CALIBRATION_METRICS = {"nll": Scale(False, math.inf), "ece": Scale(False, 1.0)}


def calibration_key(images: ImageSet) -> str:
    """Where a record keeps the negative log-likelihood and the calibration error on a set."""
    return f"{images.fingerprint}/calibration"


class Calibration(Measurement):
    """How well the predicted probabilities fit the labels of the test and validation images."""

    def computations(self) -> Computations:
        def calibration(images: ImageSet, subject: Subject) -> Values:
            return subject.calibration(images)

        for images in self.evaluation.inside_sets.values():
            yield calibration_key(images), partial(calibration, images)

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        return {
            prefix + metric: value
            for prefix, images in self.evaluation.inside_sets.items()
            for metric, value in stored.get(calibration_key(images), {}).items()
        }

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {
            prefix + metric: scale
            for prefix in self.evaluation.inside_sets
            for metric, scale in CALIBRATION_METRICS.items()
        }


OOD_METRICS = {"auroc": Scale(), "fpr95": Scale(False, 1.0), "aupr": Scale()}


class Thresholds(Measurement):
    """The value of each score below which prediction calls an image OOD. They are no figures."""

    def computations(self) -> Computations:
        def threshold(score: Component, subject: Subject) -> Values:
            return {"threshold": subject.threshold(score)}

        for score in self.evaluation.scores:
            yield self.evaluation.threshold_key(score), partial(threshold, score)

    def scorings(self) -> Scorings:
        for score in self.evaluation.scores:
            yield self.evaluation.threshold_key(score), score, self.evaluation.threshold_set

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
    # Each has a mean over its sets, named as a set's figure is.
    groups: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def computations(self) -> Computations:
        def separation(score: Component, images: ImageSet, subject: Subject) -> Values:
            return subject.separation(score, self.inside, images)

        # Set by set, since one pass over a set serves all its scores.
        for images in self.outliers:
            for score in self.evaluation.scores:
                yield separation_key(score, self.inside, images), partial(separation, score, images)

    def scorings(self) -> Scorings:
        for outside in self.outliers:
            for score in self.evaluation.scores:
                key = separation_key(score, self.inside, outside)
                yield from ((key, score, images) for images in (self.inside, outside))

    def _name(self, metric: str, score: Component, labels: Labels) -> str:
        return f"{self.prefix}{metric}_{labels.get(score.key, score.name)}"

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        figures = Values()
        for score in self.evaluation.scores:
            keys = {each.name: separation_key(score, self.inside, each) for each in self.outliers}
            for metric in OOD_METRICS:
                parts = {name: stored.get(key, {}).get(metric) for name, key in keys.items()}
                figure = self._name(metric, score, labels)
                figures |= _with_mean(figure, parts)
                for group, names in self.groups:
                    figures |= _with_mean(figure, {n: parts[n] for n in names}, f"{figure}@{group}")
        return figures

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {
            self._name(metric, score, labels): scale
            for score in (self.evaluation.scores if self.outliers else ())
            for metric, scale in OOD_METRICS.items()
        }


def quantities_key(score: Component, images: ImageSet) -> str:
    """Where a record keeps the mean over a set of each quantity that a detector reports."""
    return f"{images.fingerprint}/{score.key}/quantities"


@dataclass(frozen=True)
class DetectorQuantities(Measurement):
    """The means of what a detector reports of each image besides its score.

    A quantity `saved` of the detector `mood` gives `saved_mood` on the test images,
    `validation_saved_mood`, `ood_saved_mood@svhn` for each OOD set, and their mean
    `ood_saved_mood`.
    """

    detector: Component

    def scorings(self) -> Scorings:
        for images in (*self.evaluation.inside_sets.values(), *self.evaluation.ood):
            yield quantities_key(self.detector, images), self.detector, images

    def computations(self) -> Computations:
        def quantities(images: ImageSet, subject: Subject) -> Values:
            return subject.quantities(self.detector, images)

        return ((key, partial(quantities, images)) for key, _, images in self.scorings())

    def _name(self, quantity: Quantity, labels: Labels) -> str:
        return f"{quantity.name}_{labels.get(self.detector.key, self.detector.name)}"

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        def mean(quantity: Quantity, images: ImageSet) -> float | None:
            return stored.get(quantities_key(self.detector, images), {}).get(quantity.name)

        figures = Values()
        for quantity in self.detector.quantities:
            name = self._name(quantity, labels)
            for prefix, images in self.evaluation.inside_sets.items():
                if (value := mean(quantity, images)) is not None:
                    figures[prefix + name] = value
            if not quantity.needs_labels:
                parts = {images.name: mean(quantity, images) for images in self.evaluation.ood}
                figures |= _with_mean(f"ood_{name}", parts)
        return figures

    def scales(self, labels: Labels) -> dict[str, Scale]:
        scales = {}
        for each in self.detector.quantities:
            on_outliers = ["ood_"] if self.evaluation.ood and not each.needs_labels else []
            for prefix in (*self.evaluation.inside_sets, *on_outliers):
                scale = Scale(each.higher_is_better, each.if_diverged)
                scales[prefix + self._name(each, labels)] = scale
        return scales


KEPT_SUFFIX = "/kept"


def kept_key(score: Component, images: ImageSet) -> str:
    """A record has this key, with no values, once the run's folder has each image's score."""
    return f"{images.fingerprint}/{score.key}{KEPT_SUFFIX}"


class KeptScores(Measurement):
    """Each image's scores, which go to files beside the record. They are no figures."""

    def scorings(self) -> Scorings:
        asked = self.evaluation
        kept = [score for score in asked.scores if score.key in asked.kept]
        for images in asked.scored_sets.values():
            yield from ((kept_key(score, images), score, images) for score in kept)

    def computations(self) -> Computations:
        def keep(images: ImageSet, subject: Subject) -> Values:
            subject.keep_scores(images)
            return {}

        return ((key, partial(keep, images)) for key, _, images in self.scorings())

    def figures(self, stored: Mapping[str, Values], labels: Labels) -> Values:
        return {}

    def scales(self, labels: Labels) -> dict[str, Scale]:
        return {}


@dataclass(frozen=True)
class Chosen(Measurement):
    """Any further measurement. It gives one number, stored under "", or named parts of a mean."""

    chosen: ChosenMeasurement

    @cached_property
    def key(self) -> str:
        asked = self.evaluation
        if self.chosen.target is None:
            return f"{asked.test.fingerprint}/measurement={self.chosen.key}"
        # A user's may look at any of the sets, and they may have been given other names.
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

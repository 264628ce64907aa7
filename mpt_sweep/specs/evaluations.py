"""All that is asked of a run: the sets that it is judged on, and what is measured on them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from mpt_sweep.specs.base import Spec, digest
from mpt_sweep.specs.components import LOGIT_SCORES, Component
from mpt_sweep.specs.judged_sets import OodSet, ShiftedSet
from mpt_sweep.specs.measurements import (
    OOD_METRICS,
    Accuracy,
    Calibration,
    Chosen,
    ChosenMeasurement,
    DetectorQuantities,
    KeptScores,
    Labels,
    Measurement,
    NoiseRobustness,
    OodDetection,
    Scale,
    ShiftedAccuracy,
    Thresholds,
    Values,
    accuracy_key,
    separation_key,
)
from mpt_sweep.specs.requests import Groups, OodSplit
from mpt_sweep.specs.runs import ImageSet, OodFit, Run, Training, as_text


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
        return f"{part.name}({', '.join(differing)})" if differing else part.name

    return {key: label(s) if names[s.name] > 1 else s.name for key, s in parts.items()}


# Raise a detector's number when its stored values may be wrong. They are then measured again when
# it is next asked for, and earlier plans keep theirs. Revision 0 of these was fitted in float32.
_REVISIONS = {"mahalanobis": 1, "odin": 1, "vim": 1, "pytorch_ood.": 1}


def current_revision(detector: Component) -> int:
    """The revision of this detector that would be measured now."""
    package = f"{detector.target.partition('.')[0]}." if detector.target else None
    return _REVISIONS.get(package or detector.name, 0)


# A test of the report compares these with the columns that it really writes.
_FIXED_COLUMNS = (
    "run status state evaluated at_chance detectors cause folder hardware trained_in made_by "
    "train_data test_data ood ood_fit ood_data noise_levels diverged_at_step runs_on_device "
    "train_accuracy test_accuracy noise_auc noise_accuracy train_seconds evaluation_seconds "
    "validation_accuracy validation_data validation_ood validation_ood_data "
    "nll ece validation_nll validation_ece ood_split ood_groups shifted shifted_data "
    "shifted_accuracy"
)


def is_reserved_column(name: str) -> bool:
    """Whether a chosen measurement of this name would clash with a column of runs.csv."""
    is_setting = name.partition(".")[0] in Training.model_fields
    is_ood = name.removeprefix("validation_").startswith(
        tuple(f"{metric}_" for metric in OOD_METRICS)
    )
    return is_setting or is_ood or "@" in name or name in _FIXED_COLUMNS.split()


# The fields in which a later evaluation adds to an earlier one, and does not replace it.
_ADDITIONS = {"detectors", "chosen", "calibration", "kept"}


class Evaluation(Spec):
    """The sets that a run is judged on, and what is measured beyond the paper's three things."""

    test: ImageSet
    ood: tuple[OodSet, ...]
    ood_fit: OodFit
    noise_levels: tuple[float, ...]
    detectors: tuple[Component, ...] = ()
    chosen: tuple[ChosenMeasurement, ...] = ()
    # The images and outliers on which choices are made, so that the test images steer none.
    validation: ImageSet | None = None
    validation_ood: tuple[OodSet, ...] = ()
    ood_split: OodSplit = "all"
    # Pairs of a group's name and its sets' names. Its means are figures such as auroc_energy@near.
    ood_groups: Groups = ()
    shifted: tuple[ShiftedSet, ...] = ()
    # Whether `nll` and `ece` are asked for, as they are by every plan after format 1.
    calibration: bool = False
    # The keys of the scores that are to be kept for each image.
    kept: tuple[str, ...] = ()

    @property
    def inside_sets(self) -> dict[str, ImageSet]:
        """The test and any validation images, by what the names of their figures start with."""
        return {"": self.test} | ({"validation_": self.validation} if self.validation else {})

    @property
    def scored_sets(self) -> dict[str, ImageSet]:
        """The sets whose images get OOD scores: `test`, `validation` and the outliers by name."""
        sets = {"test": self.test} | ({"validation": self.validation} if self.validation else {})
        for kind, outliers in (("ood", self.ood), ("validation_ood", self.validation_ood)):
            for images in outliers:
                sets[f"{images.name} ({kind})" if images.name in sets else images.name] = images
        return sets

    @property
    def validation_sets(self) -> tuple[ImageSet, ...]:
        """The validation images, if there are any, and then their outliers."""
        return (self.validation, *self.validation_ood) if self.validation else ()

    @property
    def image_sets(self) -> tuple[ImageSet, ...]:
        shifted = (part for each in self.shifted for part in each.parts)
        return self.test, *self.ood, *self.validation_sets, *shifted

    @property
    def threshold_set(self) -> ImageSet:
        """The images that set the thresholds: those for validation, or else the test images."""
        return self.validation or self.test

    @cached_property
    def scores(self) -> tuple[Component, ...]:
        return (*(Component(name=name) for name in LOGIT_SCORES), *self.detectors)

    @cached_property
    def protocol(self) -> str:
        """The same for evaluations that differ only in what they measure on the same sets."""
        fields = self.identity()
        return digest({key: fields[key] for key in fields.keys() - _ADDITIONS})

    def accuracy_key(self, noise: float = 0.0) -> str:
        """Where a record keeps the test accuracy under this much noise."""
        return accuracy_key(self.test, noise)

    def threshold_key(self, score: Component) -> str:
        """Where a record keeps the value of this score that 95% of `threshold_set` reach."""
        return f"{self.threshold_set.fingerprint}/{score.key}"

    def ood_key(self, score: Component, images: ImageSet) -> str:
        """Where a record keeps how well this score tells these images from the test set."""
        return separation_key(score, self.test, images)

    def detections(self) -> list[OodDetection]:
        """OOD detection on the test images and, if there are any, on the validation images."""
        found = [OodDetection(self, self.test, self.ood, groups=self.ood_groups)]
        if self.validation:
            found.append(OodDetection(self, self.validation, self.validation_ood, "validation_"))
        return found

    def measurements(self) -> list[Measurement]:
        """All that is measured, in the order in which it is computed."""
        return [
            Accuracy(self),
            *([Calibration(self)] if self.calibration else []),
            NoiseRobustness(self),
            *([ShiftedAccuracy(self)] if self.shifted else []),
            Thresholds(self),
            *self.detections(),
            *(DetectorQuantities(self, each) for each in self.detectors if each.quantities),
            *([KeptScores(self)] if self.kept else []),
            *(Chosen(self, each) for each in self.chosen),
        ]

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
        added = {
            "detectors": _joined(earlier.detectors, self.detectors),
            "chosen": _joined(earlier.chosen, self.chosen),
            "calibration": self.calibration or earlier.calibration,
            # Scores that are no longer asked for may be deleted, and the run stays complete.
            "kept": tuple(dict.fromkeys((*earlier.kept, *self.kept))) if self.kept else (),
        }
        is_same = all(getattr(self, name) == value for name, value in added.items())
        return self if is_same else self.but(**added)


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
        return list(dict.fromkeys((*self.run.image_sets, *evaluated)))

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

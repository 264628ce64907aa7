"""The image sets that a point of a grid trains and is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mpt_sweep.data import further_sets, layouts, sources
from mpt_sweep.data.labels import held_count
from mpt_sweep.data.prepare import Preparer, Splits, dataset_name
from mpt_sweep.errors import MissingData
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.planning.points import Point
from mpt_sweep.specs.catalogue import KNOWN_SETS, published_splits
from mpt_sweep.specs.components import LOGIT_SCORES, Component
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.judged_sets import OodTestSplit, ShiftedSet
from mpt_sweep.specs.requests import DataRequest, Groups, absolute
from mpt_sweep.specs.runs import ImageSet, Split


@dataclass
class Sets:
    """The prepared images of one request."""

    splits: Splits
    ood: tuple[ImageSet, ...]
    validation_ood: tuple[ImageSet, ...]
    shifted: tuple[ShiftedSet, ...] = ()
    _evaluations: dict[tuple[str, ...], Evaluation] = field(default_factory=dict)

    @property
    def judged(self) -> tuple[ImageSet, ...]:
        """All but the splits."""
        return *self.ood, *self.validation_ood, *(p for each in self.shifted for p in each.parts)

    def _groups(self, request: DataRequest) -> Groups:
        """By the sets' names. A dry run may lack some of them."""
        names = [images.name for images in self.ood]
        members = (
            (group, {*map(sources.name_of, entries)}) for group, entries in request.ood_groups
        )
        return tuple((group, tuple(n for n in names if n in chosen)) for group, chosen in members)

    def evaluation(self, point: Point, loss: Component) -> Evaluation:
        """What is to be measured of a point, whose weights this loss has trained.

        Points that ask for the same share one object.
        """
        key = tuple(part.key for part in (loss, *point.detectors, *point.measurements))
        if key not in self._evaluations:
            detectors = tuple(_suited(each, loss) for each in point.detectors)
            scores = [*LOGIT_SCORES, *(each.key for each in detectors)]
            self._evaluations[key] = Evaluation(
                test=self.splits.test,
                ood=self.ood,
                ood_fit=point.data.ood_fit,
                noise_levels=point.data.noise_levels,
                detectors=detectors,
                chosen=point.measurements,
                validation=self.splits.validation,
                validation_ood=self.validation_ood,
                ood_split=point.data.ood_split,
                ood_groups=self._groups(point.data),
                shifted=self.shifted,
                calibration=True,
                kept=tuple(scores) if point.data.keep_scores else (),
            )
        return self._evaluations[key]


def _suited(detector: Component, loss: Component) -> Component:
    if detector.target:
        return detector
    return detector.but(options=DetectorEntry.of(detector).suited_to(loss).component().options)


def prepare_sets(request: DataRequest, preparer: Preparer) -> Sets:
    """The sets that a request names. In a dry run, absent ones stand in at full size."""
    expected = expected_sets(request) if preparer.cache.read_only else None
    try:
        splits = preparer.splits(request)
    except MissingData:
        if expected is None:
            raise
        return replace(expected, shifted=_expected_shifted(request, expected.splits))
    shifted = preparer.shifted(request, splits)
    try:
        ood = preparer.ood(request, splits)
        return Sets(splits, ood, preparer.validation_ood(request, splits, ood), shifted)
    except MissingData:
        if not preparer.cache.read_only:
            raise
        return replace(_with_expected_outliers(request, splits), shifted=shifted)


def prior_set(request: DataRequest, sets: Sets, entry: str, preparer: Preparer) -> ImageSet:
    """The outliers that `prior=entry` trains on. In a dry run, an absent named set stands in."""
    try:
        return preparer.prior(request, sets.splits, entry, sets.judged)
    except MissingData:
        if not preparer.cache.read_only or not (count := _expected_count(entry, "train")):
            raise
        return _stand_in(entry, "train", count, sets.splits.train.height)


def _expected_count(name: str, only: str) -> int:
    """Of that split of a named set if it has one, or else of all of it; 0 for any other set."""
    if counts := published_splits(name):
        return counts.get(only, sum(counts.values()))
    return KNOWN_SETS[name].train + KNOWN_SETS[name].test if name in KNOWN_SETS else 0


def _expected_shifted(request: DataRequest, splits: Splits) -> tuple[ShiftedSet, ...]:
    """Without the training images their classes cannot be checked, so they are only counted."""
    found, side = [], splits.train.height
    for path in (absolute(Path(entry)) for entry in request.shifted):
        parts = further_sets.shifted_set(path, request.dataset, ()).parts.values()
        count = sum(len(p.labels.load()) if p.labels else p.file_count for p in parts)
        name = layouts.name_of(path)
        found.append(ShiftedSet(name=name, parts=(_stand_in(name, "test", count, side),)))
    return tuple(found)


def _stand_in(name: str, split: Split, count: int, side: int) -> ImageSet:
    classes = KNOWN_SETS[name].classes if name in KNOWN_SETS else 0
    return ImageSet(
        name=name,
        split=split,
        count=count,
        height=side,
        width=side,
        classes=classes,
        fingerprint="",
    )


def expected_sets(request: DataRequest) -> Sets | None:
    """Stand-ins for the sets of a request, if the catalogue knows its data set."""
    name = dataset_name(request.dataset)
    if request.dataset.path or name not in KNOWN_SETS:
        return None
    known = KNOWN_SETS[name]
    side = request.dataset.size or known.side
    train, test = (
        _stand_in(name, "train", known.train, side),
        _stand_in(name, "test", known.test, side),
    )
    if not request.validation or not known.classes:
        return _with_expected_outliers(request, Splits(train, test))
    held = known.classes * held_count(known.train // known.classes, request.validation)
    train = train.but(count=known.train - held, held_out=held)
    validation = _stand_in(name, "validation", held, side)
    return _with_expected_outliers(request, Splits(train, test, validation))


def _with_expected_outliers(request: DataRequest, splits: Splits) -> Sets:
    def expected(entries: Sequence[str]) -> tuple[ImageSet, ...]:
        counts = {name: _expected_count(name, request.ood_split) for name in entries}
        side = splits.train.height
        sets = (_stand_in(name, "ood", count, side) for name, count in counts.items() if count)
        if request.ood_split == "test":
            return tuple(OodTestSplit(**dict(images), only="test") for images in sets)
        return tuple(sets)

    return Sets(splits, expected(request.ood_sets), expected(request.validation_ood))

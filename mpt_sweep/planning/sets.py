"""The image sets that a point of a grid trains and is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mpt_sweep.data.labels import held_count
from mpt_sweep.data.prepare import Preparer, Splits, dataset_name
from mpt_sweep.errors import MissingData
from mpt_sweep.planning.points import Point
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.components import LOGIT_SCORES
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.requests import DataRequest
from mpt_sweep.specs.runs import ImageSet, Split


@dataclass
class Sets:
    """The prepared images of one request."""

    splits: Splits
    ood: tuple[ImageSet, ...]
    validation_ood: tuple[ImageSet, ...]
    _evaluations: dict[tuple[str, ...], Evaluation] = field(default_factory=dict)

    def evaluation(self, point: Point) -> Evaluation:
        """What is to be measured of a point. Points that ask for the same share one object."""
        key = tuple(part.key for part in (*point.detectors, *point.measurements))
        if key not in self._evaluations:
            scores = [*LOGIT_SCORES, *(each.key for each in point.detectors)]
            self._evaluations[key] = Evaluation(
                test=self.splits.test,
                ood=self.ood,
                ood_fit=point.data.ood_fit,
                noise_levels=point.data.noise_levels,
                detectors=point.detectors,
                chosen=point.measurements,
                validation=self.splits.validation,
                validation_ood=self.validation_ood,
                calibration=True,
                kept=tuple(scores) if point.data.keep_scores else (),
            )
        return self._evaluations[key]


def prepare_sets(request: DataRequest, preparer: Preparer) -> Sets:
    """The sets that a request names. In a dry run, absent ones stand in at full size."""
    expected = expected_sets(request) if preparer.cache.read_only else None
    try:
        splits = preparer.splits(request)
    except MissingData:
        if expected is None:
            raise
        return expected
    try:
        ood = preparer.ood(request, splits)
        return Sets(splits, ood, preparer.validation_ood(request, splits, ood))
    except MissingData:
        if not preparer.cache.read_only:
            raise
        return _with_expected_outliers(request, splits)


def _stand_in(name: str, split: Split, count: int, side: int) -> ImageSet:
    classes = KNOWN_SETS[name].classes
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
        known = ((name, KNOWN_SETS[name]) for name in entries if name in KNOWN_SETS)
        side = splits.train.height
        return tuple(_stand_in(name, "ood", each.train + each.test, side) for name, each in known)

    return Sets(splits, expected(request.ood_sets), expected(request.validation_ood))

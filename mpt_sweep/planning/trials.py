"""Joins the points of a grid to their data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mpt_sweep.data.cache import Cache
from mpt_sweep.data.prepare import Preparer, check_names, dataset_name
from mpt_sweep.errors import MissingData
from mpt_sweep.models.entry import Network
from mpt_sweep.planning.points import Point
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.evaluations import Evaluation, Trial, merge_evaluations
from mpt_sweep.specs.requests import DataRequest, Execution
from mpt_sweep.specs.runs import ImageSet, Run, Split


@dataclass
class _Sets:
    train: ImageSet
    test: ImageSet
    ood: tuple[ImageSet, ...]
    evaluations: dict[tuple[str, ...], Evaluation] = field(default_factory=dict)


def make_trials(points: Sequence[Point], execution: Execution) -> tuple[list[Trial], list[str]]:
    """The trials, and notes on their data. In a dry run, absent sets stand in at full size."""
    preparer = Preparer(Cache(execution.cache, read_only=execution.dry_run))
    requests = dict.fromkeys(point.data for point in points)
    # What can be refused without the data is refused before any is downloaded.
    for request in requests:
        check_names(request)
    for point in {(point.data, point.settings.model.key): point for point in points}.values():
        if expected := _expected(point.data):
            _check_fits(point, expected.train)
    sets = {request: _prepare(request, preparer) for request in requests}

    trials: dict[str, Trial] = {}
    for point in points:
        found = sets[point.data]
        key = tuple(part.key for part in (*point.detectors, *point.measurements))
        for images in (found.train, *found.ood):
            _check_fits(point, images)
        if key not in found.evaluations:
            found.evaluations[key] = Evaluation(
                test=found.test,
                ood=found.ood,
                ood_fit=point.data.ood_fit,
                noise_levels=point.data.noise_levels,
                detectors=point.detectors,
                chosen=point.measurements,
            )
        run = Run(settings=point.settings, train=found.train)
        earlier = trials[run.name].evaluations if run.name in trials else ()
        trials[run.name] = Trial(
            run=run, evaluations=merge_evaluations(*earlier, found.evaluations[key])
        )
    return list(trials.values()), list(dict.fromkeys(preparer.notes))


def _check_fits(point: Point, images: ImageSet) -> None:
    if point.settings.model.target is None:
        Network.of(point.settings.model).check_fits(images)


def _prepare(request: DataRequest, preparer: Preparer) -> _Sets:
    expected = _expected(request) if preparer.cache.read_only else None
    try:
        train, test = preparer.train_and_test(request)
    except MissingData:
        if expected is None:
            raise
        return expected
    try:
        return _Sets(train, test, preparer.ood(request, train, test))
    except MissingData:
        if not preparer.cache.read_only:
            raise
        return _Sets(train, test, _expected_ood(request, train.height))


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


def _expected(request: DataRequest) -> _Sets | None:
    name = dataset_name(request.dataset)
    if request.dataset.path or name not in KNOWN_SETS:
        return None
    known = KNOWN_SETS[name]
    side = request.dataset.size or known.side
    train, test = (
        _stand_in(name, "train", known.train, side),
        _stand_in(name, "test", known.test, side),
    )
    return _Sets(train, test, _expected_ood(request, side))


def _expected_ood(request: DataRequest, side: int) -> tuple[ImageSet, ...]:
    known = ((name, KNOWN_SETS[name]) for name in request.ood_sets if name in KNOWN_SETS)
    return tuple(_stand_in(name, "ood", sizes.train + sizes.test, side) for name, sizes in known)

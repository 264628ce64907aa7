"""Joins the points of a grid to their data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mpt_sweep.data.cache import Cache
from mpt_sweep.data.labels import held_count
from mpt_sweep.data.prepare import Preparer, Splits, check_names, dataset_name
from mpt_sweep.errors import MissingData
from mpt_sweep.models.entry import Network
from mpt_sweep.models.networks.pretrained import pretrained_entry
from mpt_sweep.models.recipes import from_scratch
from mpt_sweep.planning.backbones import fetched
from mpt_sweep.planning.points import Point
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Evaluation, Trial, merge_evaluations
from mpt_sweep.specs.requests import DataRequest, Execution
from mpt_sweep.specs.runs import ImageSet, Run, Split, Training


@dataclass
class _Sets:
    splits: Splits
    ood: tuple[ImageSet, ...]
    validation_ood: tuple[ImageSet, ...]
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
            _check_fits(point.settings, expected.splits.train)
    sets = {request: _prepare(request, preparer) for request in requests}

    trials: dict[object, Trial] = {}
    backbones: dict[object, Component] = {}
    for point in points:
        found = sets[point.data]
        settings = _settled(point, found.splits.train, preparer.cache, backbones)
        key = tuple(part.key for part in (*point.detectors, *point.measurements))
        for images in (found.splits.train, *found.ood, *found.validation_ood):
            _check_fits(settings, images)
        if key not in found.evaluations:
            found.evaluations[key] = Evaluation(
                test=found.splits.test,
                ood=found.ood,
                ood_fit=point.data.ood_fit,
                noise_levels=point.data.noise_levels,
                detectors=point.detectors,
                chosen=point.measurements,
                validation=found.splits.validation,
                validation_ood=found.validation_ood,
            )
        run = Run(settings=settings, train=found.splits.train)
        # A stand-in has no fingerprint to set its run's name apart.
        identity = run.name if run.train.fingerprint else (run.name, run.train)
        earlier = trials[identity].evaluations if identity in trials else ()
        trials[identity] = Trial(
            run=run, evaluations=merge_evaluations(*earlier, found.evaluations[key])
        )
    return list(trials.values()), list(dict.fromkeys(preparer.notes))


def _settled(
    point: Point, train: ImageSet, cache: Cache, backbones: dict[object, Component]
) -> Training:
    """The settings with what had to wait for the data: pretrained weights, and each `auto`."""
    settings, changes = point.settings, {}
    if entry := pretrained_entry(settings):
        if (key := (settings.model.key, train.size)) not in backbones:
            backbones[key] = fetched(entry, train.size, cache).component()
        changes["model"] = backbones[key]
    if point.automatic:
        recipe = from_scratch if settings.model.target else Network.of(settings.model).recipe
        values = recipe(train, None if "optimizer" in point.automatic else settings.optimizer)
        changes |= {name: values[name] for name in point.automatic}
    return settings.but(**changes) if changes else settings


def _check_fits(settings: Training, images: ImageSet) -> None:
    if settings.model.target is None:
        Network.of(settings.model).check_fits(images)


def _prepare(request: DataRequest, preparer: Preparer) -> _Sets:
    expected = _expected(request) if preparer.cache.read_only else None
    try:
        splits = preparer.splits(request)
    except MissingData:
        if expected is None:
            raise
        return expected
    try:
        ood = preparer.ood(request, splits)
        return _Sets(splits, ood, preparer.validation_ood(request, splits, ood))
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
    if not request.validation or not known.classes:
        return _with_expected_outliers(request, Splits(train, test))
    held = known.classes * held_count(known.train // known.classes, request.validation)
    train = train.but(count=known.train - held, held_out=held)
    validation = _stand_in(name, "validation", held, side)
    return _with_expected_outliers(request, Splits(train, test, validation))


def _with_expected_outliers(request: DataRequest, splits: Splits) -> _Sets:
    def expected(entries: Sequence[str]) -> tuple[ImageSet, ...]:
        known = ((name, KNOWN_SETS[name]) for name in entries if name in KNOWN_SETS)
        side = splits.train.height
        return tuple(_stand_in(name, "ood", each.train + each.test, side) for name, each in known)

    return _Sets(splits, expected(request.ood_sets), expected(request.validation_ood))

"""Joins the points of a grid to their data."""

from collections.abc import Sequence
from functools import cache

from mpt_sweep.data.cache import Cache
from mpt_sweep.data.prepare import Preparer, check_names, check_prior_name
from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.models.entry import Network
from mpt_sweep.models.networks.pretrained import pretrained_entry
from mpt_sweep.models.recipes import continued, from_scratch
from mpt_sweep.planning.backbones import fetched
from mpt_sweep.planning.points import Point
from mpt_sweep.planning.sets import expected_sets, prepare_sets, prior_set
from mpt_sweep.planning.weights import Starts
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Trial, merge_evaluations
from mpt_sweep.specs.requests import DataRequest, Execution
from mpt_sweep.specs.runs import OUTLIER_PRIOR, ImageSet, Run, Training
from mpt_sweep.training.entry import PriorEntry
from mpt_sweep.training.priors.outliers import Outliers


def make_trials(points: Sequence[Point], execution: Execution) -> tuple[list[Trial], list[str]]:
    """The trials, and notes on their data. In a dry run, absent sets stand in at full size."""
    preparer = Preparer(Cache(execution.cache, read_only=execution.dry_run))
    requests = dict.fromkeys(point.data for point in points)
    # What can be refused without the data is refused before any is downloaded.
    for request in requests:
        check_names(request)
    for request, entry in dict.fromkeys((point.data, _outliers_named(point)) for point in points):
        if entry:
            _check_outliers_name(request, entry)
    for point in {(point.data, point.settings.model.key): point for point in points}.values():
        if expected := expected_sets(point.data):
            _check_fits(point.settings, expected.splits.train)
    sets = {request: prepare_sets(request, preparer) for request in requests}

    trials: dict[object, Trial] = {}
    backbones: dict[object, Component] = {}
    starts = Starts(preparer.cache, preparer.notes)
    outliers_of = cache(lambda request, entry: prior_set(request, sets[request], entry, preparer))
    for point in points:
        found = sets[point.data]
        settings = _settled(point, found.splits.train, preparer.cache, backbones)
        for images in filter(None, (*found.splits, *found.judged)):
            _check_fits(settings, images)
        outliers = None
        if entry := _outliers_named(point):
            outliers = outliers_of(point.data, entry)
            prior = Outliers(images=outliers.name, fingerprint=outliers.fingerprint)
            settings = settings.but(prior=prior.component())
        if point.weights:
            settings = starts.started(settings, point.weights, found)
        evaluation = found.evaluation(point, settings.loss)
        run = Run(
            settings=settings,
            train=found.splits.train,
            outliers=outliers if settings.epochs else None,
        )
        if settings.prior.target is None:
            PriorEntry.of(settings.prior).check_fits(run)
        # A stand-in has no fingerprint to set its run's name apart.
        identity = run.name if run.train.fingerprint else (run.name, run.train)
        earlier = trials[identity].evaluations if identity in trials else ()
        trials[identity] = Trial(run=run, evaluations=merge_evaluations(*earlier, evaluation))
    return list(trials.values()), list(dict.fromkeys(preparer.notes))


def _outliers_named(point: Point) -> str | None:
    prior = point.settings.prior
    return prior.options["images"] if prior.name == OUTLIER_PRIOR else None


def _check_outliers_name(request: DataRequest, entry: str) -> None:
    """Any word that is no prior is taken for a set, so it may be a prior that is misspelt."""
    try:
        check_prior_name(request, entry)
    except UserError as error:
        raise UserError(f"{error}{suggestion(entry, PriorEntry.builtins())}") from None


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
        values = continued(values) if point.weights else values
        changes |= {name: values[name] for name in point.automatic}
    return settings.but(**changes) if changes else settings


def _check_fits(settings: Training, images: ImageSet) -> None:
    if settings.model.target is None:
        Network.of(settings.model).check_fits(images)

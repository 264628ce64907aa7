"""Stored sweeps with chosen figures, for the tests of what reads them."""

import csv
from unittest.mock import patch

from mpt_sweep.report import build
from mpt_sweep.report.collect import collect
from mpt_sweep.report.overview import make_overview
from mpt_sweep.report.study import Selection, make_study
from mpt_sweep.report.tuned import tuned_methods
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Trial, separation_key
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import save_plan
from mpt_sweep.store.records import Record
from samples import ENVIRONMENT, image_set, trial

_METRICS = ("accuracy", "auroc", "fpr95", "aupr", "threshold", "")
NOT_RUN = object()
HOSTILE = "=1+1 </script><b id=x>é 猫|*a* $x^$ \\input{x} &%#_"
PRETRAINED = Component(name="pretrained", options={"backbone": "vit", "frozen": True})


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def study(*folders, **selection):
    return make_study(collect(folders), Selection(**selection))


def overview(found):
    return make_overview(found, verdicts(found), *tuned_methods(found))


def report(folder, **selection):
    """The terminal's text. It writes all but the PNG and PDF files, which take most of the time."""
    with patch.object(build, "sheets", lambda figure: ()):
        return build.build_report([folder], Selection(**selection))


def _every_metric(value):
    return dict.fromkeys(_METRICS, value)


def _measurements(asked, figures):
    if not isinstance(figures, dict):
        own = {"calibration": ("nll", "ece"), "quantities": ("saved",), "severities=1": ("all",)}
        fields = {key: own.get(key.rpartition("/")[2], _METRICS) for key in asked.keys}
        return {key: dict.fromkeys(names, figures) for key, names in fields.items()}
    keys = {"test": [asked.accuracy_key()], "noise": [asked.accuracy_key(0.5)]}
    if asked.validation:
        keys["validation"] = [f"{asked.validation.fingerprint}/noise=0.0"]
    for detection in asked.detections():
        for score in asked.scores:
            keys[detection.prefix + score.name] = [
                separation_key(score, detection.inside, each) for each in detection.outliers
            ]
    given = {key: _every_metric(value) for name, value in figures.items() for key in keys[name]}
    return _measurements(asked, 0.5) | given


def store(folder, results, ood=("near", "stl10"), train=None, version=None, **evaluation):
    """`results` pairs settings with the value of every metric, None for a divergence, or NOT_RUN.

    A dict gives values by `test`, `noise`, `validation`, a score, or `validation_` and a score.
    """
    sets = tuple(image_set(name, "ood", fingerprint=f"c{at}") for at, name in enumerate(ood))
    trials = [trial(train, ood=sets, **settings) for settings, _ in results]
    asked = trials[0].evaluations[0].but(**evaluation)
    trials = [Trial(run=each.run, evaluations=(asked,)) for each in trials]
    save_plan(folder, trials)
    for each, (_, value) in zip(trials, results, strict=True):
        if value is NOT_RUN:
            continue
        run = RunFolder.of(folder, each.name)
        run.path.mkdir(parents=True, exist_ok=True)
        run.publish(
            Record(
                status="diverged" if value is None else "finished",
                run=each.run,
                diverged_at_step=None,
                train_seconds=1,
                environments=[ENVIRONMENT],
                class_names=[],
                measured_by=[version] if version else [],
                curves={"loss": [2, 1], "accuracy": [0.1, 0.2]},
                evaluations=each.evaluations,
                measurements={} if value is None else _measurements(asked, value),
            )
        )


def store_hostile(folder):
    """A sweep whose names would be markup, a formula or a command if they were not kept as text."""
    values = ((10, 0.3), (2, None), (9, 0.6))
    results = [({"dataset": HOSTILE, "alpha": alpha}, value) for alpha, value in values]
    store(folder, [*results, ({"dataset": HOSTILE, "loss": "logit_norm"}, 0.2)], ood=[HOSTILE])

"""What the page knows of each run: a row of its list, and all that opens under it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mpt_sweep.models.advice import advice, remedy
from mpt_sweep.report import labels
from mpt_sweep.report.collect import CIRCUMSTANCES
from mpt_sweep.report.study import Study
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.labels import with_options_following
from mpt_sweep.specs.runs import as_text
from mpt_sweep.store.curves import Curves, curves_so_far, how_it_diverged
from mpt_sweep.store.reading import Unreadable, complaint
from mpt_sweep.store.scores import ScoreFiles
from mpt_sweep.store.states import StoredRun
from mpt_sweep.terminal import duration

_MOST_EPOCHS = 200
_BINS = 24
_TRACEBACK_LETTERS = 4000


def as_json(data: object) -> str:
    """JSON on one line, in which nothing can end the page's script element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=True)
    return text.replace("<", "\\u003c")


def rounded(values: Iterable[float] | np.ndarray, digits: int = 5) -> list[Any]:
    """Short numbers for JSON, which has None for NaN and names for the infinities."""
    exact = np.asarray(values, float)
    with np.errstate(all="ignore"):
        scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(exact))))
        short = np.round(exact * scale) / scale
    found = np.where(np.isfinite(short), short, exact).astype(object)
    found[np.isnan(exact)] = None
    found[np.isposinf(exact)], found[np.isneginf(exact)] = "Infinity", "-Infinity"
    return found.tolist()


def run_list(study: Study) -> dict[str, Any]:
    """The list's columns, and what all runs share in how they open."""
    collection, runs = study.collection, study.runs
    told = {key for label in labels.telling(runs, collection.settings) for key in label}
    swept = [key for key in runs.columns if key in told]
    swept.sort(key=lambda key: key == "seed")
    shown = ["validation_accuracy", "test_accuracy", "noise_auc"]
    shown += [*(f"auroc_{score}" for score in collection.scores), *collection.chosen]
    figures = _figure_columns(study)
    controls = {at for panel in study.controls for at in panel.runs.index}
    remarks = [
        ", ".join(["control"] * (at in controls) + ["at chance"] * bool(is_stuck))
        for at, is_stuck in runs["at_chance"].items()
    ]
    settings = with_options_following([*collection.settings, *CIRCUMSTANCES])
    return {
        "ids": runs.index.tolist(),
        "names": runs["run"].tolist(),
        "states": runs["state"].tolist(),
        "remarks": remarks,
        "causes": runs["cause"].tolist(),
        "settings": {key: _coded(runs[key]) for key in settings},
        "swept": swept,
        "listed": {name: rounded(runs[name]) for name in shown if name in figures},
        "figures": figures,
        "headings": {name: labels.figure_name(name) for name in figures if "@" not in name},
        "scores": collection.scores,
        "groups": [name for panel in study.panels for name in panel.ood_groups],
    }


def _coded(column: pd.Series) -> dict[str, list[Any]]:
    """A setting's few values, and which of them each run has."""
    codes, values = pd.factorize(column.map(as_text, na_action="ignore"))
    return {"values": values.tolist(), "of": codes.tolist()}


def _figure_columns(study: Study) -> list[str]:
    asked = {"noise_accuracy"}.union(*{id(s): s for s in study.collection.scales}.values())
    filled = study.runs.columns[study.runs.notna().any()]
    return [name for name in filled if name in asked or name.partition("@")[0] in asked]


def run_details(study: Study) -> str:
    """A line of JSON for each run, which the page reads only when that run is opened."""
    collection, runs = study.collection, study.runs
    figures = rounded(runs[_figure_columns(study)].to_numpy(float))
    lines = []
    for at, values, accuracy in zip(runs.index, figures, runs["test_accuracy"], strict=True):
        entry, evaluation = collection.sources[at]
        curves = Curves.of(entry.record) if entry.record else curves_so_far(entry.folder)
        step = max(1, math.ceil(curves.epochs / _MOST_EPOCHS))
        details = {
            "figures": values,
            "story": list(_story(entry, curves, accuracy)),
            "folder": str(entry.folder.path),
            # The last epoch is always among those that are shown.
            "epochs": [(curves.epochs - 1) % step + 1, step],
            "curves": {
                name: rounded(curve[::-step][::-1], 4) for name, curve in curves.values.items()
            },
        }
        if entry.cause and entry.failure:
            details["traceback"] = entry.failure.traceback[-_TRACEBACK_LETTERS:]
        if entry.record and evaluation.kept:
            details |= _histograms(entry, evaluation, collection.labels)
        lines.append(as_json(details))
    return "\n".join(lines)


def _story(entry: StoredRun, curves: Curves, accuracy: float) -> Iterator[str]:
    """What became of a run, and what to do about it."""
    record, run = entry.record, entry.trial.run
    if record and record.status == "diverged":
        yield how_it_diverged(record)
    elif record:
        seconds = max(1, record.train_seconds), max(1, record.evaluation_seconds)
        training, measuring = map(duration, seconds)
        if run.settings.epochs:
            yield f"Trained in {training} and measured in {measuring}."
        else:
            yield f"Its weights were given, and only measured here, in {measuring}."
        if advice([(run, accuracy)]):
            yield f"It ended at or near chance. {remedy(run)}"
        if not entry.done:
            yield "Some of its measurements are still to be made."
    elif curves.epochs:
        yield f"It has trained for {curves.epochs} of {run.settings.epochs} epochs."
    if entry.cause:
        yield f"Cause: {entry.cause}"
    if entry.log:
        yield f"See {entry.log}"
    if not entry.done and entry.state not in ("queued", "running", "unreadable"):
        yield "Repeat the sweep's command to take it up."


def _histograms(
    entry: StoredRun, evaluation: Evaluation, names: Mapping[str, str]
) -> dict[str, Any]:
    """For each kept score, its range and each set's percentage in each bin of that."""
    assert entry.record
    try:
        kept = ScoreFiles(entry.folder, entry.record).quantiles(evaluation, names)
    except (Unreadable, OSError) as error:
        return {"unreadable": complaint(error)}
    by_score: dict[str, dict[str, np.ndarray]] = {}
    for name, columns in kept.items():
        if evaluation.scored_sets[name] not in evaluation.validation_sets:
            for score, values in columns.items():
                if len(finite := values[np.isfinite(values)]):
                    by_score.setdefault(score, {})[name] = finite
    found = {}
    for score, sets in by_score.items():
        low, high = min(v[0] for v in sets.values()), max(v[-1] for v in sets.values())
        inner = np.linspace(low, high, _BINS + 1)[1:-1]
        counts = (np.bincount(inner.searchsorted(v), minlength=_BINS) for v in sets.values())
        shares = [np.round(100 * each / each.sum(), 1).tolist() for each in counts]
        found[score] = {
            "range": rounded([low, high], 9),
            "sets": list(zip(sets, shares, strict=True)),
        }
    return {"histograms": found}

"""Stored runs as one table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from mpt_sweep.errors import UserError
from mpt_sweep.specs.components import LOGIT_SCORES
from mpt_sweep.specs.evaluations import Evaluation, Trial, labels_of
from mpt_sweep.specs.labels import describe_images, evaluation_settings, listed_settings
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.specs.requests import absolute
from mpt_sweep.specs.runs import AXES
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import names_in, patiently
from mpt_sweep.store.states import StoredRun
from mpt_sweep.store.survey import Survey, survey

HEADLINE = ["train_accuracy", "test_accuracy", "noise_auc", *(f"auroc_{s}" for s in LOGIT_SCORES)]
# Columns that are no settings, but by which runs can be grouped.
CIRCUMSTANCES = ("trained_in", "hardware", "made_by")


@dataclass(frozen=True)
class Collection:
    """A row for each run and way of evaluating it, with what the rows were made from."""

    runs: pd.DataFrame
    # Aligned with the rows' index.
    sources: list[tuple[StoredRun, Evaluation]]
    scales: list[dict[str, Scale]]
    # The columns that say how a run was trained, and those that say how it was measured.
    training: list[str]
    evaluation: list[str]
    scores: list[str]
    # The columns of the measurements that were chosen with `measurement=`.
    chosen: list[str]
    unreadable: list[str]
    duplicates: int
    conflicts: list[str]
    folders: list[Path]
    # What each score and chosen measurement is called, by its key.
    labels: dict[str, str]
    _counted: dict[tuple[str, str], pd.Series] = field(default_factory=dict)

    @property
    def settings(self) -> list[str]:
        return [*self.training, *self.evaluation]

    def scale(self, figure: str) -> Scale:
        """How a figure counts, as the first run that was asked for it says."""
        return next((scales[figure] for scales in self.scales if figure in scales), Scale())

    def measured(self, figure: str, part: str = "") -> pd.Series:
        """Every run's value, of `figure@part` if a part is named, or NaN."""
        column = f"{figure}@{part}" if part else figure
        return self.runs.get(column, pd.Series(None, self.runs.index)).astype(float)

    def counted(self, figure: str, part: str = "") -> pd.Series:
        """The same, but a diverged run counts as the figure's scale says, if it was asked of it."""
        if (figure, part) not in self._counted:
            found = self.measured(figure, part).copy()
            diverged = self.runs.index[self.runs["status"] == "diverged"]
            scales = (self.scales[at].get(figure) for at in diverged)
            counts_as = [scale.if_diverged if scale else None for scale in scales]
            found[diverged] = pd.Series(counts_as, diverged, float)
            self._counted[figure, part] = found
        return self._counted[figure, part]

    def values(
        self, runs: pd.DataFrame, figure: str, part: str = "", *, with_diverged: bool = True
    ) -> pd.Series:
        """What these runs count as, or only what was measured. One without a value is left out."""
        found = (self.counted if with_diverged else self.measured)(figure, part)
        return found[runs.index].dropna()


def _survey(folder: Path, look: Callable[[Path], Survey]) -> Survey:
    """The runs of an out_dir, or the one run whose folder this is."""
    if not patiently(folder.is_dir) or {"plans", "runs"} & {*names_in(folder)}:
        return look(folder)
    if folder.parent.name == "runs":
        # Its sweep's plans know what was asked of it, and what it is if it has no record.
        entries = look(folder.parent.parent).entries
        if own := [entry for entry in entries if entry.folder.path == folder]:
            return Survey(own)
    if record := RunFolder(folder).read_record():
        trial = Trial(run=record.run, evaluations=record.evaluations[-1:])
        return Survey([StoredRun(trial, RunFolder(folder), record)])
    return look(folder)


def collect(folders: Sequence[Path], look: Callable[[Path], Survey] = survey) -> Collection:
    """The runs of all folders. `look` reads one, and may know more of its states than files say."""
    if not folders:
        raise UserError("give at least one out_dir")
    found: dict[tuple[str, str], tuple[StoredRun, Evaluation]] = {}
    unreadable, conflicts, duplicates = [], [], 0
    folders = list(dict.fromkeys(map(absolute, folders)))
    for folder in folders:
        surveyed = _survey(folder, look)
        unreadable += surveyed.unreadable
        for entry in surveyed.entries:
            for evaluation in entry.trial.evaluations:
                key = (entry.trial.name, evaluation.protocol)
                first = found.setdefault(key, (entry, evaluation))[0]
                if first is entry:
                    continue
                duplicates += 1
                if first.record and entry.record and first.status != entry.status:
                    # Preferring the copy with more figures would hide divergences.
                    conflicts.append(
                        f"{entry.trial.name} is {first.status} in the first folder that has it, "
                        f"as counted, but {entry.status} in {folder}."
                    )
                elif _completeness(entry) > _completeness(first):
                    found[key] = (entry, evaluation)
    sources = sorted(found.values(), key=lambda source: _order(source[0]))
    score_labels = labels_of([score for _, each in sources for score in each.scores])
    chosen_labels = labels_of([chosen for _, each in sources for chosen in each.chosen])
    labels = score_labels | chosen_labels
    described: dict[str, dict[str, str | None]] = {}
    settings, outcomes = [], []
    # The runs of a plan share their evaluations.
    asked = {id(evaluation): evaluation for _, evaluation in sources}
    scales = {key: evaluation.scales(labels) for key, evaluation in asked.items()}
    for entry, evaluation in sources:
        if evaluation.protocol not in described:
            described[evaluation.protocol] = evaluation_settings(evaluation)
        run = entry.trial.run
        made = listed_settings(run.settings) | {"train_data": describe_images(run.train)}
        made = {k: str(v) if isinstance(v, list | dict) else v for k, v in made.items()}
        settings.append(made | described[evaluation.protocol])
        outcomes.append(_outcome(entry, evaluation, labels))
    how = pd.DataFrame(settings)
    runs = pd.concat([how, pd.DataFrame(outcomes)], axis=1)
    measured = list(next(iter(described.values())))
    leading = [*AXES, "status", *HEADLINE, *chosen_labels.values(), "train_seconds"]
    runs = runs.reindex(columns=runs.columns.union([*CIRCUMSTANCES], sort=False))
    rest = sorted((c for c in runs.columns if c not in leading), key=lambda column: "@" in column)
    scores = list(dict.fromkeys([*LOGIT_SCORES, *score_labels.values()]))
    return Collection(
        runs.reindex(columns=leading + rest),
        sources,
        [scales[id(evaluation)] for _, evaluation in sources],
        [key for key in how.columns if key not in measured],
        measured,
        scores,
        list(chosen_labels.values()),
        unreadable,
        duplicates,
        conflicts,
        folders,
        labels,
    )


def _completeness(entry: StoredRun) -> int:
    return -1 if entry.record is None else len(entry.record.measurements)


def _order(entry: StoredRun) -> tuple[Any, ...]:
    settings = entry.trial.run.settings
    axes = settings.dataset, settings.loss.name, settings.alpha, settings.batch_size, settings.seed
    return *axes, settings.lr, settings.epochs


def _outcome(entry: StoredRun, evaluation: Evaluation, labels: dict[str, str]) -> dict[str, Any]:
    record = entry.record
    outcome: dict[str, Any] = {
        "run": entry.trial.name,
        "status": entry.status,
        "state": entry.state,
        "evaluated": record is not None and record.covers(evaluation.keys),
        "at_chance": False,
        "detectors": tuple(labels[detector.key] for detector in evaluation.detectors),
        "cause": entry.cause,
        "folder": str(entry.folder.path),
    }
    if record is None:
        return outcome
    figures = evaluation.figures(record.measurements, labels)
    return (
        outcome
        | figures
        | {
            "at_chance": record.at_chance(figures.get("test_accuracy", 1)),
            "diverged_at_step": record.diverged_at_step,
            "train_seconds": record.train_seconds,
            "evaluation_seconds": record.evaluation_seconds,
            "runs_on_device": record.environments[-1].runs_on_device,
            "trained_in": "+".join(sorted({each.precision for each in record.environments})),
            "hardware": "+".join(sorted({each.hardware for each in record.environments})),
            "made_by": " ".join(filter(None, record.made_by)),
        }
    )

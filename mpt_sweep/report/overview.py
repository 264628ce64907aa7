"""What a report says first: the sweep's state, its best settings and the paper's conclusions."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import pandas as pd

from mpt_sweep.models.advice import advice
from mpt_sweep.report import labels, verdicts
from mpt_sweep.report.choice import DEFAULT_CRITERION, Criterion, choose, criterion
from mpt_sweep.report.conclusions import Conclusion, conclusions
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Table, spread
from mpt_sweep.report.tuned import chosen_score
from mpt_sweep.specs.labels import as_label
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.store.plans import plan_files, time_of
from mpt_sweep.store.states import STATES
from mpt_sweep.terminal import plural

_RUNNERS_UP = 4


@dataclass(frozen=True)
class Leader:
    """The best settings among runs that can be ranked together, and their test figures."""

    title: str
    settings: dict[str, str]
    figures: dict[str, str]
    # The figure that ranked them, their mean of it, and how many settings it ranked.
    by: str
    merit: float
    tried: int
    # Rows of the collection.
    runs: list[int]
    seeds: int
    diverged: int
    # The settings that came next, each with its mean of `by`.
    runners_up: list[tuple[str, float]]

    @property
    def basis(self) -> str:
        """What the figures rest on, and how the settings were picked."""
        seeds = plural(self.seeds, "seed") + f", {self.diverged} diverged" * bool(self.diverged)
        if self.tried == 1:
            return f"The only settings with a result; {seeds}."
        if self.by == "test_accuracy":
            return f"The highest test accuracy of {self.tried} settings; {seeds}."
        by = f"{labels.figure_name(self.by)} of {self.merit:.3f}"
        return f"Chosen from {self.tried} settings by its {by}; {seeds}."


@dataclass(frozen=True)
class Overview:
    """The head of the page, and the end of the terminal's text."""

    name: str
    date: str
    states: dict[str, int]
    is_complete: bool
    leaders: list[Leader]
    conclusions: list[Conclusion]
    advice: list[str]

    @property
    def progress(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state, count in self.states.items())
        total = sum(self.states.values())
        return f"{total:,} run{'s' * (total != 1)}: {counts}"

    @property
    def tests_the_paper(self) -> bool:
        """Whether the conclusions are the paper's own."""
        papers = {claim for claim, _ in verdicts.CLAIMS.values()}
        return any(each.claim in papers for each in self.conclusions)

    @property
    def warning(self) -> str:
        """Why settings that were ranked on the test images are no choice."""
        if not any(each.by == "test_accuracy" and each.tried > 1 for each in self.leaders):
            return ""
        return (
            "Settings that lead on the test images look better there than they are. To choose "
            "settings, sweep with validation=0.1."
        )

    def text(self) -> str:
        """For the terminal."""
        state = "complete" if self.is_complete else "INCOMPLETE"
        lines = [f"{self.name}, {self.date}: {state}. {self.progress}."]
        for each in self.leaders:
            figures = ", ".join(f"{name} {value}" for name, value in each.figures.items())
            lead = "Best on" if each.tried > 1 else "Result on"
            lines += [f"{lead} {each.title}: {as_label(each.settings)}".removesuffix(": ")]
            lines += [f"  {figures}. {each.basis}"]
        lines += filter(None, [self.warning])
        for tested in self.conclusions:
            lines += [f"{tested.claim}: {tested.verdict}.", f"  {tested.sentence}"]
            lines += [f"  {tested.qualifiers}"] * bool(tested.qualifiers)
        return "\n".join(lines + self.advice)


def make_overview(study: Study, tested: Table, tuned: Table | None = None) -> Overview:
    """`tested` is the table of verdicts, and `tuned` that of each method at its best."""
    runs = study.runs.drop_duplicates("run")
    entries = (study.collection.sources[at][0] for at in runs.index)
    accuracies = zip(entries, runs["test_accuracy"].fillna(1), strict=True)
    counts = runs["state"].value_counts()
    order = dict.fromkeys(("finished", "diverged", *STATES))
    return Overview(
        name=" + ".join(folder.name or str(folder) for folder in study.collection.folders),
        date=_date(study),
        states={state: int(counts[state]) for state in order if state in counts},
        is_complete=not study.with_controls.incomplete,
        leaders=list(_leaders(study)),
        conclusions=conclusions(study, tested, tuned),
        advice=advice((entry.trial.run, accuracy) for entry, accuracy in accuracies),
    )


def _date(study: Study) -> str:
    """When the sweep was asked for or, where no plan says so, when its records were written."""
    times: list[float] = []
    with suppress(OSError):
        plans = (path for folder in study.collection.folders for path in plan_files(folder))
        times = list(filter(None, map(time_of, plans)))
    for entry, _ in () if times else study.collection.sources:
        with suppress(OSError):
            times.append(
                (entry.folder.record if entry.record else entry.folder.path).stat().st_mtime
            )
    days = []
    for time in (min(times), max(times)) if times else ():
        with suppress(ValueError, OverflowError, OSError):
            day = datetime.fromtimestamp(time)
            days.append(f"{day.day} {day:%B %Y}")
    return " to ".join(dict.fromkeys(days)) or "undated"


def _leaders(study: Study) -> Iterator[Leader]:
    """Chosen as `best` chooses. Runs that have no validation figure are ranked by their test."""
    collection, rest, criteria = study.collection, study.runs, []
    if rest["validation_data"].notna().any():
        criteria.append(criterion(collection, rest, study.selection.by or DEFAULT_CRITERION))
        rest = rest[~rest["dataset"].isin(criteria[0].runs["dataset"])]
    criteria.append(
        Criterion("test_accuracy", Scale(), rest, collection.values(rest, "test_accuracy"))
    )
    for by in criteria:
        same = ["train_data", "test_data"] if by.name == "test_accuracy" else by.same_for_rivals
        for dataset, runs in by.runs.groupby("dataset"):
            for variant, rivals in runs.groupby(labels.variants(runs, same), sort=False):
                yield from _leader(study, labels.titled(str(dataset), str(variant)), rivals, by)


def _leader(study: Study, title: str, rivals: pd.DataFrame, by: Criterion) -> Iterator[Leader]:
    collection = study.collection
    if not (choice := choose(collection, rivals, by)):
        return
    members = rivals.loc[choice.members]
    # Of the ways in which these runs were tested, the one with the most OOD sets and seeds.
    ways = [
        part for _, part in members.groupby(labels.group_numbers(members, collection.evaluation))
    ]
    runs = max(ways, key=lambda way: (len(collection.sources[way.index[0]][1].ood), len(way)))
    if not (runs["status"] == "finished").any():
        return
    wanted = ("test_accuracy", "noise_auc", f"auroc_{chosen_score(collection, runs)[0]}")
    found = {figure: collection.values(runs, figure) for figure in wanted}
    keys = [key for key in collection.training if key != "seed"]
    following = choice.rounds[-1].means.iloc[1 : 1 + _RUNNERS_UP]
    yield Leader(
        title=title,
        settings=labels.telling(rivals, keys)[runs.index[0]],
        figures={
            labels.figure_name(figure): spread(values.mean(), values.std())
            for figure, values in found.items()
            if len(values)
        },
        by=by.name,
        merit=choice.rounds[-1].means.iloc[0],
        tried=choice.tried,
        runs=runs.index.tolist(),
        seeds=len(found["test_accuracy"]),
        diverged=int((runs["status"] == "diverged").sum()),
        runners_up=[(choice.names[number], mean) for number, mean in following.items()],
    )

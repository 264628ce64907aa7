"""Chooses settings, and a run among them, by a validation figure and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.report.collect import Collection
from mpt_sweep.report.labels import differing, group_numbers
from mpt_sweep.report.where import matching
from mpt_sweep.specs.measurements import OOD_METRICS, Scale
from mpt_sweep.specs.runs import as_text
from mpt_sweep.terminal import columns, listed, plural

DEFAULT_CRITERION = "validation_accuracy"
_MOST_RIVALS_SHOWN = 8
# Means that agree to so many digits differ only by rounding.
_DIGITS = 9


@dataclass(frozen=True)
class Criterion:
    """A validation figure, with the runs that were asked for it and what each counts as."""

    name: str
    scale: Scale
    runs: pd.DataFrame
    # Only of the runs that have a result.
    values: pd.Series

    @property
    def same_for_rivals(self) -> list[str]:
        """The columns on which runs must agree to be ranked against each other."""
        outliers = ["validation_ood_data"] * (self.name != DEFAULT_CRITERION)
        return ["dataset", "train_data", "validation_data", *outliers]


def criterion(collection: Collection, runs: pd.DataFrame, by: str) -> Criterion:
    """The figure named `by` among these runs. Any but a validation figure is refused."""
    if runs["validation_data"].isna().all():
        raise UserError(
            "these runs have no validation figures, and a choice on the test images would flatter. "
            "Repeat the sweep with validation=0.1, or give your data a val/ folder"
        )
    figure, _, part = by.partition("@")
    offered = _validation_figures(collection, runs)
    if by not in offered:
        if figure.startswith("validation_") and runs["validation_ood"].isna().all():
            advice = " For OOD figures, repeat the sweep with validation_ood=[...]."
        else:
            advice = suggestion(by, offered)
        wholes = listed([name for name in offered if "@" not in name])
        raise UserError(f"--by {by}: choose by a validation figure, here {wholes}.{advice}")

    def was_asked(at: int) -> bool:
        outliers = (each.name for each in collection.sources[at][1].validation_ood)
        return figure in collection.scales[at] and (not part or part in outliers)

    asked = runs[list(map(was_asked, runs.index))]
    scale = collection.scales[asked.index[0]][figure]
    return Criterion(by, scale, asked, collection.values(asked, figure, part))


def _validation_figures(collection: Collection, runs: pd.DataFrame) -> list[str]:
    def is_by_set(figure: str) -> bool:
        return figure.split("_")[1] in OOD_METRICS

    ways = {
        (tuple(collection.scales[at]), tuple(s.name for s in evaluation.validation_ood)): None
        for at in runs.index
        if (evaluation := collection.sources[at][1]).validation
    }
    names = (
        name
        for figures, outliers in ways
        for figure in figures
        if figure.startswith("validation_") and figure not in collection.chosen
        for name in (figure, *(f"{figure}@{s}" for s in outliers if is_by_set(figure)))
    )
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Round:
    """Candidates' means over some seeds, the best first. With no `seeds`, each over its own."""

    seeds: list[int]
    means: pd.Series


def contest(values: pd.DataFrame, scale: Scale) -> list[Round]:
    """Compare the candidates in the rows on the seeds in the columns. The last round's first wins.

    Seeds differ in luck, so a round uses only those that all its candidates have. If the leader
    shares further seeds with some of them, these meet again on all that they share.
    """

    def compare(rivals: pd.DataFrame) -> Round:
        shared = rivals.dropna(axis="columns")
        means = (rivals if shared.empty else shared).mean(axis="columns")
        # A tie goes to the one with more seeds, so that adding seeds to a choice confirms it.
        merit = means.round(_DIGITS) * (1 if scale.higher_is_better else -1)
        order = pd.DataFrame({"merit": merit, "seeds": rivals.count(axis="columns")})
        order = order.sort_values(["merit", "seeds"], ascending=False)
        return Round(list(shared.columns), means[order.index])

    rounds = [compare(values)]
    while True:
        further = values.loc[rounds[-1].means.index[0]].dropna().index.difference(rounds[-1].seeds)
        holders = values[further].count()
        if not (holders > 1).any():
            return rounds
        values = values[values[holders.idxmax()].notna()]
        rounds.append(compare(values))


@dataclass(frozen=True)
class Choice:
    """The best of some runs' settings. Settings go by the number that `settings` gives each run."""

    settings: pd.Series
    # For each number, the settings that set it apart.
    names: pd.Series
    rounds: list[Round]

    @property
    def tried(self) -> int:
        """How many settings had a result."""
        return len(self.rounds[0].means)

    @property
    def members(self) -> pd.Index:
        """The runs that have the chosen settings, under any seed."""
        return self.settings.index[self.settings == self.rounds[-1].means.index[0]]


def choose(collection: Collection, runs: pd.DataFrame, by: Criterion) -> Choice | None:
    """The settings with the best mean over seeds, or None while no run has a result."""
    keys = [key for key in collection.training if key != "seed"]
    # Numbered by name, so that a tie falls the same way whatever order the runs were found in.
    names = differing(runs, keys)
    settings = group_numbers(runs.loc[names.sort_values(kind="stable").index], keys)
    values = by.values[by.values.index.isin(runs.index)]
    if values.empty:
        return None
    # A run has a row for each way in which it was tested, with the same validation figure.
    by_seed = values.groupby([settings[values.index], runs.loc[values.index, "seed"]]).first()
    rounds = contest(by_seed.unstack(), by.scale)
    # An option is not stored while it has its default, so one setting may have no name.
    names = names.replace("", "the only settings" if settings.max() == 0 else "the defaults")
    return Choice(settings.sort_index(), names.groupby(settings).first(), rounds)


def _seed_list(seeds: Sequence[int]) -> str:
    """Such as `seeds 0, 1, 2`."""
    return f"seed{'s' * (len(seeds) > 1)} {listed(seeds)}" if seeds else "the seeds that each has"


def best(collection: Collection, by: str, where: Sequence[str]) -> tuple[pd.Series, str]:
    """The row of the best run of the best settings, and an account of the choice."""
    kept = matching(collection.runs, where)
    judged = criterion(collection, kept, by)
    runs = judged.runs
    _refuse_unlike_data(runs, judged.same_for_rivals)
    if not (choice := choose(collection, runs, judged)):
        raise UserError(f"no run has its {by} yet; see the status command")
    members = runs.loc[choice.members]
    finished = judged.values.reindex(members.index[members["status"] == "finished"]).dropna()
    if finished.empty:
        raise UserError(f"the best settings by {by} have no run that did not diverge")
    at = finished.idxmax() if judged.scale.higher_is_better else finished.idxmin()

    better = "higher" if judged.scale.higher_is_better else "lower"
    lines = [
        f"Choosing by {by}, where {better} is better and a diverged run counts as "
        f"{as_text(judged.scale.if_diverged)}.",
        *[f"Only runs with {' and '.join(where)}."] * bool(where),
        *(f"\n{_standings(each, choice, runs)}" for each in choice.rounds),
        "",
        *_left_out(collection, kept, judged),
        f"Chosen: {choice.names[choice.settings[at]]}.",
        f"Of {plural(members.loc[finished.index, 'seed'].nunique(), 'finished run')} with them, "
        f"seed {runs.at[at, 'seed']} is the best, at {finished[at]:.4f}. Its folder is:",
    ]
    return runs.loc[at], "\n".join(lines)


def _refuse_unlike_data(runs: pd.DataFrame, keys: list[str]) -> None:
    for key in keys:
        if len(found := runs[key].unique()) > 1:
            options = listed([f"--where {key}={value}" for value in found])
            raise UserError(f"runs that differ in {key} cannot be ranked together; add {options}")


def _standings(compared: Round, choice: Choice, runs: pd.DataFrame) -> str:
    counted = runs["seed"].isin(compared.seeds) | (not compared.seeds)
    diverged = runs["run"].where(counted & (runs["status"] == "diverged"))
    counts, shown = diverged.groupby(choice.settings).nunique(), compared.means[:_MOST_RIVALS_SHOWN]
    rows = [[f"{mean:.4f}", counts[at], choice.names[at]] for at, mean in shown.items()]
    heading = f"{plural(len(compared.means), 'setting')}, compared on {_seed_list(compared.seeds)}:"
    rest = len(compared.means) - len(shown)
    lines = [heading, columns(["mean", "diverged", "settings"], rows)]
    return "\n".join(lines + [f"and {rest} more"] * bool(rest))


def _left_out(collection: Collection, kept: pd.DataFrame, judged: Criterion) -> list[str]:
    asked, measured = set(judged.runs["run"]), set(judged.runs.loc[judged.values.index, "run"])
    lines = []
    if never := len(set(kept["run"]) - asked):
        lines.append(f"Left out: {plural(never, 'run')} for which {judged.name} was not asked.")
    if waiting := len(asked - measured):
        lines.append(
            f"INCOMPLETE: {plural(waiting, 'run')} without a result may change the choice."
        )
    return lines + collection.unreadable + collection.conflicts

"""Every run that a results folder holds or was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import read_plans
from mpt_sweep.store.reading import names_in, noting_unreadable, patiently
from mpt_sweep.store.states import StoredRun, stored_run


@dataclass
class Survey:
    """The runs of one out_dir."""

    entries: list[StoredRun] = field(default_factory=list)
    # The names of planned runs that do not count, since their code has been replaced.
    abandoned: set[str] = field(default_factory=set)
    # Damaged files that belong to no known run.
    unreadable: list[str] = field(default_factory=list)


def survey(
    out_dir: Path, *, with_abandoned: bool = False, name_parts: Sequence[str] = ()
) -> Survey:
    """The runs as their files show them. A file that cannot be read hides no other.

    With `name_parts`, only the runs whose names hold them all are read, abandoned or not.
    """

    def is_wanted(name: str) -> bool:
        return all(part in name for part in name_parts)

    if not patiently(out_dir.is_dir):
        raise UserError(f"{out_dir} is not a folder")
    found = Survey()
    trials = _latest_trials(out_dir, found.unreadable)
    planned = [stored_run(out_dir, trial) for name, trial in trials.items() if is_wanted(name)]
    found.entries = planned if with_abandoned or name_parts else _without_abandoned(planned)
    found.abandoned = {e.trial.name for e in planned} - {e.trial.name for e in found.entries}
    # Run folders that were copied here, or whose plan was deleted.
    with noting_unreadable(found.unreadable):
        for name in (name for name in names_in(out_dir / "runs") if name not in trials):
            if not is_wanted(name):
                continue
            folder = RunFolder.of(out_dir, name)
            with noting_unreadable(found.unreadable):
                if record := folder.read_record():
                    trial = Trial(run=record.run, evaluations=record.evaluations[-1:])
                    found.entries.append(StoredRun(trial, folder, record))
    if name_parts and not found.entries and not found.unreadable:
        raise UserError(f"no run in {out_dir} has {' and '.join(name_parts)} in its name")
    if not found.entries:
        raise UserError(
            found.unreadable[0]
            if found.unreadable
            else f"{out_dir} holds no runs; give the out_dir of a sweep"
        )
    return found


def _latest_trials(out_dir: Path, unreadable: list[str]) -> dict[str, Trial]:
    """Newest first. A command's evaluation stands until later ones have named all of its runs.

    So trying an OOD set on one run does not take that run out of its sweep's tables.
    """
    plans = read_plans(out_dir, unreadable).values()
    trials: dict[str, Trial] = {}
    for plan in sorted(plans, key=lambda plan: -plan.time):
        planned = plan.trials()
        replaced = all(trial.name in trials for trial in planned)
        for trial in planned:
            later = trials.get(trial.name)
            trials[trial.name] = _combine(trial, later, replaced) if later else trial
    return trials


def _combine(earlier: Trial, later: Trial, replaced: bool) -> Trial:
    evaluations = {each.protocol: each for each in later.evaluations}
    for old in earlier.evaluations:
        if new := evaluations.get(old.protocol):
            evaluations[old.protocol] = new.after(old)
        elif not replaced:
            evaluations[old.protocol] = old
    return Trial(run=later.run, evaluations=tuple(evaluations.values()))


def _without_abandoned(entries: list[StoredRun]) -> list[StoredRun]:
    """Drops the runs of code that was edited before it gave any result. Newest come first."""
    parts = [
        (entry, part)
        for entry in entries
        for part in entry.trial.run.settings.components
        if part.code
    ]
    fruitful = {part.key for entry, part in parts if entry.record or entry.damage}
    distinct = list({part.key: part for _, part in parts}.values())
    abandoned = {
        part.key
        for at, part in enumerate(distinct)
        if part.key not in fruitful and any(map(part.is_revision_of, distinct[:at]))
    }
    dropped = {entry.trial.name for entry, part in parts if part.key in abandoned}
    return [entry for entry in entries if entry.trial.name not in dropped]

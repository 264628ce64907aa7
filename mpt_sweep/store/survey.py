"""Every run that a results folder holds or was asked for."""

from dataclasses import dataclass, field
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import Job, with_detectors
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import Plan
from mpt_sweep.store.reading import Unreadable, read
from mpt_sweep.store.records import Failure, Record


@dataclass
class Entry:
    job: Job
    folder: RunFolder
    record: Record | None = None
    failure: Failure | None = None
    damage: str | None = None

    @property
    def status(self) -> str:
        """Of the training: a finished run may still lack a measurement asked for later."""
        if self.record:
            return self.record.status
        return "unreadable" if self.damage else "failed" if self.failure else "missing"

    @property
    def done(self) -> bool:
        return self.record is not None and self.record.covers(self.job.keys)

    @property
    def cause(self) -> str:
        return self.damage or (self.failure.cause if self.failure else "")


@dataclass
class Survey:
    entries: list[Entry] = field(default_factory=list)
    # Damaged files that belong to no known run.
    unreadable: list[str] = field(default_factory=list)


def look_at(out_dir: Path, job: Job) -> Entry:
    entry = Entry(job, RunFolder.of(out_dir, job.name))
    try:
        entry.record = entry.folder.read_record()
    except Unreadable as error:
        entry.damage = str(error)
    if not entry.done:
        entry.failure = entry.folder.read_failure()
    return entry


def survey(out_dir: Path) -> Survey:
    if not out_dir.is_dir():
        raise UserError(f"{out_dir} is not a folder")
    found = Survey()
    jobs = _latest_jobs(out_dir, found.unreadable)
    found.entries = _without_abandoned([look_at(out_dir, job) for job in jobs.values()])
    # Run folders that were copied here, or whose plan was deleted.
    for path in sorted(out_dir.glob("runs/*")):
        if path.name in jobs:
            continue
        folder = RunFolder(path)
        try:
            if record := folder.read_record():
                job = Job(run=record.run, evaluations=record.evaluations[-1:])
                found.entries.append(Entry(job, folder, record))
        except Unreadable as error:
            found.unreadable.append(str(error))
    if not found.entries:
        raise UserError(
            found.unreadable[0]
            if found.unreadable
            else f"{out_dir} holds no runs; give the out_dir of a sweep"
        )
    return found


def _latest_jobs(out_dir: Path, unreadable: list[str]) -> dict[str, Job]:
    """Newest first. A command's evaluation stands until later ones have named all of its runs.

    So trying an OOD set on one run does not take that run out of its sweep's tables.
    """
    plans = []
    for path in sorted(out_dir.glob("plans/[!.]*.json")):
        try:
            if plan := read(path, Plan):
                plans.append(plan)
        except Unreadable as error:
            unreadable.append(str(error))
    jobs: dict[str, Job] = {}
    for plan in sorted(plans, key=lambda plan: -plan.time):
        planned = plan.jobs()
        replaced = all(job.name in jobs for job in planned)
        for job in planned:
            later = jobs.get(job.name)
            jobs[job.name] = _combine(job, later, replaced) if later else job
    return jobs


def _combine(earlier: Job, later: Job, replaced: bool) -> Job:
    evaluations = {each.protocol: each for each in later.evaluations}
    for old in earlier.evaluations:
        if new := evaluations.get(old.protocol):
            # Not those whose code has been edited since.
            kept = (d for d in old.detectors if not any(map(d.is_revision_of, new.detectors)))
            evaluations[old.protocol] = with_detectors(new, tuple(kept))
        elif not replaced:
            evaluations[old.protocol] = old
    return Job(run=later.run, evaluations=tuple(evaluations.values()))


def _without_abandoned(entries: list[Entry]) -> list[Entry]:
    """Drops the runs of code that was edited before it gave any result. Newest come first."""
    parts = [(entry, part) for entry in entries for part in entry.job.components[:2] if part.code]
    fruitful = {part.key for entry, part in parts if entry.record or entry.damage}
    distinct = list({part.key: part for _, part in parts}.values())
    abandoned = {
        part.key
        for at, part in enumerate(distinct)
        if part.key not in fruitful and any(map(part.is_revision_of, distinct[:at]))
    }
    dropped = {entry.job.name for entry, part in parts if part.key in abandoned}
    return [entry for entry in entries if entry.job.name not in dropped]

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
    found.entries = [look_at(out_dir, job) for job in jobs.values()]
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
    """The last command to name a run decides how it is evaluated; detectors add up."""
    plans = []
    for path in sorted(out_dir.glob("plans/[!.]*.json")):
        try:
            if plan := read(path, Plan):
                plans.append(plan)
        except Unreadable as error:
            unreadable.append(str(error))
    jobs: dict[str, Job] = {}
    for plan in sorted(plans, key=lambda plan: plan.time):
        jobs |= {job.name: _keep_detectors(jobs.get(job.name), job) for job in plan.jobs()}
    return jobs


def _keep_detectors(earlier: Job | None, job: Job) -> Job:
    if earlier is None:
        return job
    detectors = {each.protocol: each.detectors for each in earlier.evaluations}
    merged = (with_detectors(each, detectors.get(each.protocol, ())) for each in job.evaluations)
    return Job(run=job.run, evaluations=tuple(merged))

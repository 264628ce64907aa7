"""The state of each run, from the files and from SLURM's queue."""

import re
from dataclasses import dataclass
from pathlib import Path

from mpt_sweep import cost
from mpt_sweep.launch.slurm import queue
from mpt_sweep.launch.slurm.submissions import (
    Submission,
    is_our_job,
    job_names,
    promised,
    submissions_in,
)
from mpt_sweep.store.claims import Owner, owner_of
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import Plan, activity_folder
from mpt_sweep.store.reading import read
from mpt_sweep.store.survey import StoredRun, survey

STATES = ("queued", "running", "finished", "diverged", "failed", "lost")


@dataclass
class RunState:
    entry: StoredRun
    state: str
    fraction: float = 0
    seconds_left: float | None = None
    cause: str = ""
    log: str | None = None

    @property
    def cost_left(self) -> float:
        return cost.core_seconds(self.entry.trial) * (1 - self.fraction)


@dataclass(frozen=True)
class SweepState:
    runs: list[RunState]
    slurm_jobs: int
    warnings: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return {state: sum(run.state == state for run in self.runs) for state in STATES}

    @property
    def progress(self) -> float:
        whole = sum(cost.core_seconds(run.entry.trial) for run in self.runs)
        return 1 - sum(run.cost_left for run in self.runs) / whole

    @property
    def seconds_left(self) -> float | None:
        """At the pace, and with the number of runs at once, of this moment."""
        running = [run for run in self.runs if run.state == "running"]
        # Pairs of seconds and the modelled cost that they cover.
        paces = [(run.seconds_left, run.cost_left) for run in running if run.seconds_left]
        longest = max((seconds for seconds, _ in paces), default=0)
        # Short runs end before they report a pace.
        paces = paces or [
            (record.train_seconds + record.evaluation_seconds, cost.core_seconds(run.entry.trial))
            for run in self.runs
            if run.state == "finished" and (record := run.entry.record)
        ]
        if not running or not paces:
            return None
        seconds, covered = map(sum, zip(*paces, strict=True))
        left = sum(run.cost_left for run in self.runs if run.state in ("queued", "running"))
        return max(longest, left * seconds / covered / len(running))


def owner_outside_slurm(folder: RunFolder) -> Owner | None:
    """For our own tasks the queue knows better: a dead node's claim stays fresh for a while."""
    owner = owner_of(folder.path)
    return None if owner is None or is_our_job(owner.slurm_job) else owner


def sweep_state(out_dir: Path) -> SweepState:
    submissions = submissions_in(out_dir)
    blind = bool(submissions) and not queue.available()
    # The queue first: a run that ends between the two looks is then seen to be done.
    live = [] if blind else queue.queued(job_names(submissions))
    held, local = promised(submissions, live), _planned_locally(out_dir)
    found = survey(out_dir)

    def state_of(entry: StoredRun) -> RunState:
        if entry.done:
            return RunState(entry, entry.status, 1)
        tasks = held.get(entry.trial.name, [])
        owner = owner_of(entry.folder.path) if tasks or blind else owner_outside_slurm(entry.folder)
        if owner:
            return RunState(entry, "running", owner.fraction, owner.seconds_left)
        if any(not submission.saw(entry.failure) for submission, _ in tasks):
            return RunState(entry, "queued")
        if entry.cause:
            log = (entry.failure.log or str(entry.folder.failure)) if entry.failure else None
            return RunState(entry, "failed", cause=entry.cause, log=log)
        return RunState(entry, "queued" if entry.trial.name in local else "lost")

    runs = [state_of(entry) for entry in found.entries]
    _explain_losses([run for run in runs if run.state == "lost"], submissions)
    unseen = ["SLURM is not on the path here, so queued runs count as lost."] if blind else []
    return SweepState(runs, len(live), found.unreadable + unseen)


def _planned_locally(out_dir: Path) -> set[str]:
    active = (path for path in out_dir.glob("plans/*.json") if owner_of(activity_folder(path)))
    plans = (read(path, Plan) for path in active)
    return {run.name for plan in plans if plan for run, _ in plan.runs}


def _explain_losses(lost: list[RunState], submissions: list[Submission]) -> None:
    unexplained = {run.entry.trial.name: run for run in lost}
    for run in lost:
        run.cause = "stopped or cancelled before it finished"
    for submission in reversed(submissions):
        if not unexplained or not (manifest := submission.manifest()):
            continue
        for number, array in enumerate(manifest.arrays):
            for index, places in enumerate(array):
                names = (manifest.plan.runs[at][0].name for at in places)
                runs = [unexplained.pop(name) for name in names if name in unexplained]
                if runs and (log := submission.log_of(number, index)):
                    cause = f"its task ended first: {_last_words(log)}"
                    for run in runs:
                        run.cause, run.log = cause, str(log)


def _last_words(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        lines = file.read().decode(errors="replace").strip().splitlines() or ["its log is empty"]
    # srun's "Exited with exit code" only repeats that something went wrong.
    telling = (line for line in reversed(lines) if re.search("error|failed", line, re.IGNORECASE))
    return next((line for line in telling if "Exited with exit code" not in line), lines[-1])

"""The state of a run, in the words that every command uses, and what is left to do."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.store.claims import Owner
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable, complaint
from mpt_sweep.store.records import Failure, Record

State = Literal[
    "queued",  # a task or a local sweep will get to it
    "running",
    "finished",
    "diverged",
    "failed",  # it raised, or its worker died
    "lost",  # the task or local sweep that had it died
    "stopped",  # that task or sweep was cancelled, or ended cleanly before it
    "missing",  # it has no result, and nothing is known to have worked on it here
    "unreadable",  # its files are damaged, or cannot be read now
]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True)
class Launch:
    """A local sweep or a SLURM task that was given runs."""

    # The time of its plan, which puts launches in order.
    asked: float
    # Of the runs that it has not done: "queued" while it lives.
    state: State
    trials: dict[str, Trial]
    cause: str = ""
    log: str | None = None
    submission: str | None = None

    def saw(self, failure: Failure | None) -> bool:
        """Whether the run failed in this launch, which will then not try it again."""
        if self.submission:
            return failed_in(self.submission, failure)
        return failure is not None and not failure.time < self.asked <= time.time()


def failed_in(submission: str, failure: Failure | None) -> bool:
    """Whether a task of the submission with this name recorded the failure."""
    return failure is not None and submission in (failure.log or "")


@dataclass
class StoredRun:
    """All that is known of one run."""

    trial: Trial
    folder: RunFolder
    record: Record | None = None
    failure: Failure | None = None
    damage: str | None = None
    # These two take SLURM's queue to know, so `launch.states.observe` fills them in.
    owner: Owner | None = None
    launches: list[Launch] = field(default_factory=list)  # oldest first

    @property
    def done(self) -> bool:
        """Whether it has its result, with every measurement that was asked for."""
        return self.record is not None and self.record.covers(self.trial.keys)

    @property
    def state(self) -> State:
        """How far the work on the run is, which may be only a measurement that was asked later."""
        if self.record and self.done:
            return self.record.status
        if self.damage:
            return "unreadable"
        if self.owner:
            return "running"
        if self.waiting_in:
            return "queued"
        if self.failure:
            return "failed"
        return self.launches[-1].state if self.launches else "missing"

    @property
    def status(self) -> State:
        """The state, except that a trained run stays finished while measurements are added."""
        return self.record.status if self.record else self.state

    @property
    def waiting_in(self) -> list[Launch]:
        """The live launches that have yet to get to it."""
        alive = (launch for launch in self.launches if launch.state == "queued")
        return [launch for launch in alive if not launch.saw(self.failure)]

    @property
    def cause(self) -> str:
        """Why it has no result, if nothing is working towards one."""
        if self.state in ("queued", "running", "finished", "diverged"):
            return ""
        reason = self.failure or (self.launches[-1] if self.launches else None)
        return self.damage or (reason.cause if reason else "")

    @property
    def log(self) -> str | None:
        """The file that says more about the cause."""
        if not self.cause or self.damage:
            return None
        if self.failure is None:
            return self.launches[-1].log
        # The launch knows where the log is now, if the folder was moved.
        logs = [each.log for each in self.launches if each.log and each.saw(self.failure)]
        return logs[-1] if logs else self.failure.log or str(self.folder.failure)

    def read_files(self) -> None:
        """Read the record and the failure, which may have changed since the last look."""
        self.record = self.failure = self.damage = None
        try:
            self.record = self.folder.read_record()
            if not self.done:
                self.failure = self.folder.read_failure()
        except Unreadable as error:
            self.damage = f"{error}. To train this run again, delete that file."
        except OSError as error:
            self.damage = complaint(error)


def stored_run(out_dir: Path, trial: Trial) -> StoredRun:
    """A run as its own files show it."""
    entry = StoredRun(trial, RunFolder.of(out_dir, trial.name))
    entry.read_files()
    return entry


class Backlog:
    """What is still to do of some trials, for a local sweep, a submission or one of its tasks."""

    def __init__(self, out_dir: Path, trials: Sequence[Trial], submission: str = "") -> None:
        """A task gives its `submission`, in which a run is tried only once."""
        self.entries = [stored_run(out_dir, trial) for trial in trials]
        self._submission = submission

    @property
    def done(self) -> int:
        return sum(entry.done for entry in self.entries)

    @property
    def given_up(self) -> set[str]:
        """The names of the runs that have already failed in this submission."""
        tried = self.entries if self._submission else []
        return {entry.trial.name for entry in tried if failed_in(self._submission, entry.failure)}

    @property
    def pending(self) -> list[StoredRun]:
        """The runs to work on. Claims share them out with whoever else has them."""
        given_up = self.given_up
        return [e for e in self.entries if not e.done and e.trial.name not in given_up]

    @property
    def unassigned(self) -> list[StoredRun]:
        """The pending runs that no task will complete and no local sweep is running."""

        def assigned(entry: StoredRun) -> bool:
            tasks = [launch for launch in entry.waiting_in if launch.submission]
            if entry.owner and not entry.owner.is_task:
                return True
            return any(task.trials[entry.trial.name].keys >= entry.trial.keys for task in tasks)

        return [entry for entry in self.pending if not assigned(entry)]

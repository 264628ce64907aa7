"""What was handed to SLURM, kept under out_dir/slurm/<name>, and what became of each task."""

import os
import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mpt_sweep import atomic
from mpt_sweep.launch.slurm.queue import Queued
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.plans import Plan
from mpt_sweep.store.reading import ABSENT, exists, names_in, noting_unreadable, patiently, read
from mpt_sweep.store.records import Stored
from mpt_sweep.store.states import Launch, State

# Lines that a task writes to its log, and that are looked for there.
STARTED = "mpt-sweep: starting on"
SETUP_FAILED = "error: this setup line failed"
MOVED = "Stopped, since the folder was moved or deleted"
GAVE_UP = "This task gave up, since its first runs all failed alike"

_LOG_TAIL_BYTES = 65536
_JOB_ENDED = r"JOB \d+ ON \S+ CANCELLED AT \S+"
_CANCELLED = re.compile(rf"{_JOB_ENDED} (\*\*\*|DUE TO SIGNAL)|{MOVED}", re.IGNORECASE)
_REQUEUED = re.compile(rf"{_JOB_ENDED} DUE TO (JOB REQUEUE|PREEMPTION)", re.IGNORECASE)
_DIED = re.compile(rf"^srun: error: \S+ task 0|^{SETUP_FAILED}", re.MULTILINE)


class Manifest(Stored):
    """The work of a submission, which its tasks read."""

    execution: Execution
    plan: Plan
    # For each array, for each of its tasks, places in the plan.
    arrays: list[list[list[int]]]


class _Paths(BaseModel):
    out_dir: Path


class _Origin(BaseModel):
    """As much of a manifest as says where it was written."""

    execution: _Paths


class _Receipt(Stored):
    """Written last: a submission without one was cut short."""

    job_ids: list[str]


@dataclass(frozen=True)
class Submission:
    """The folder of one submission."""

    folder: Path
    # Its jobs know only the path that it was submitted under. If it was "moved" from there, they
    # can do no more work. If it is a "copy", they belong to the original and must be left alone.
    place: Literal["original", "moved", "copy"] = "original"

    def job_name(self, part: int | str) -> str:
        return f"mpt-{self.folder.name}-{part}"

    def logs(self, part: int | str) -> Path:
        return self.folder / "logs" / str(part)

    def job_names(self) -> list[str]:
        """Of the jobs that are this folder's to follow and to cancel."""
        parts = [] if self.place == "copy" else names_in(self.folder / "logs")
        return [self.job_name(part) for part in parts]

    @property
    def code(self) -> Path:
        return self.folder / "code"

    def manifest(self) -> Manifest | None:
        return read(self.folder / "manifest.json", Manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        atomic.write(self.folder / "manifest.json", manifest.model_dump_json())

    def is_complete(self) -> bool:
        """Whether SLURM took all of its jobs."""
        return exists(self.folder / "receipt.json")

    def write_receipt(self, job_ids: list[str]) -> None:
        atomic.write(self.folder / "receipt.json", _Receipt(job_ids=job_ids).model_dump_json())

    def launches(
        self, live: list[Queued] | None, unfinished: Collection[str], unknown: State
    ) -> Iterator[Launch]:
        """Its tasks that are in the queue, or that had one of the `unfinished` runs.

        Without the queue, a task whose log shows no end gives its runs the state `unknown`.
        """
        alive = {(job.name, job.index) for job in live or () if self.place == "original"}
        busy = not {name for name, _ in alive}.isdisjoint(self.job_names())
        if not (busy or unfinished) or not (manifest := self.manifest()):
            return
        planned = manifest.plan.trials()
        for number, array in enumerate(manifest.arrays):
            logs = self._log_files(number)
            for index, places in enumerate(array):
                trials, log = {planned[at].name: planned[at] for at in places}, logs.get(index)
                if (self.job_name(number), index) in alive:
                    fate: tuple[State, str] = ("queued", "")
                elif any(name in unfinished for name in trials):
                    fate = self._fate(log, unknown if live is None else None)
                else:
                    continue
                (state, cause), path = fate, str(log) if log else None
                yield Launch(manifest.plan.time, state, trials, cause, path, self.folder.name)

    def _log_files(self, array: int) -> dict[int, Path]:
        """By task. An array of one is a plain job, whose log has no index in its name."""
        found = (re.fullmatch(r"\d+(?:_(\d+))?_0_log\.out", n) for n in names_in(self.logs(array)))
        return {int(match[1] or 0): self.logs(array) / match[0] for match in found if match}

    def _fate(self, log: Path | None, unknown: State | None) -> tuple[State, str]:
        text = _last_allocation(log) if log else ""
        if _CANCELLED.search(text):
            return "stopped", "its folder was moved" if MOVED in text else "its task was cancelled"
        if GAVE_UP in text:
            return "stopped", "its task gave up, since its first runs all failed alike"
        requeued = _REQUEUED.search(text)
        if requeued or not _DIED.search(text):
            # The log shows no end.
            if self.place == "copy":
                return "missing", "this folder is a copy, and its task worked in the original"
            if self.place == "moved":
                return "stopped", "its folder was moved"
            if unknown:
                return unknown, ""
            if log is None:
                return "stopped", "its task was cancelled before it began, or could not open a log"
            if requeued:
                return "stopped", "its task was preempted or requeued, and did not come back"
        return "lost", f"its task ended first: {last_words(text)}"


def _last_allocation(log: Path) -> str:
    """The end of a log, from where the task last started: a requeued task appends to it."""

    def tail() -> bytes:
        with log.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES))
            return file.read()

    try:
        text = patiently(tail).decode(errors="replace")
    except OSError as error:
        return f"its log is unreadable: {error.strerror}"
    return re.split(f"(?={STARTED}|Starting with JobEnvironment)", text)[-1]


def last_words(text: str) -> str:
    lines = text.strip().splitlines() or ["its log is empty"]
    # srun's "Exited with exit code" only repeats that something went wrong.
    telling = (line for line in reversed(lines) if re.search("error|failed", line, re.IGNORECASE))
    return next((line for line in telling if "Exited with exit code" not in line), lines[-1])


def new_submission(out_dir: Path) -> Submission:
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    return Submission(out_dir / "slurm" / name)


def submissions_in(out_dir: Path, unreadable: list[str]) -> list[Submission]:
    """Those that can be read. A line about each other one is added to `unreadable`."""
    submissions = []
    with noting_unreadable(unreadable):
        for name in names_in(out_dir / "slurm"):
            with noting_unreadable(unreadable):
                if re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{8}", name):
                    submissions.append(_located(out_dir / "slurm" / name))
    return submissions


def _located(folder: Path) -> Submission:
    names_in(folder / "logs")  # raises here, and not in every later call
    # Jobs come after the manifest, so a folder without one has none of its own.
    if origin := read(folder / "manifest.json", _Origin):
        original = origin.execution.out_dir / "slurm" / folder.name / "manifest.json"
        with suppress(PermissionError):  # such as a colleague's original
            try:
                if patiently(lambda: original.parent.samefile(folder)):
                    return Submission(folder)
                patiently(original.stat)
            except ABSENT:
                return Submission(folder, "moved")
    return Submission(folder, "copy")


def job_names(submissions: list[Submission]) -> list[str]:
    return [name for submission in submissions for name in submission.job_names()]

"""Adds to runs' files what else decides their states: claims, local sweeps and SLURM's queue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.launch.slurm import queue
from mpt_sweep.launch.slurm.queue import Queued
from mpt_sweep.launch.slurm.submissions import Submission, job_names, submissions_in
from mpt_sweep.store.claims import Claim, Owner, owner_of
from mpt_sweep.store.plans import local_launches, plan_files
from mpt_sweep.store.reading import complaint, noting_unreadable
from mpt_sweep.store.states import Launch, State, StoredRun
from mpt_sweep.store.survey import Survey, survey

_SECONDS_FOR_QUEUE = 30
# When every run is done, the queue decides no state.
_SECONDS_FOR_IDLE_QUEUE = 3


@dataclass
class Observation:
    """What was seen besides the runs."""

    # The folder's jobs, or None if the controller did not answer.
    jobs: list[Queued] | None = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def sweep_state(out_dir: Path) -> tuple[Survey, Observation]:
    """Every run that the folder holds or was asked for, each in its present state."""
    found = survey(out_dir)
    seen = observe(out_dir, found.entries)
    seen.warnings = list(dict.fromkeys(found.unreadable + seen.warnings))
    return found, seen


def observed_survey(out_dir: Path) -> Survey:
    """The runs of `sweep_state`, as the report takes them."""
    return sweep_state(out_dir)[0]


def observe(
    out_dir: Path, entries: Sequence[StoredRun], live: list[Queued] | None = None
) -> Observation:
    """Fill in who has or last had each run. SLURM is asked, unless `live` has its answer."""
    seen = Observation(live)
    unfinished = {entry.trial.name: entry for entry in entries if not entry.done}
    submissions = submissions_in(out_dir, seen.warnings)
    unknown: State = "queued"
    if live is None:
        live, unknown = _ask_queue(submissions, bool(unfinished), seen)
    launches: list[Launch] = []
    with noting_unreadable(seen.warnings):
        for path in plan_files(out_dir):
            with noting_unreadable(seen.warnings):
                launches += local_launches(path, only_live=not unfinished)
    for submission in submissions:
        with noting_unreadable(seen.warnings):
            launches += submission.launches(live, unfinished, unknown)
            if submission.place == "original" and _was_cut_short(submission):
                seen.warnings.append(
                    f"The submission {submission.folder.name} was cut short, so only some of its "
                    "jobs may be queued. Repeat the sweep's command to replace it."
                )
    by_name = {entry.trial.name: entry for entry in entries}
    for launch in sorted(launches, key=lambda launch: launch.asked):
        for name in launch.trials.keys() & by_name.keys():
            by_name[name].launches.append(launch)
    # The files last: a run that ends between two looks is then seen to be done.
    for entry in unfinished.values():
        try:
            owner = owner_of(entry.folder.path)
        except OSError as error:
            entry.damage = entry.damage or complaint(error)
            continue
        entry.owner = None if owner and live is not None and _is_gone(owner, live) else owner
        entry.read_files()
    return seen


def _ask_queue(
    submissions: list[Submission], needed: bool, seen: Observation
) -> tuple[list[Queued] | None, State]:
    """The folder's jobs, or else None and the state of the runs that tasks may still have."""
    seen.jobs = []
    if not queue.available():
        if needed and any(submission.place == "original" for submission in submissions):
            seen.warnings.append("SLURM is not on the path here, so queued runs count as missing.")
        return None, "missing"
    try:
        seconds = _SECONDS_FOR_QUEUE if needed else _SECONDS_FOR_IDLE_QUEUE
        seen.jobs = queue.queued(job_names(submissions), seconds)
    except UserError as error:
        seen.jobs = None
        guess = ", so a task counts as queued unless its log shows its end" if needed else ""
        seen.warnings.append(f"{error}{guess}.")
    return seen.jobs, "queued"


def _was_cut_short(submission: Submission) -> bool:
    # In this order, since a submitter lets go only after it has written the receipt.
    return not owner_of(submission.folder.parent) and not submission.is_complete()


def _is_gone(owner: Owner, live: list[Queued]) -> bool:
    """For our own tasks the queue knows better: a dead node's claim stays fresh for a while."""
    return owner.is_task and not any(
        job.on_a_node and job.name == owner.slurm_job and owner.slurm_index in (None, job.index)
        for job in live
    )


def free_abandoned(
    out_dir: Path, entries: Sequence[StoredRun], task: tuple[str, int] | None = None
) -> None:
    """Release the claims of tasks that SLURM has ended, so that nobody waits for them to go stale.

    A task gives its own job name and index, since any claim under them is from an earlier node.
    """
    claimed = []
    for entry in entries:
        with suppress(OSError):
            if (owner := owner_of(entry.folder.path)) and owner.is_task:
                claimed.append((entry, owner))
    if not claimed:
        return
    # The queue after the claims: a task that starts between the looks is then seen to be running.
    live = None
    with suppress(UserError):
        live = queue.queued(job_names(submissions_in(out_dir, [])), _SECONDS_FOR_QUEUE)
    for entry, owner in claimed:
        ours = (owner.slurm_job, owner.slurm_index) == task
        if ours or (live is not None and _is_gone(owner, live)):
            with suppress(OSError):
                if claim := Claim.take(entry.folder.path, dead=owner):
                    claim.release()

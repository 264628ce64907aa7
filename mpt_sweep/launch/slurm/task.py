"""One array task on a compute node: the local pool, plus a way back into the queue."""

import math
import os
from contextlib import suppress
from pathlib import Path

import submitit

from mpt_sweep.launch.allocation import this_machine
from mpt_sweep.launch.moves import StopWhenMoved
from mpt_sweep.launch.pool import run_trials
from mpt_sweep.launch.slurm import queue
from mpt_sweep.launch.slurm.submissions import GAVE_UP, MOVED, Submission
from mpt_sweep.launch.states import free_abandoned
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.store.folders import LOG_VARIABLE
from mpt_sweep.store.reading import exists, read_bytes
from mpt_sweep.store.states import Backlog
from mpt_sweep.terminal import note, plural

# One barren allocation may be bad luck, such as a slow file system.
_MOST_STALLS = 2


class TaskFailed(Exception):
    """Raised so that sacct shows the task as FAILED."""


def run_task(folder: str, array: int, index: int) -> None:
    """Do one task's share of the submission in `folder`."""
    # Replaces submitit's handlers, which ignore preemption and count time limits down.
    with StopWhenMoved(Path(folder)) as stop:
        submission, environment = Submission(Path(folder)), submitit.JobEnvironment()
        os.environ[LOG_VARIABLE] = str(environment.paths.stdout)
        manifest = submission.manifest()
        if manifest is None:
            raise TaskFailed(f"{folder} was withdrawn")
        everything = manifest.plan.trials()
        trials = [everything[at] for at in manifest.arrays[array][index]]
        execution, labels = manifest.execution, RunLabels(everything)
        backlog = Backlog(execution.out_dir, trials, submission.folder.name)
        failed, pending = backlog.given_up, {entry.trial.name for entry in backlog.pending}
        note(f"{plural(len(trials), 'run')} in this task, {len(pending)} to do.")
        if pending:
            free_abandoned(execution.out_dir, backlog.pending, (submission.job_name(array), index))
            expects_gpu = bool(os.environ.get("SLURM_GPUS_ON_NODE"))
            machine = this_machine(execution.device, trials, expects_gpu=expects_gpu)
            outcome = run_trials(
                trials, pending, execution, machine, stop, show_tracebacks=True, labels=labels
            )
            failed |= outcome.failures.keys()
            if stop() and stop.moved:
                note(f"{MOVED}: {folder}")
                raise SystemExit(1)
            if outcome.abandoned:
                note(f"{GAVE_UP}.")
            if outcome.unfinished:
                stalls = submission.logs(array) / f"{index}.stalls"
                _carry_on_later(environment.job_id, stalls, outcome.advanced)
                raise SystemExit(1)
    if failed:
        names = ", ".join(map(labels.full, sorted(failed)))
        raise TaskFailed(f"{plural(len(failed), 'run')} failed: {names}")


def _carry_on_later(job_id: str, stalls: Path, advanced: bool) -> None:
    count = 0 if advanced else 1 + (int(read_bytes(stalls) or 0) if exists(stalls) else 0)

    def ask_for_requeue() -> None:
        if not queue.is_running(job_id):
            note("Stopped by SLURM, which requeues the task unless it was cancelled.")
            return
        # Nobody is ending the job yet: this was the warning of a time limit or a preemption.
        with suppress(OSError):
            stalls.write_text(str(count))
        if count >= _MOST_STALLS:
            raise TaskFailed(f"no progress in {count} allocations in a row; raise timeout_min")
        note("Checkpoints are saved; requeueing.")
        queue.requeue(job_id)

    # However long the controller is away: it is also what enforces the time limit.
    queue.through_outage(ask_for_requeue, math.inf)

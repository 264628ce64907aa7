"""One array task on a compute node: the local pool, plus a way back into the queue."""

import os
import random
import time
from contextlib import suppress
from pathlib import Path

import submitit

from mpt_sweep.errors import UserError
from mpt_sweep.launch.allocation import this_machine
from mpt_sweep.launch.pool import run_trials
from mpt_sweep.launch.slurm import queue
from mpt_sweep.launch.slurm.submissions import Submission
from mpt_sweep.signals import StopFlag
from mpt_sweep.store.folders import LOG_VARIABLE
from mpt_sweep.store.survey import stored_run
from mpt_sweep.terminal import note, plural

# One barren allocation may be bad luck, such as a slow file system.
_MOST_STALLS = 2
_TRIES = 6


class TaskFailed(Exception):
    """Raised so that sacct shows the task as FAILED."""


def run_task(folder: str, array: int, index: int) -> None:
    # Replaces submitit's handlers, which ignore preemption and count time limits down.
    with StopFlag() as stop:
        submission, environment = Submission(Path(folder)), submitit.JobEnvironment()
        os.environ[LOG_VARIABLE] = str(environment.paths.stdout)
        manifest = submission.manifest()
        if manifest is None:
            raise TaskFailed(f"{folder} was withdrawn")
        everything = manifest.plan.trials()
        trials = [everything[at] for at in manifest.arrays[array][index]]
        entries = [stored_run(manifest.execution.out_dir, trial) for trial in trials]
        failed = {entry.trial.name for entry in entries if submission.saw(entry.failure)}
        pending = {entry.trial.name for entry in entries if not entry.done} - failed
        note(f"{plural(len(trials), 'run')} in this task, {len(pending)} to do.")
        if pending:
            execution, expects_gpu = manifest.execution, bool(os.environ.get("SLURM_GPUS_ON_NODE"))
            machine = this_machine(execution.device, trials, expects_gpu=expects_gpu)
            outcome = run_trials(trials, pending, execution, machine, stop, show_tracebacks=True)
            failed |= outcome.failures.keys()
            if outcome.unfinished:
                stalls = submission.logs(array) / f"{index}.stalls"
                _carry_on_later(environment.job_id, stalls, outcome.advanced)
                raise SystemExit(1)
    if failed:
        raise TaskFailed(f"{plural(len(failed), 'run')} failed: {', '.join(sorted(failed))}")


def _carry_on_later(job_id: str, stalls: Path, advanced: bool) -> None:
    count = 0 if advanced else 1 + (int(stalls.read_text() or 0) if stalls.exists() else 0)
    # Tasks that began together all ask at once, and a busy controller may not answer.
    for tries_left in reversed(range(_TRIES)):
        try:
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
            return
        except UserError:
            if not tries_left:
                raise
            time.sleep(random.uniform(1, 8))

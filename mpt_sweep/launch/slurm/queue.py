"""Questions and orders to SLURM. Jobs are found by name, and sacct is never needed."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection
from dataclasses import dataclass

from mpt_sweep.errors import UserError

_SECONDS_TO_SETTLE = 60


@dataclass(frozen=True)
class Queued:
    name: str
    index: int  # in its array
    state: str
    parent_id: str


def available() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue", "scontrol", "scancel")))


def _ask(*command: str) -> str:
    # These variables would filter or reformat the answer.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    except FileNotFoundError:
        raise UserError(f"SLURM's {command[0]} is not on the path") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"SLURM did not answer {command[0]}") from None
    if done.returncode:
        raise UserError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout


def array_size() -> int:
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1))


def queued(names: Collection[str]) -> list[Queued]:
    if not names:
        return []
    listing = _ask(
        "squeue",
        "--noheader",
        "--array",
        "--all",
        f"--name={','.join(names)}",
        "--format=%j %K %T %F",
    )
    rows = (line.split() for line in listing.splitlines())
    return [
        Queued(name, int(at) if at.isdigit() else 0, state, job) for name, at, state, job in rows
    ]


def settled(names: Collection[str]) -> list[Queued]:
    """A completing job may be ending or on its way back into the queue, so wait to see which."""
    deadline = time.monotonic() + _SECONDS_TO_SETTLE
    while True:
        jobs = queued(names)
        if time.monotonic() > deadline or all(job.state != "COMPLETING" for job in jobs):
            return jobs
        time.sleep(0.5)


def cancel(names: Collection[str]) -> int:
    jobs = queued(names)
    # Newest first, or the end of an array would release the jobs that wait for it.
    for job_id in sorted({job.parent_id for job in jobs}, key=int, reverse=True):
        _ask("scancel", "--quiet", job_id)
    return len(jobs)


def is_running(job_id: str) -> bool:
    return _ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").split() == ["RUNNING"]


def requeue(job_id: str) -> None:
    _ask("scontrol", "requeue", job_id)

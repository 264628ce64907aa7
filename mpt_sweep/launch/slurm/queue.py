"""Questions and orders to SLURM. Jobs are found by name, and sacct is never needed."""

import os
import random
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from mpt_sweep.errors import UserError
from mpt_sweep.terminal import note

T = TypeVar("T")

OUTAGE_SECONDS = 90.0
_SECONDS_TO_SETTLE = 60
_SECONDS_TO_ANSWER = 120.0
_NO_ANSWER = re.compile(
    r"Unable to contact|Socket timed out|Zero Bytes|Connection (refused|reset|timed out)"
    r"|Communication \w+ failure|Transport endpoint|standby mode|temporarily unavailable"
    r"|Unexpected message received",
    re.IGNORECASE,
)
# These would change what a command does, whom it asks, or how it answers.
_OPTION_VARIABLES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SCONTROL_")
# These only say where the cluster is, who asks, and who may read the logs.
_ACCESS_VARIABLES = ("SLURM_CONF", "SLURM_JWT", "SLURM_SACK", "SLURM_UMASK")


class NoAnswer(UserError):
    """SLURM's controller is down or too busy. An order may or may not have reached it."""


@dataclass(frozen=True)
class Queued:
    """A job, or one task of an array, that is still in the queue."""

    name: str
    index: int  # in its array
    state: str
    parent_id: str

    @property
    def on_a_node(self) -> bool:
        return not self.state.startswith(("PENDING", "REQUEUE", "SPECIAL_EXIT", "RESV_DEL"))


def available() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue", "scontrol", "scancel")))


def plain_environment() -> dict[str, str]:
    """This process's environment, without the variables that SLURM's commands take as options."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_ACCESS_VARIABLES) or not name.startswith(_OPTION_VARIABLES)
    }


def raise_if_unanswered(complaint: str) -> None:
    """Raise NoAnswer if this is how a command says that it did not reach the controller."""
    if _NO_ANSWER.search(complaint):
        raise NoAnswer(f"SLURM's controller does not answer ({complaint.strip().splitlines()[-1]})")


def ask(
    *command: str, seconds: float = _SECONDS_TO_ANSWER, environment: dict[str, str] | None = None
) -> str:
    """Run one of SLURM's commands, and return what it prints."""
    environment = environment or plain_environment()
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=seconds
        )
    except FileNotFoundError:
        raise UserError(f"SLURM's {command[0]} is not on the path") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"SLURM's controller does not answer {command[0]}") from None
    if done.returncode:
        raise_if_unanswered(complaint := done.stderr or done.stdout)
        raise UserError(f"{command[0]} failed: {' '.join(complaint.split())}")
    return done.stdout


def through_outage(action: Callable[[], T], seconds: float | None = None) -> T:
    """Call `action` until the controller answers, for OUTAGE_SECONDS unless told otherwise."""
    deadline = None
    while True:
        try:
            return action()
        except NoAnswer as error:
            if deadline is None:
                deadline = time.monotonic() + (OUTAGE_SECONDS if seconds is None else seconds)
                note(f"{error}; trying again.")
            if time.monotonic() >= deadline:
                raise
        # Tasks that began together all ask at once, which can be why it does not answer.
        time.sleep(random.uniform(1, 4))


def array_size() -> int:
    """The most tasks that one array may have."""
    config = ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1))


def queued(names: Collection[str], seconds: float = _SECONDS_TO_ANSWER) -> list[Queued]:
    """The jobs of these names that are waiting or running."""
    if not names:
        return []
    options = ("--noheader", "--array", "--all", "--format=%j %K %T %F")
    listing = ask("squeue", *options, f"--name={','.join(names)}", seconds=seconds)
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
    """End the jobs of these names, wait until they have saved, and say how many there were."""
    jobs = queued(names)
    # Newest first, or the end of an array would release the jobs that wait for it.
    for job_id in sorted({job.parent_id for job in jobs}, key=int, reverse=True):
        ask("scancel", "--quiet", job_id)
    if jobs:
        settled(names)
    return len(jobs)


def is_running(job_id: str) -> bool:
    state = ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip()
    return state in ("RUNNING", "SIGNALING")


def requeue(job_id: str) -> None:
    ask("scontrol", "requeue", job_id)

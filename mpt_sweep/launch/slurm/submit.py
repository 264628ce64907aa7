"""Hands SLURM what is neither finished, queued nor running: all of it, or none."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from mpt_sweep.errors import UserError
from mpt_sweep.launch.slurm import packing, queue, scripts, snapshot
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.launch.slurm.submissions import (
    Manifest,
    Submission,
    job_names,
    new_submission,
    promised,
    submissions_in,
)
from mpt_sweep.launch.slurm.task import run_task
from mpt_sweep.launch.states import owner_outside_slurm
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.plans import Plan, save_plan
from mpt_sweep.store.survey import stored_run
from mpt_sweep.terminal import note

_USUAL_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class Submitted:
    done: int
    under_way: int
    runs: int = 0
    tasks: int = 0
    job_ids: tuple[str, ...] = ()  # the arrays', then the report's
    folder: Path | None = None


def check_ready(execution: Execution) -> None:
    if not queue.available():
        raise UserError(
            "there is no SLURM here (sbatch is not on the path); submit from a login node, "
            "or leave out hydra/launcher=slurm to run on this machine"
        )
    # sbatch and submitit expand these in log paths, and a colon would split PYTHONPATH.
    if unsafe := set(str(execution.out_dir)) & set("%\\:\n"):
        raise UserError(f"for SLURM, out_dir cannot contain {min(unsafe)!r}: {execution.out_dir}")


def submitter_claim(out_dir: Path) -> Claim:
    """Submitters and cancellers take turns, so that each sees all that the other did."""
    told = False
    while not (claim := Claim.take(out_dir / "slurm")):
        if not told:
            note("Waiting for another command that is submitting to this folder.")
        told = True
        time.sleep(0.3)
    return claim


def preview(trials: Sequence[Trial], execution: Execution, site: Site) -> Iterator[str]:
    submission = new_submission(execution.out_dir)
    try:
        size = queue.array_size()
    except UserError:
        size = _USUAL_ARRAY_SIZE
        note(f"SLURM did not answer here, so MaxArraySize is taken to be {size}.")
    arrays = packing.split(len(packing.pack(trials, site)), size, site.array_parallelism)
    ids = [f"ARRAY_{number}" for number in range(len(arrays))]
    for number, array in enumerate(arrays):
        parameters = scripts.array_parameters(site, submission, number, array, _after(array, ids))
        yield scripts.script(submission.logs(number), parameters, len(array.tasks))
    yield scripts.script(
        submission.logs("report"), scripts.report_parameters(site, submission, ids)
    )


def _after(array: packing.Array, ids: list[str]) -> list[str]:
    return [] if array.after is None else [ids[array.after]]


def submit(
    trials: Sequence[Trial], execution: Execution, site: Site, write_report: Callable[[str], None]
) -> Submitted:
    out_dir = execution.out_dir
    with submitter_claim(out_dir):
        # A submitter that was killed may have queued tasks whose work it never wrote.
        for submission in submissions_in(out_dir):
            if submission.job_ids() is None:
                _withdraw(submission)
        earlier = submissions_in(out_dir)
        # The queue first: a run that ends between the two looks is then seen to be done.
        live = queue.settled(job_names(earlier))
        held = promised(earlier, live)
        waiting = [entry for trial in trials if not (entry := stored_run(out_dir, trial)).done]
        pending = [
            entry.trial
            for entry in waiting
            if not owner_outside_slurm(entry.folder)
            and not any(
                trial.keys >= entry.trial.keys and not submission.saw(entry.failure)
                for submission, trial in held.get(entry.trial.name, ())
            )
        ]
        done, under_way = len(trials) - len(waiting), len(waiting) - len(pending)
        if not pending:
            save_plan(out_dir, trials)
            return Submitted(done, under_way)
        submission, tasks = new_submission(out_dir), packing.pack(pending, site)
        try:
            ids = _submit_arrays(submission, pending, tasks, execution, site)
            save_plan(out_dir, trials)
            others = sorted({job.parent_id for job in live if not job.name.endswith("report")})
            parameters = scripts.report_parameters(site, submission, ids + others)
            ids.append(_sbatch(submission, "report", parameters, write_report, [str(out_dir)]))
            submission.write_receipt(ids)
        except BaseException:
            _withdraw(submission)
            raise
        return Submitted(done, under_way, len(pending), len(tasks), tuple(ids), submission.folder)


def _withdraw(submission: Submission) -> None:
    queue.cancel(submission.job_names())
    shutil.rmtree(submission.folder, ignore_errors=True)


def _submit_arrays(
    submission: Submission,
    trials: Sequence[Trial],
    tasks: list[list[int]],
    execution: Execution,
    site: Site,
) -> list[str]:
    arrays = packing.split(len(tasks), queue.array_size(), site.array_parallelism)
    snapshot.freeze(trials, submission.code)
    places = [[tasks[at] for at in array.tasks] for array in arrays]
    submission.write_manifest(Manifest(execution=execution, plan=Plan.of(trials), arrays=places))
    ids: list[str] = []
    for number, array in enumerate(arrays):
        parameters = scripts.array_parameters(site, submission, number, array, _after(array, ids))
        size = len(array.tasks)
        arguments = ([os.fspath(submission.folder)] * size, [number] * size, range(size))
        ids.append(_sbatch(submission, number, parameters, run_task, *arguments))
    return ids


def _sbatch(
    submission: Submission,
    part: int | str,
    parameters: dict[str, Any],
    function: Callable[..., None],
    *arguments: Sequence[object],
) -> str:
    # The folder comes first, since it is how a job is found again by name.
    submission.logs(part).mkdir(parents=True)
    executor = submitit.SlurmExecutor(submission.logs(part))
    executor.update_parameters(**parameters)
    try:
        with _outside_allocation():
            return executor.map_array(function, *arguments)[0].job_id.partition("_")[0]
    except FailedJobError as error:
        hint = " Its options can be set in report_parameters." if part == "report" else ""
        what = "the report job" if part == "report" else "the runs"
        reason = " ".join(str(error).replace("sbatch: error:", "").split())
        raise UserError(f"sbatch refused {what}, so nothing is queued: {reason}.{hint}") from None


@contextmanager
def _outside_allocation() -> Iterator[None]:
    """An interactive allocation's variables would leak into the new jobs."""
    # submitit also clears those that say which cluster is meant.
    kept = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SLURM_JWT"))}
    with submitit.helpers.clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext():
        os.environ.update(kept)
        yield


def cancel(out_dir: Path) -> int:
    if not submissions_in(out_dir):
        return 0
    with submitter_claim(out_dir):
        names = job_names(submissions_in(out_dir))
        count = queue.cancel(names)
        queue.settled(names)
    return count

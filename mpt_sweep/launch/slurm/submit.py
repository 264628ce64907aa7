"""Hands SLURM what is neither finished, queued nor running: all of it, or none."""

import os
import re
import shutil
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from mpt_sweep.errors import UserError
from mpt_sweep.launch.slurm import packing, queue, scripts, snapshot
from mpt_sweep.launch.slurm.queue import NoAnswer
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.launch.slurm.submissions import (
    Manifest,
    Submission,
    job_names,
    new_submission,
    submissions_in,
)
from mpt_sweep.launch.slurm.task import run_task
from mpt_sweep.launch.states import observe
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.plans import Plan, plan_files, save_plan, time_of
from mpt_sweep.store.reading import exists
from mpt_sweep.store.states import Backlog
from mpt_sweep.terminal import note, plural

_USUAL_ARRAY_SIZE = 1001
# The reasons that sbatch gives for an association's, an account's or a QOS's limit on jobs.
_JOB_LIMIT = re.compile(r"\w*(Max|Grp)Submit\w*")


class OverJobLimit(Exception):
    """sbatch refused a job because too many are queued."""


@dataclass(frozen=True)
class Submitted:
    """Counts of a command's runs, and the jobs that it queued."""

    done: int
    under_way: int
    runs: int = 0
    tasks: int = 0
    job_ids: tuple[str, ...] = ()  # the arrays', then the report's
    folder: Path | None = None


def check_ready(execution: Execution) -> None:
    """Refuse early what could never be submitted from here."""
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
    """The batch scripts that `submit` would hand to sbatch."""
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
    """Queue the trials that nobody has, and a job that calls `write_report` after them."""
    out_dir = execution.out_dir
    out_dir.mkdir(parents=True, exist_ok=True)
    with submitter_claim(out_dir):
        earlier_plans = plan_files(out_dir)
        # First, so that `status` knows of the runs however this command ends.
        plan_file = save_plan(out_dir, trials)
        try:
            return queue.through_outage(
                lambda: _submit_unassigned(
                    trials, time_of(plan_file), execution, site, write_report
                )
            )
        except BaseException as error:
            if unfinished := _cut_short(out_dir):
                note(
                    f"The submission {unfinished[-1].folder.name} was cut short, and some of its "
                    "jobs may be queued. Repeating the command replaces it; `cancel` ends it."
                )
            elif plan_file not in earlier_plans:
                plan_file.unlink(missing_ok=True)
            if isinstance(error, NoAnswer) and not unfinished:
                raise UserError(f"{error}, so nothing was submitted") from None
            raise


def _cut_short(out_dir: Path) -> list[Submission]:
    return [
        submission for submission in submissions_in(out_dir, []) if not submission.is_complete()
    ]


def _withdraw(submission: Submission) -> None:
    queue.cancel(submission.job_names())
    shutil.rmtree(submission.folder, ignore_errors=True)


def _submit_unassigned(
    trials: Sequence[Trial],
    asked: float,
    execution: Execution,
    site: Site,
    write_report: Callable[[str], None],
) -> Submitted:
    out_dir = execution.out_dir
    # Their submitter was killed or lost the controller, so tasks may lack their work.
    for submission in _cut_short(out_dir):
        _withdraw(submission)
    backlog, live = Backlog(out_dir, trials), []
    if backlog.pending:
        earlier = submissions_in(out_dir, [])
        queue.cancel(job_names([each for each in earlier if each.place == "moved"]))
        live = queue.settled(job_names(earlier))
        for warning in observe(out_dir, backlog.entries, live).warnings:
            note(warning)
    wanted = [entry.trial for entry in backlog.unassigned]
    under_way = len(backlog.pending) - len(wanted)
    if not wanted:
        return Submitted(backlog.done, under_way)
    others = sorted({job.parent_id for job in live if not job.name.endswith("report")})
    while True:
        submission, tasks = new_submission(out_dir), packing.pack(wanted, site)
        try:
            ids = _submit_arrays(submission, asked, wanted, tasks, execution, site)
            parameters = scripts.report_parameters(site, submission, ids + others)
            ids.append(sbatch(site, submission, "report", parameters, write_report, [str(out_dir)]))
            submission.write_receipt(ids)
        except OverJobLimit as limit:
            _withdraw(submission)
            site = _within_job_limit(site, submission, len(tasks), str(limit))
        except NoAnswer:
            raise
        except BaseException:
            with suppress(NoAnswer):
                _withdraw(submission)
            raise
        else:
            counts = (backlog.done, under_way, len(wanted), len(tasks))
            return Submitted(*counts, tuple(ids), submission.folder)


def _within_job_limit(site: Site, submission: Submission, refused: int, limit: str) -> Site:
    """The site with a `max_tasks` that SLURM accepts.

    It is found by trial, since only SLURM knows all limits that apply and all jobs that count.
    """
    parameters = scripts.array_parameters(site, submission, 0, packing.Array(range(1), 1, None), [])
    with tempfile.NamedTemporaryFile("w") as file:
        print(scripts.script(submission.logs(0), parameters), file=file, flush=True)

        def is_too_many(jobs: int) -> bool:
            command = ("sbatch", "--test-only", f"--array=0-{jobs - 1}")
            try:
                queue.ask(*command, file.name, environment=scripts.sbatch_environment(site))
            except NoAnswer:
                raise
            except UserError as error:
                return _JOB_LIMIT.search(str(error)) is not None
            return False

        room = bisect_left(range(1, min(refused, queue.array_size()) + 1), True, key=is_too_many)
    if room < 2:
        raise UserError(
            f"SLURM's limit on queued jobs ({limit}) has no room for a task and the report job, "
            "even with max_tasks=1, so nothing is queued; repeat when some of your jobs have ended"
        )
    note(f"SLURM has room for {plural(room, 'more job')} ({limit}), so max_tasks is {room - 1}.")
    return site.model_copy(update={"max_tasks": room - 1})


def _submit_arrays(
    submission: Submission,
    asked: float,
    trials: Sequence[Trial],
    tasks: list[list[int]],
    execution: Execution,
    site: Site,
) -> list[str]:
    arrays = packing.split(len(tasks), queue.array_size(), site.array_parallelism)
    # Never with its parents, which would bring back an out_dir that was moved away.
    submission.folder.mkdir()
    snapshot.freeze(trials, submission.code)
    places = [[tasks[at] for at in array.tasks] for array in arrays]
    plan = Plan.of(trials, asked)
    submission.write_manifest(Manifest(execution=execution, plan=plan, arrays=places))
    ids: list[str] = []
    for number, array in enumerate(arrays):
        parameters = scripts.array_parameters(site, submission, number, array, _after(array, ids))
        size = len(array.tasks)
        arguments = ([os.fspath(submission.folder)] * size, [number] * size, range(size))
        ids.append(sbatch(site, submission, number, parameters, run_task, *arguments))
    return ids


def sbatch(
    site: Site,
    submission: Submission,
    part: int | str,
    parameters: dict[str, Any],
    function: Callable[..., None],
    *arguments: Sequence[object],
) -> str:
    # The folder comes first, since it is how a job is found again by name.
    submission.logs(part).parent.mkdir(exist_ok=True)
    submission.logs(part).mkdir()
    executor = submitit.SlurmExecutor(submission.logs(part))
    executor.update_parameters(**parameters)
    try:
        with _environment(scripts.sbatch_environment(site, report=part == "report")):
            return executor.map_array(function, *arguments)[0].job_id.partition("_")[0]
    except FailedJobError as error:
        queue.raise_if_unanswered(str(error))
        if limit := _JOB_LIMIT.search(str(error)):
            raise OverJobLimit(limit[0]) from None
        hint = " Its options can be set in report_parameters." if part == "report" else ""
        what = "the report job" if part == "report" else "the runs"
        reason = " ".join(str(error).replace("sbatch: error:", "").split())
        raise UserError(f"sbatch refused {what}, so nothing is queued: {reason}.{hint}") from None


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """submitit starts sbatch in this process's environment."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name not in variables}
    try:
        yield
    finally:
        os.environ.update(hidden)


def cancel(out_dir: Path) -> int:
    """End the jobs that work in this folder, and say how many there were."""
    unreadable: list[str] = []
    if not exists(out_dir / "slurm"):
        return 0
    with submitter_claim(out_dir):
        names = job_names(submissions_in(out_dir, unreadable))
        try:
            count = queue.through_outage(lambda: queue.cancel(names))
        except NoAnswer as error:
            raise UserError(f"{error}, so jobs may be left; cancel again later") from None
    if unreadable:
        raise UserError(
            f"{unreadable[0]}; so that submission's jobs, if any, need scancel. "
            f"{plural(count, 'other job')} cancelled."
        )
    return count

"""The check of a machine as one SLURM job, with the settings that a sweep's tasks would have."""

import os
import time
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.launch.check import Workload, check_here
from mpt_sweep.launch.slurm import packing, queue, scripts, snapshot
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.launch.slurm.submissions import Submission, last_words, new_submission
from mpt_sweep.launch.slurm.submit import OverJobLimit, check_ready, sbatch
from mpt_sweep.specs.requests import Execution
from mpt_sweep.terminal import note

_MOST_MINUTES = 20
_SECONDS_BETWEEN_LOOKS = 3


def check_on_a_node(workload: Workload, execution: Execution, site: Site) -> str:
    """Submit the check, wait for it, and return its answer. Leaving early cancels it."""
    check_ready(execution)
    # Not under slurm/, where it would be taken for a part of the sweep.
    name = new_submission(execution.out_dir).folder.name
    submission = Submission(execution.out_dir / "checks" / name)
    submission.folder.mkdir(parents=True)
    snapshot.freeze([], submission.code)
    site = site.model_copy(update={"timeout_min": min(site.timeout_min, _MOST_MINUTES)})
    parameters = scripts.array_parameters(site, submission, 0, packing.Array(range(1), 1, None), [])
    answer, names = submission.folder / "answer.txt", [submission.job_name(0)]
    try:
        job = sbatch(site, submission, 0, parameters, _run, [workload], [execution], [answer])
        note(f"Waiting for job {job}. Ctrl-C cancels it.")
        while queue.through_outage(lambda: queue.queued(names)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    except OverJobLimit as limit:
        raise UserError(f"SLURM has no room for another job of yours ({limit})") from None
    except KeyboardInterrupt:
        queue.cancel(names)
        raise
    # A listing, since NFS may remember that the file was not there.
    if answer not in submission.folder.iterdir():
        log = next(submission.logs(0).glob("*_log.out"), None)
        said = last_words(log.read_text(errors="replace")) if log else "it was cancelled"
        raise UserError(f"job {job} ended without an answer: {said}" + f"\n  see {log}" * bool(log))
    text = answer.read_text("utf-8")
    if text.startswith("error: "):
        raise UserError(text.removeprefix("error: "))
    return text


def _run(workload: Workload, execution: Execution, answer: Path) -> None:
    try:
        text = "\n".join(check_here(workload, execution, "SLURM_GPUS_ON_NODE" in os.environ))
    except UserError as error:
        text = f"error: on {os.uname().nodename}, {error}"
    answer.write_text(text, "utf-8")

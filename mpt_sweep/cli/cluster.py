"""Submitting to SLURM, waiting for it, and the `cancel` command."""

import shlex
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from mpt_sweep.cli import status, summary
from mpt_sweep.errors import UserError
from mpt_sweep.launch.slurm import submit as slurm
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.launch.states import observe, observed_survey, sweep_state
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution, absolute
from mpt_sweep.store.states import Backlog
from mpt_sweep.terminal import note, plural

# Looks grow rarer, since each one asks the controller and reads every record.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0


def write_report(out_dir: str) -> None:
    """The last job of a submission."""
    from mpt_sweep.report.build import build_report

    print(build_report([Path(out_dir)], look=observed_survey))


def print_scripts(trials: Sequence[Trial], execution: Execution, site: Site) -> None:
    for script in slurm.preview(trials, execution, site) if trials else ():
        print(f"\n{'-' * 30} batch script {'-' * 30}\n{script}")


def submit(trials: Sequence[Trial], execution: Execution, site: Site) -> int:
    """Submit what is left of the trials, say what was done, and return the exit status."""
    sent, folder = slurm.submit(trials, execution, site, write_report), execution.out_dir
    print(
        f"{plural(len(trials), 'run')}: {sent.done} done already, "
        f"{sent.under_way} queued or running, {sent.runs} submitted."
    )
    if sent.runs:
        *arrays, report = sent.job_ids
        print(
            f"{plural(sent.tasks, 'task')} in job {', '.join(arrays)}; logs in {sent.folder}/logs"
        )
        print(f"When they end, job {report} writes {folder / 'report'}")
    if sent.done == len(trials):
        print(summary.results(Backlog(folder, trials).entries))
    elif site.wait:
        return _wait(trials, folder)
    else:
        print(f"To follow them: python -m mpt_sweep status {shlex.quote(str(folder))}")
    return 0


def _wait(trials: Sequence[Trial], out_dir: Path) -> int:
    note("Waiting. Ctrl-C stops the waiting, not the jobs.")
    pause, shown = _FIRST_PAUSE_SECONDS, ""
    while True:
        found, seen = sweep_state(out_dir)
        # No jobs at all is not the same as no answer about them.
        if seen.jobs == [] and not any(entry.state == "running" for entry in found.entries):
            break
        if (lines := "\n".join([status.headline(found.entries), *seen.warnings])) != shown:
            note(shown := lines)
        time.sleep(pause)
        pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
    ours = Backlog(out_dir, trials).entries
    observe(out_dir, ours, [])
    print(summary.results(ours))
    return 0 if all(entry.done for entry in ours) else 1


def cancel(parser: ArgumentParser, arguments: list[str]) -> int:
    """End the SLURM jobs of the sweep in a folder, and no others. Checkpoints are kept."""
    parser.add_argument("dir", type=Path, help="the sweep's out_dir")
    out_dir = absolute(parser.parse_args(arguments).dir)
    if not (out_dir / "plans").is_dir() and not (out_dir / "slurm").is_dir():
        raise UserError(f"{out_dir} holds no sweep")
    count = slurm.cancel(out_dir)
    print(f"Cancelled {plural(count, 'SLURM job')}. Repeat the sweep's command to carry on.")
    return 0

"""The default command, and `prepare`: from overrides to finished or submitted runs."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from mpt_sweep import processes
from mpt_sweep.cli import summary
from mpt_sweep.cli.tensorboard import prepare_tensorboard
from mpt_sweep.errors import UserError
from mpt_sweep.installation import code_version
from mpt_sweep.launch.allocation import this_machine
from mpt_sweep.launch.moves import StopWhenMoved
from mpt_sweep.launch.pool import Outcome, run_trials
from mpt_sweep.launch.slurm.site import Site, load_site
from mpt_sweep.launch.states import free_abandoned, observe
from mpt_sweep.planning.compose import Composed, compose, show_if_asked
from mpt_sweep.planning.hydra_errors import refuse_plugins, unsupported
from mpt_sweep.planning.preflight import preflight
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.event_files import require_tensorboard
from mpt_sweep.store.plans import announce_sweep, save_plan
from mpt_sweep.store.reading import exists
from mpt_sweep.store.records import Failure
from mpt_sweep.store.states import Backlog, StoredRun
from mpt_sweep.terminal import listed, note, plural


@dataclass(frozen=True)
class Swept:
    """What a command planned, and how it ended."""

    trials: list[Trial]
    execution: Execution
    exit_status: int = 0

    @property
    def stopped_by(self) -> int | None:
        """The signal that stopped it, if one did."""
        return self.exit_status - 128 if self.exit_status > 128 else None


def through_hydra(arguments: list[str], *, prepare_only: bool = False) -> int:
    """The command line's way in."""
    if show_if_asked(arguments):
        return 0
    return run_sweep(arguments, prepare_only=prepare_only).exit_status


def site_of(composed: Composed) -> Site | None:
    """The SLURM settings, or None for a local sweep."""
    settings, site_file = dict(composed.launcher), composed.execution.site
    name = settings.pop("name", choice := composed.launcher_choice)
    if name == "slurm":
        return load_site(settings, site_file, composed.launcher_overridden)
    if name not in ("local", "basic"):
        raise unsupported("launcher", choice)
    if site_file:
        raise UserError("site=... holds SLURM settings; add hydra/launcher=slurm to use them")
    return None


def run_sweep(arguments: Sequence[str], *, prepare_only: bool = False) -> Swept:
    """Plan what the overrides ask for, and run or submit whatever of it is still to do."""
    refuse_plugins(arguments)
    composed = compose(arguments)
    execution, site = composed.execution, site_of(composed)
    if execution.tensorboard:
        require_tensorboard()
    if site:
        from mpt_sweep.cli import cluster
        from mpt_sweep.launch.slurm.submit import check_ready

        if not (execution.dry_run or prepare_only):
            check_ready(execution)
    elif not (execution.dry_run or prepare_only or execution.out_dir.exists()):
        processes.warm_up()  # there is surely work, so torch may load while the data is decoded
    trials, notes = make_trials(composed.points, execution)
    print(summary.describe_data(trials, notes), flush=True)
    backlog = Backlog(execution.out_dir, trials)
    if execution.dry_run:
        for warning in observe(execution.out_dir, backlog.entries).warnings:
            note(warning)
        listing, pending = summary.dry_run(backlog, execution.out_dir)
        print(listing)
        if site:
            cluster.print_scripts(pending, execution, site)
        return Swept(trials, execution)
    if prepare_only:
        preflight(trials)
        print(f"The data for {plural(len(trials), 'run')} is ready in {execution.cache}")
        return Swept(trials, execution)
    _note_other_versions(backlog.entries)
    preflight([entry.trial for entry in backlog.pending])
    if backlog.pending and not exists(execution.cache):
        raise UserError(f"{execution.cache} was moved or deleted while the sweep was starting")
    if execution.tensorboard:
        print(prepare_tensorboard(execution.out_dir, backlog.entries), flush=True)
    if site:
        return Swept(trials, execution, cluster.submit(trials, execution, site))
    return Swept(trials, execution, _run_here(backlog, execution))


def _note_other_versions(stored: Sequence[StoredRun]) -> None:
    others = [
        found
        for run in stored
        if run.record and (found := {*run.record.made_by} - {code_version()})
    ]
    if others:
        note(
            f"Other code than this mpt-sweep ({code_version()}) made {len(others)} of these runs: "
            f"{listed(sorted(set().union(*others)))}. They are kept; to train them with this "
            "code, use another out_dir."
        )


def _run_here(backlog: Backlog, execution: Execution) -> int:
    out_dir, outcome, pending = execution.out_dir, Outcome(), backlog.pending
    trials = [entry.trial for entry in backlog.entries]
    plan_file = save_plan(out_dir, trials)
    trained = sum(entry.record is not None for entry in pending)
    print(
        f"{plural(len(trials), 'run')}: {backlog.done} done already, {len(pending)} to run"
        + (f", of which {trained} only to be measured." if trained else "."),
        flush=True,
    )
    if pending:
        with StopWhenMoved(out_dir) as stop, announce_sweep(plan_file):
            free_abandoned(out_dir, pending)
            machine = this_machine(execution.device, [entry.trial for entry in pending])
            names = {entry.trial.name for entry in pending}
            outcome = run_trials(trials, names, execution, machine, stop)
        if stop.moved:
            note(f"Stopped, since {out_dir} was moved or deleted. Repeat with its new out_dir.")
            return 1
        for entry in pending:
            entry.read_files()
        if unfinished := [entry for entry in pending if not entry.done]:
            observe(out_dir, unfinished)
        for entry in unfinished:
            if entry.trial.name in outcome.failures and not entry.failure:  # as on a full disk
                cause = outcome.failures[entry.trial.name]
                entry.failure = Failure(cause=cause, traceback="", time=0, log=None)
    print(summary.results(backlog.entries))
    if outcome.unfinished:
        note("Stopped. Repeat the command to carry on from the checkpoints.")
        return 128 + stop.received[0]
    folder, several = shlex.quote(str(out_dir)), len(trials) > 1
    print(f"For one run in full: python -m mpt_sweep show {folder}" + " KEY=VALUE ..." * several)
    if several and any(trial.validation for trial in trials):
        print(f"To choose by validation: python -m mpt_sweep best {folder}")
    print(f"For tables and figures: python -m mpt_sweep report {folder}")
    return 1 if outcome.failures else 0

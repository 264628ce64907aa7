"""The default command, and `prepare`: from overrides to finished or submitted runs."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpt_sweep.cli import summary
from mpt_sweep.errors import UserError
from mpt_sweep.launch.allocation import this_machine
from mpt_sweep.launch.pool import Outcome, run_trials
from mpt_sweep.launch.slurm.site import Site, load_site
from mpt_sweep.planning import config_files, grid
from mpt_sweep.planning.hydra_errors import explain_hydra
from mpt_sweep.planning.points import parse_points
from mpt_sweep.planning.preflight import preflight
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.runner.signals import StopFlag
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import Trial
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.plans import activity_folder, save_plan
from mpt_sweep.store.survey import stored_run
from mpt_sweep.terminal import note, plural


def through_hydra(arguments: list[str], *, prepare_only: bool = False) -> int:
    status: list[int] = []

    def task(master: DictConfig, *sweep: Any) -> None:
        if not sweep:
            raise UserError("mpt-sweep needs its own sweeper; do not override hydra/sweeper")
        status.append(_sweep(master, *sweep, prepare_only=prepare_only))

    config_files.install_reader()
    # A single run is a grid of one, so -m is implied, except where Hydra only shows something.
    arguments = [each for each in arguments if each not in ("-m", "--multirun", "-r", "--run")]
    flags = get_args_parser().parse_known_args(arguments)[0]
    if not (flags.cfg or flags.info or flags.shell_completion):
        arguments.insert(0, "--multirun")
    sys.argv = ["python -m mpt_sweep", *map(_quote_accents, arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach this function
    entry = hydra.main(str(config_files.CONF_DIR), "config", version_base="1.3")
    try:
        entry(task)()
    except (HydraException, OmegaConfBaseException) as error:
        raise explain_hydra(error) from None
    return status[0] if status else 0


def _quote_accents(argument: str) -> str:
    """Hydra's grammar takes only ASCII outside quotes."""
    key, equals, value = argument.partition("=")
    if not equals or argument.startswith("-") or "'" in value or '"' in value:
        return argument
    return f"{key}=" + re.sub(
        r"[^,\[\]]*[^\x00-\x7f][^,\[\]]*", lambda m: f"'{m[0].strip()}'", value
    )


def _site(master: DictConfig, execution: Execution) -> Site | None:
    launcher = OmegaConf.to_container(master.hydra.launcher, resolve=True)
    choice = master.hydra.runtime.choices["hydra/launcher"]
    assert isinstance(launcher, dict)
    settings = {str(key): value for key, value in launcher.items()}
    name = settings.pop("name", choice)
    if name == "slurm":
        typed = (
            re.match(r"\+*hydra\.launcher\.([\w.-]+)=", line)
            for line in master.hydra.overrides.hydra
        )
        return load_site(settings, execution.site, [match[1] for match in typed if match])
    if name not in ("local", "basic"):
        raise UserError(f"hydra/launcher={choice} is not supported; choose local or slurm")
    if execution.site:
        raise UserError("site=... holds SLURM settings; add hydra/launcher=slurm to use them")
    return None


def _sweep(
    master: DictConfig, loader: ConfigLoader, lines: list[str], *, prepare_only: bool
) -> int:
    points, execution = parse_points(grid.expand(master, loader, lines))
    site = _site(master, execution)
    if site:
        from mpt_sweep.cli import cluster
        from mpt_sweep.launch.slurm.submit import check_ready

        if not (execution.dry_run or prepare_only):
            check_ready(execution)
    trials, notes = make_trials(points, execution)
    print(summary.describe_data(trials, notes), flush=True)
    if execution.dry_run:
        listing, pending = summary.dry_run(trials, execution.out_dir)
        print(listing)
        if site:
            cluster.print_scripts(pending, execution, site)
        return 0
    if prepare_only:
        preflight(trials)
        print(f"The data for {plural(len(trials), 'run')} is ready in {execution.cache}")
        return 0
    pending = [trial for trial in trials if not stored_run(execution.out_dir, trial).done]
    preflight(pending)
    if site:
        return cluster.submit(trials, execution, site)
    return _run_here(trials, pending, execution)


def _run_here(trials: Sequence[Trial], pending: Sequence[Trial], execution: Execution) -> int:
    out_dir, outcome, done = execution.out_dir, Outcome(), len(trials) - len(pending)
    activity = activity_folder(save_plan(out_dir, trials))
    print(
        f"{plural(len(trials), 'run')}: {done} done already, {len(pending)} to run.",
        flush=True,
    )
    if pending:
        with StopFlag() as stop, Claim.take(activity) or nullcontext():
            machine = this_machine(execution.device)
            outcome = run_trials(
                trials, {trial.name for trial in pending}, execution, machine, stop
            )
    print(summary.results(list(map(partial(stored_run, out_dir), trials)), outcome.failures))
    if outcome.unfinished:
        note("Stopped. Repeat the command to carry on from the checkpoints.")
        return 128 + stop.received[0]
    print(f"For tables and figures: python -m mpt_sweep report {shlex.quote(str(out_dir))}")
    return 1 if outcome.failures else 0

"""The `forget` command."""

import shutil
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from mpt_sweep.cli.report import add_where
from mpt_sweep.errors import UserError
from mpt_sweep.launch.states import free_abandoned, observed_survey
from mpt_sweep.report.collect import collect
from mpt_sweep.report.where import matching
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.requests import absolute
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.plans import prune_plan, read_plans
from mpt_sweep.store.reading import exists
from mpt_sweep.store.states import StoredRun
from mpt_sweep.terminal import note, plural


def forget(parser: ArgumentParser, arguments: list[str]) -> int:
    """Stop counting runs that have no result and are no longer wanted.

    Queued and running ones are spared. A command that asks for a forgotten run brings it back.
    """
    parser.add_argument("dir", type=Path, help="the sweep's out_dir")
    add_where(parser, "forget")
    parser.add_argument(
        "--delete-results",
        action="store_true",
        help="also delete the records, weights and checkpoints of the runs that --where chooses",
    )
    options = parser.parse_args(arguments)
    out_dir, delete = absolute(options.dir), options.delete_results
    if delete and not options.where:
        raise UserError("--delete-results needs --where, to say which results")
    collection = collect([out_dir], observed_survey)
    chosen = [collection.sources[at] for at in matching(collection.runs, options.where).index]
    runs = list({entry.trial.name: entry for entry, _ in chosen}.values())
    if delete:
        free_abandoned(out_dir, runs)
        dropped = [entry for entry in runs if not _is_in_use(entry) and _delete_files(entry)]
        names = {entry.trial.name for entry in dropped}
        _prune_plans(out_dir, lambda name, _: name in names)
        print(f"Forgot {_tally(dropped)}, and deleted {plural(len(dropped), 'run folder')}.")
    else:
        dropped = _drop_missing_results(out_dir, chosen)
        untrained = [entry for entry in dropped if not entry.record]
        print(f"Forgot {_tally(untrained)}. No files of runs were deleted.")
        if trained := len(dropped) - len(untrained):
            print(f"Stopped waiting for later measurements of {plural(trained, 'finished run')}.")
    names = {entry.trial.name for entry in dropped}
    kept = [entry for entry in runs if entry.trial.name not in names]
    if busy := [entry for entry in kept if delete or entry.state in ("queued", "running")]:
        print(f"Spared {_tally(busy)}, which a sweep still has; stop or cancel it first.")
    if not delete and (results := [entry for entry in kept if entry.done or entry.damage]):
        print(f"Kept {_tally(results)}; --delete-results removes those too.")
    return 0


def _tally(entries: Sequence[StoredRun]) -> str:
    counts = Counter(entry.state for entry in entries)
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    return plural(len(entries), "run") + (f" ({states})" if states else "")


def _is_in_use(entry: StoredRun) -> bool:
    """Even a finished or failed run is, while its task lives: after a requeue it would redo it."""
    return any(launch.state == "queued" for launch in entry.launches)


def _drop_missing_results(
    out_dir: Path, chosen: list[tuple[StoredRun, Evaluation]]
) -> list[StoredRun]:
    """Stop asking for those of the chosen evaluations that have no result. Returns their runs."""

    def is_measured(entry: StoredRun, evaluation: Evaluation) -> bool:
        return entry.record is not None and entry.record.covers(evaluation.keys)

    runs: dict[str, StoredRun] = {}
    # For each run, the protocols that are still wanted.
    wanted: dict[str, set[str]] = {}
    for entry, evaluation in chosen:
        idle = entry.state not in ("queued", "running", "unreadable")
        if idle and not is_measured(entry, evaluation):
            name = entry.trial.name
            runs[name] = entry
            wanted.setdefault(name, {each.protocol for each in entry.trial.evaluations})
            wanted[name].discard(evaluation.protocol)

    def unwanted(name: str, evaluation: Evaluation) -> bool:
        if name not in runs or evaluation.protocol in wanted[name]:
            return False
        return not is_measured(runs[name], evaluation)

    _prune_plans(out_dir, unwanted)
    return list(runs.values())


def _prune_plans(out_dir: Path, unwanted: Callable[[str, Evaluation], bool]) -> None:
    unreadable: list[str] = []
    for path, plan in read_plans(out_dir, unreadable).items():
        prune_plan(path, plan, unwanted)
    for line in unreadable:
        note(f"{line}, so it was left as it is.")


def _delete_files(entry: StoredRun) -> bool:
    """False if another process has the run."""
    folder = entry.folder
    if folder.path.is_symlink():  # to another sweep's results, which stay
        folder.path.unlink()
    elif exists(folder.path):
        if not (claim := Claim.take(folder.path)):
            return False
        with claim:
            # The record first: without its weights it would still count as a result.
            for path in (folder.record, folder.draft, folder.checkpoint, folder.weights):
                path.unlink(missing_ok=True)
            shutil.rmtree(folder.path, ignore_errors=True)
    return True

"""The `forget` command."""

import shutil
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from mpt_sweep.cli.report import add_where
from mpt_sweep.cli.tensorboard import drop_dead_links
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

# Whether to take an evaluation of the run with this name out of the plans.
_Unwanted = Callable[[str, Evaluation], bool]


def forget(parser: ArgumentParser, arguments: list[str]) -> int:
    """Stop counting runs that have no result and are no longer wanted.

    Queued and running ones are spared. A command that asks for a forgotten run brings it back.
    """
    parser.add_argument("dir", type=Path, help="the sweep's out_dir")
    add_where(parser, "forget")
    parser.add_argument(
        "--delete-results",
        action="store_true",
        help="also delete the records, weights, checkpoints and fitted detectors of the runs "
        "that --where chooses",
    )
    options = parser.parse_args(arguments)
    out_dir, delete = absolute(options.dir), options.delete_results
    if delete and not options.where:
        raise UserError("--delete-results needs --where, to say which results")
    found = observed_survey(out_dir)
    collection = collect([out_dir], lambda _: found)
    chosen = [collection.sources[at] for at in matching(collection.runs, options.where).index]
    runs = list({entry.trial.name: entry for entry, _ in chosen}.values())
    dropped, unwanted = _delete(out_dir, runs) if delete else _without_results(chosen)
    if dropped:
        # Abandoned runs go too, or they would count again once their successors are gone.
        _prune_plans(out_dir, lambda name, each: name in found.abandoned or unwanted(name, each))
    if delete:
        print(f"Forgot {_tally(dropped)}, and deleted their files.")
    else:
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


def _without_results(
    chosen: list[tuple[StoredRun, Evaluation]],
) -> tuple[list[StoredRun], _Unwanted]:
    """The idle runs that lack a chosen evaluation, and what plans must no longer ask of them."""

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

    return list(runs.values()), unwanted


def _delete(out_dir: Path, runs: list[StoredRun]) -> tuple[list[StoredRun], _Unwanted]:
    """Delete the runs that no sweep has. Returns them, and what plans must no longer ask."""
    free_abandoned(out_dir, runs)
    # Even a finished run is spared while its task lives, which would redo it after a requeue.
    idle = (run for run in runs if all(launch.state != "queued" for launch in run.launches))
    deleted = [run for run in idle if _delete_files(run)]
    drop_dead_links(out_dir)
    names = {run.trial.name for run in deleted}
    return deleted, lambda name, _: name in names


def _prune_plans(out_dir: Path, unwanted: _Unwanted) -> None:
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
            for path in (
                folder.record,
                folder.draft,
                folder.checkpoint,
                folder.weights,
                folder.backbone,
            ):
                path.unlink(missing_ok=True)
            shutil.rmtree(folder.path, ignore_errors=True)
    return True

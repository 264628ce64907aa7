"""The `status` command."""

import json
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mpt_sweep import cost
from mpt_sweep.cli import summary
from mpt_sweep.launch.states import Observation, sweep_state
from mpt_sweep.specs.requests import absolute
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.specs.runs import AXES
from mpt_sweep.store.curves import Curves, curves_so_far
from mpt_sweep.store.states import STATES, State, StoredRun
from mpt_sweep.terminal import columns, duration, plural

_MOST_VALUES = 30
_MOST_RUNNING = 20
# Printed only if a run is in them.
_RARE_STATES = ("stopped", "missing", "unreadable")


def status(parser: ArgumentParser, arguments: list[str]) -> int:
    """Count a sweep's runs by state and axis, with their latest epochs and causes of failure."""
    parser.add_argument("dir", type=Path, help="the sweep's out_dir")
    parser.add_argument("--json", action="store_true", help="print the same for a program to read")
    options = parser.parse_args(arguments)
    found, seen = sweep_state(absolute(options.dir))
    runs = _once_each(found.entries)
    print(json.dumps(_as_data(runs, seen), indent=1) if options.json else _describe(runs, seen))
    return 0


def _once_each(entries: Sequence[StoredRun]) -> list[StoredRun]:
    """A run whose folder was copied under another name is one run, as it is in the report."""
    runs: dict[str, StoredRun] = {}
    for entry in entries:
        if not runs.setdefault(entry.trial.name, entry).record and entry.record:
            runs[entry.trial.name] = entry
    return list(runs.values())


def headline(runs: Sequence[StoredRun]) -> str:
    """One line of counts, progress and the time left."""
    counts = ", ".join(f"{count} {state}" for state, count in _shown_counts(runs).items())
    left = _seconds_left(runs)
    estimate = "" if left is None else f", about {duration(left)} left"
    return f"{plural(len(runs), 'run')}: {counts}; {_progress(runs):.0%} done{estimate}"


def _counts(runs: Sequence[StoredRun]) -> dict[State, int]:
    tally = Counter(run.state for run in runs)
    return {state: tally[state] for state in STATES}


def _shown_counts(runs: Sequence[StoredRun]) -> dict[State, int]:
    return {state: n for state, n in _counts(runs).items() if n or state not in _RARE_STATES}


def _fraction(run: StoredRun) -> float:
    return 1 if run.done else run.owner.fraction if run.owner else 0


def _cost_left(run: StoredRun) -> float:
    return cost.core_seconds(run.trial) * (1 - _fraction(run))


def _progress(runs: Sequence[StoredRun]) -> float:
    return fmean(list(map(_fraction, runs)), [cost.core_seconds(run.trial) for run in runs])


def _seconds_left(runs: Sequence[StoredRun]) -> float | None:
    """At the pace, and with the number of runs at once, of this moment."""
    running = [(run, run.owner) for run in runs if run.owner and run.state == "running"]
    if not running:
        return None
    # Pairs of seconds and the modelled cost that they cover.
    paces = [(owner.seconds_left, _cost_left(run)) for run, owner in running if owner.seconds_left]
    longest = max((seconds for seconds, _ in paces), default=0)
    # Short runs end before they report a pace.
    paces = paces or [
        (run.record.train_seconds + run.record.evaluation_seconds, cost.core_seconds(run.trial))
        for run in runs
        if run.record and run.state == "finished"
    ]
    if not paces:
        return None
    seconds, covered = map(sum, zip(*paces, strict=True))
    left = sum(_cost_left(run) for run in runs if run.state in ("queued", "running"))
    return max(longest, left * seconds / covered / len(running))


def _by_axis(
    runs: Sequence[StoredRun], labels: RunLabels
) -> dict[str, dict[str, dict[State, int]]]:
    tallies: dict[str, dict[str, Counter[State]]] = {axis: {} for axis in AXES}
    for run in runs:
        for axis, value in labels.columns[run.trial.name].items():
            tallies.setdefault(axis, {}).setdefault(value, Counter())[run.state] += 1
    return {
        axis: {value: {state: tally[state] for state in STATES} for value, tally in values.items()}
        for axis, values in tallies.items()
    }


def _as_data(runs: Sequence[StoredRun], seen: Observation) -> dict[str, Any]:
    labels = RunLabels(run.trial for run in runs)
    return {
        "total": len(runs),
        "counts": _counts(runs),
        "progress": _progress(runs),
        "seconds_left": _seconds_left(runs),
        "slurm_jobs": None if seen.jobs is None else len(seen.jobs),
        "by_axis": _by_axis(runs, labels),
        "runs": [
            {"run": run.trial.name, "state": run.state, "fraction": _fraction(run)}
            | {"settings": labels.settings[run.trial.name]}
            | (_latest(run) if run.state == "running" else {})
            | ({"cause": run.cause, "log": run.log} if run.cause else {})
            for run in runs
        ],
        "warnings": seen.warnings,
    }


def _latest(run: StoredRun) -> dict[str, Any]:
    curves = Curves.of(run.record) if run.record else curves_so_far(run.folder)
    return {"epoch": curves.epochs, "latest": curves.latest}


def _running(runs: Sequence[StoredRun], labels: RunLabels) -> list[str]:
    running = [run for run in runs if run.state == "running"]
    rows = []
    for run in running[:_MOST_RUNNING]:
        curves = curves_so_far(run.folder)
        # The curves may be a few seconds fresher than the owner's own account.
        trained = curves.epochs / max(1, run.trial.run.settings.epochs)
        done = max(_fraction(run), trained * cost.training_share(run.trial))
        rows.append([labels.short(run.trial.name), f"{done:.0%}", summary.how_far(run, curves)])
    more = [f"and {len(running) - len(rows)} more"] * (len(running) > len(rows))
    return [columns(["running", "done", "latest"], rows), *more, ""] if rows else []


def _describe(runs: Sequence[StoredRun], seen: Observation) -> str:
    shown, labels = list(_shown_counts(runs)), RunLabels(run.trial for run in runs)
    rows = [
        [axis, value or "-", *(counts[state] for state in shown)]
        for axis, values in _by_axis(runs, labels).items()
        if len(values) <= _MOST_VALUES
        for value, counts in values.items()
    ]
    lines = [headline(runs), "", columns(["axis", "value", *shown], rows), ""]
    lines += _running(runs, labels)
    if causes := summary.causes(runs):
        lines += [*causes, "Repeat the sweep's command to retry these, or drop them with `forget`."]
    return "\n".join(lines + summary.advice_for(runs) + seen.warnings).rstrip()

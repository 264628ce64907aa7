"""The `status` command."""

import json
from argparse import ArgumentParser
from collections import Counter
from pathlib import Path
from typing import Any

from mpt_sweep.launch.states import STATES, SweepState, sweep_state
from mpt_sweep.specs.requests import absolute
from mpt_sweep.specs.runs import AXES, varying_settings
from mpt_sweep.terminal import columns, duration, plural

_MOST_VALUES = 30


def status(parser: ArgumentParser, arguments: list[str]) -> int:
    """Count a sweep's runs by state and by axis, with the cause and log of each failure."""
    parser.add_argument("dir", type=Path, help="the sweep's out_dir")
    parser.add_argument("--json", action="store_true", help="print the same for a program to read")
    options = parser.parse_args(arguments)
    state = sweep_state(absolute(options.dir))
    print(json.dumps(_as_data(state), indent=1) if options.json else describe(state))
    return 0


def headline(state: SweepState) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in state.counts.items())
    left = state.seconds_left
    estimate = "" if left is None else f", about {duration(left)} left"
    return f"{plural(len(state.runs), 'run')}: {counts}; {state.progress:.0%} done{estimate}"


def _by_axis(state: SweepState) -> dict[str, dict[str, dict[str, int]]]:
    tallies: dict[str, dict[str, Counter[str]]] = {axis: {} for axis in AXES}
    labels = varying_settings([run.entry.trial.run.settings for run in state.runs])
    for label, run in zip(labels, state.runs, strict=True):
        for axis, value in label.items():
            tallies.setdefault(axis, {}).setdefault(value, Counter())[run.state] += 1
    return {
        axis: {value: {name: tally[name] for name in STATES} for value, tally in values.items()}
        for axis, values in tallies.items()
    }


def _as_data(state: SweepState) -> dict[str, Any]:
    return {
        "total": len(state.runs),
        "counts": state.counts,
        "progress": state.progress,
        "seconds_left": state.seconds_left,
        "slurm_jobs": state.slurm_jobs,
        "by_axis": _by_axis(state),
        "runs": [
            {"run": r.entry.trial.name, "state": r.state, "fraction": r.fraction}
            | ({"cause": r.cause, "log": r.log} if r.cause else {})
            for r in state.runs
        ],
        "warnings": state.warnings,
    }


def describe(state: SweepState) -> str:
    rows = [
        [axis, value or "-", *counts.values()]
        for axis, values in _by_axis(state).items()
        if len(values) <= _MOST_VALUES
        for value, counts in values.items()
    ]
    lines = [headline(state), "", columns(["axis", "value", *STATES], rows), ""]
    lost: dict[tuple[str, str | None], list[str]] = {}
    for run in state.runs:
        if run.state == "failed":
            lines.append(f"FAILED {run.entry.trial.name}: {run.cause}{_log(run.log)}")
        elif run.state == "lost":
            lost.setdefault((run.cause, run.log), []).append(run.entry.trial.name)
    for (cause, log), names in lost.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"LOST {names[0]}{more}: {cause}{_log(log)}")
    if lost or state.counts["failed"]:
        lines.append("Repeat the sweep's command to retry these.")
    return "\n".join(lines + state.warnings).rstrip()


def _log(path: str | None) -> str:
    return f"\n  log: {path}" if path else ""

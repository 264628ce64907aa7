"""The `show` command."""

import math
import textwrap
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mpt_sweep.cli import summary
from mpt_sweep.cli.choose_run import choose_run
from mpt_sweep.specs.evaluations import Scale, labels_of, merge_evaluations
from mpt_sweep.specs.labels import (
    UNKNOWN_LOSS,
    evaluation_labels,
    listed_settings,
    with_options_following,
)
from mpt_sweep.specs.runs import as_text
from mpt_sweep.store.curves import Curves, curves_so_far, how_it_diverged
from mpt_sweep.store.reading import Unreadable, exists
from mpt_sweep.store.records import Record
from mpt_sweep.store.states import StoredRun
from mpt_sweep.terminal import duration, folded_columns, note, plot, plural, terminal_width

_WIDEST_PLOT = 80
_TRACEBACK_LINES = 12
_KNOWN_OF_ANY_WEIGHTS = ("dataset", "loss", "alpha", "model", "epochs", "weights")
_CURVE_TITLES = {"loss": "training loss", "accuracy": "training accuracy"}


def show(parser: ArgumentParser, arguments: list[str]) -> int:
    """Print one run in any state: its settings, its curves so far, and its results or its fault."""
    parser.add_argument(
        "run",
        type=Path,
        metavar="RUN",
        help="a folder under out_dir/runs, an out_dir, or a part of a run's name in ./results",
    )
    parser.add_argument(
        "which",
        nargs="*",
        metavar="WHICH",
        help="which run of an out_dir: settings such as lr=0.1 seed=0, or a part of its name",
    )
    options = parser.parse_args(arguments)
    entry, warnings = choose_run(options.run, options.which)
    print(describe_run(entry, terminal_width()))
    for warning in warnings:
        note(warning)
    return 0


def describe_run(entry: StoredRun, width: int) -> str:
    """All that is known of a run, for a terminal of this width."""
    # A run that is being measured has what is known so far in its draft.
    record = entry.record
    with suppress(Unreadable, OSError):
        record = (None if entry.done else entry.folder.read_draft()) or record
    curves = Curves.of(record) if record else curves_so_far(entry.folder)
    sections = [
        "\n".join([str(entry.folder.path), *_state(entry, record, curves, width)]),
        _settings(entry, width),
        *_plots(curves, min(width, _WIDEST_PLOT)),
        *(_results(entry, record, width) if record else ()),
    ]
    return "\n\n".join(sections)


def _state(entry: StoredRun, record: Record | None, curves: Curves, width: int) -> Iterator[str]:
    state, run = entry.state.upper(), entry.trial.run
    if record and record.status == "diverged":
        yield from textwrap.wrap(f"DIVERGED: {how_it_diverged(record)}", width)
        return
    if record and entry.done:
        epochs, last = run.settings.epochs, record.environments[-1:]
        trained = f"{plural(epochs, 'epoch')} in {duration(record.train_seconds)}"
        yield (
            f"{state}: {trained if epochs else 'not trained here'}, measured in "
            f"{duration(record.evaluation_seconds)}"
            + "".join(f", on {each.hardware} in {each.precision}" for each in last)
        )
        for line in summary.advice_for([entry]):
            yield from textwrap.wrap(line, width)
        return
    said = [summary.how_far(entry, curves)] if record or curves.epochs or entry.owner else []
    if entry.owner and entry.owner.seconds_left:
        said.append(f"about {duration(entry.owner.seconds_left)} left")
    yield f"{state}: {', '.join(said)}".removesuffix(": ")
    if entry.cause:
        yield f"Cause: {entry.cause}"
    if entry.state == "failed" and entry.failure:
        yield from (
            f"  {line}" for line in entry.failure.traceback.splitlines()[-_TRACEBACK_LINES:]
        )
    if entry.log:
        yield f"See {entry.log}"
    if entry.state not in ("queued", "running", "unreadable"):
        resumes = exists(entry.folder.checkpoint)
        yield "Repeat the sweep's command to " + ("resume it." if resumes else "take it up.")


def _pairs(values: Mapping[str, str], width: int) -> list[str]:
    """Indented lines of `key=value`, none of which is split."""
    lines = [""]
    for pair in (f"  {key}={value}" for key, value in values.items()):
        if lines[-1] and len(lines[-1] + pair) > width:
            lines.append("")
        lines[-1] += pair
    return lines


def _settings(entry: StoredRun, width: int) -> str:
    flat = listed_settings(entry.trial.run.settings)
    keys = with_options_following(flat)
    if flat["loss"] == UNKNOWN_LOSS:
        keys = [key for key in keys if key.partition(".")[0] in _KNOWN_OF_ANY_WEIGHTS]
    typed = {key: _as_typed(flat[key]) for key in keys}
    images = [f"  {each}, {each.height}x{each.width}" for each in entry.trial.image_sets]
    return "\n".join(["Settings", *_pairs(typed, width), "", "Images", *images])


def _as_typed(value: object) -> str:
    if value is None or value == "":
        return "null"
    return as_text(value).lower() if isinstance(value, bool) else as_text(value)


def _plots(curves: Curves, width: int) -> Iterator[str]:
    for name, values in curves.values.items():
        if finite := [value for value in values if math.isfinite(value)]:
            title = _CURVE_TITLES.get(name, name.replace("_", " ")).capitalize()
            if len(values) == 1:
                yield f"{title} in epoch 1: {finite[0]:.4g}"
            else:
                ends = f"{finite[0]:.4g} to {finite[-1]:.4g}"
                yield f"{title} by epoch: {ends}\n{plot(values, width)}"


def _results(entry: StoredRun, record: Record, width: int) -> Iterator[str]:
    """Every evaluation that was stored or is awaited."""
    evaluations = merge_evaluations(*record.evaluations, *entry.trial.evaluations)
    labels = labels_of([part for each in evaluations for part in (*each.scores, *each.chosen)])
    for evaluation, label in zip(evaluations, evaluation_labels(evaluations), strict=True):
        if figures := evaluation.figures(record.measurements, labels):
            whole = record.covers(evaluation.keys)
            title = "Results" + (f" with {label}" if label else "") + ("" if whole else " so far")
            tables = _tables(figures, evaluation.scales(labels), width - 2)
            yield f"{title}\n" + textwrap.indent("\n\n".join(tables), "  ")


def _number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.3g}"


def _tables(figures: Mapping[str, float], scales: Mapping[str, Scale], width: int) -> Iterator[str]:
    """The single figures, and then a table for those that have the same parts, such as OOD sets."""
    parts: dict[str, dict[str, float]] = {}
    for figure, value in figures.items():
        name, at, part = figure.partition("@")
        if at and figure not in scales:
            parts.setdefault(name, {})[part] = value

    def named(figure: str) -> str:
        lower = figure in scales and not scales[figure].higher_is_better
        return figure + (" (lower is better)" if lower else "")

    single = [f for f in figures if f not in parts and (f in scales or "@" not in f)]
    if single:
        longest = max(len(named(figure)) for figure in single)
        yield "\n".join(f"{named(f):{longest}}  {_number(figures[f])}" for f in single)
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, values in parts.items():
        alike.setdefault(tuple(values), []).append(name)
    for heads, names in alike.items():
        with_mean = len(heads) > 1 and all(name in figures for name in names)
        rows = [
            [named(name), *map(_number, [figures[name]] if with_mean else [])]
            + [_number(value) for value in parts[name].values()]
            for name in names
        ]
        yield folded_columns(["", *["mean"] * with_mean, *heads], rows, width)

"""The table that a sweep ends with, cut down to the width of a terminal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mpt_sweep.specs.components import LOGIT_SCORES
from mpt_sweep.specs.evaluations import Evaluation, labels_of
from mpt_sweep.specs.labels import evaluation_settings, telling_apart
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.store.states import StoredRun
from mpt_sweep.terminal import columns, listed

# Longer tables are averaged: first over seeds, and then over batch sizes too.
_POOLED_BEYOND = ((24, "seed", "seeds"), (60, "batch_size", "batch sizes"))
_ACCURACIES = {
    "train_accuracy": "train",
    "validation_accuracy": "val",
    "test_accuracy": "test",
    "noise_auc": "noisy",
}
# Rows that differ in these were judged on different images, and so are not compared.
_DATA = ("dataset", "test_data", "ood", "ood_fit", "ood_data", "noise_levels")


@dataclass(frozen=True)
class _Column:
    group: str
    name: str
    # Those with the lowest are the first to give way.
    worth: int


@dataclass(frozen=True)
class _Row:
    label: dict[str, str]
    state: str
    figures: dict[_Column, float]


def results_table(entries: Sequence[StoredRun], width: int) -> str:
    """The settings that all runs share, and a row of headline figures for each run or group."""
    rows = _rows(entries)
    first = rows[0].label
    shared = {k: v for k, v in first.items() if all(row.label[k] == v for row in rows)}
    keys, notes = [key for key in first if key not in shared], []
    pooled = []
    for most, key, noun in _POOLED_BEYOND:
        if key in keys and len(_grouped(rows, keys)) > most:
            keys.remove(key)
            pooled.append(noun)
    if pooled:
        notes.append(f"Means of the finished runs, over {' and '.join(pooled)}.")
    rows = [_mean(group, keys) for group in _grouped(rows, keys)] if pooled else rows

    every = list(dict.fromkeys(column for row in rows for column in row.figures))
    groups = list(dict.fromkeys(column.group for column in every))
    every.sort(key=lambda column: groups.index(column.group))
    kept, marked = list(every), _highest(rows, every)
    while len(kept) > 1 and _too_wide(_render(rows, keys, kept, marked), width):
        kept.remove(min(reversed(kept), key=lambda column: column.worth))
    if any(column in kept for _, column in marked):
        notes.append("* is the highest of its column.")
    if left_out := [f"{c.group} {c.name}" for c in every if c not in kept]:
        notes.append(f"No room for {listed(left_out, 2)}; `show` has every figure.")
    heading = " ".join(f"{key}={value}" for key, value in shared.items())
    said = " ".join(notes)
    lines = [heading, _render(rows, keys, kept, marked), *([said] if len(said) <= width else notes)]
    return "\n".join(filter(None, lines))


def _too_wide(table: str, width: int) -> bool:
    return max(map(len, table.splitlines())) > width


def _rows(entries: Sequence[StoredRun]) -> list[_Row]:
    labels = RunLabels(entry.trial for entry in entries)
    asked = [(entry, each) for entry in entries for each in entry.trial.evaluations]
    names = labels_of([score for _, each in asked for score in each.scores])
    judged = _evaluation_columns(entries)
    rows = []
    for entry, evaluation in asked:
        record = entry.record
        figures = evaluation.figures(record.measurements, names) if record else {}
        stuck = record and record.at_chance(figures.get("test_accuracy", 1))
        shown = _headline_columns(evaluation, names)
        rows.append(
            _Row(
                labels.columns[entry.trial.name] | judged[evaluation.protocol],
                "at chance" if stuck and entry.done else entry.state,
                {column: figures[name] for name, column in shown.items() if name in figures},
            )
        )
    return rows


def _evaluation_columns(entries: Sequence[StoredRun]) -> dict[str, dict[str, str]]:
    """By protocol, the settings that tell apart the evaluations of any one run."""
    distinct = {each.protocol: each for entry in entries for each in entry.trial.evaluations}
    described = {
        protocol: {key: value or "" for key, value in evaluation_settings(each).items()}
        for protocol, each in distinct.items()
    }
    together = dict.fromkeys(tuple(e.protocol for e in each.trial.evaluations) for each in entries)
    keys = dict.fromkeys(
        key
        for protocols in together
        for label in telling_apart([described[protocol] for protocol in protocols])
        for key in label
    )
    return {at: {key: row[key] or "none" for key in keys} for at, row in described.items()}


def _headline_columns(evaluation: Evaluation, names: dict[str, str]) -> dict[str, _Column]:
    """By figure. Test accuracy stays longest, then the paper's score and the chosen detectors."""
    worth = {"train": 1, "val": 8, "test": 9, "noisy": 3}
    found = {figure: _Column("accuracy", name, worth[name]) for figure, name in _ACCURACIES.items()}
    for prefix, group, less in (("", "OOD AUROC", 0), ("validation_", "val AUROC", 4)):
        for score in evaluation.scores:
            leading = score.name == "max_energy" or score.name not in LOGIT_SCORES
            column = _Column(group, names[score.key], (6 if leading else 4) - less)
            found[f"{prefix}auroc_{column.name}"] = column
    return found


def _grouped(rows: list[_Row], keys: Sequence[str]) -> list[list[_Row]]:
    groups: dict[tuple[str | None, ...], list[_Row]] = {}
    for row in rows:
        groups.setdefault(tuple(map(row.label.get, keys)), []).append(row)
    return list(groups.values())


def _mean(rows: list[_Row], keys: list[str]) -> _Row:
    states = ", ".join(f"{n} {state}" for state, n in Counter(row.state for row in rows).items())
    present = dict.fromkeys(column for row in rows for column in row.figures)
    means = {c: fmean(row.figures[c] for row in rows if c in row.figures) for c in present}
    return _Row({key: rows[0].label[key] for key in keys}, states, means)


def _highest(rows: list[_Row], shown: list[_Column]) -> set[tuple[int, _Column]]:
    """The `id` of a row with each column in which it beats another on the same images."""
    marked = set()
    for rivals in _grouped(rows, _DATA):
        for column in shown:
            values = {id(r): round(r.figures[column], 3) for r in rivals if column in r.figures}
            if len(set(values.values())) > 1:
                top = max(values.values())
                marked |= {(row, column) for row, value in values.items() if value == top}
    return marked


def _render(
    rows: list[_Row], keys: list[str], shown: list[_Column], marked: set[tuple[int, _Column]]
) -> str:
    def cell(row: _Row, column: _Column) -> str:
        star = "*" if (id(row), column) in marked else ""
        return f"{row.figures[column]:.3f}{star}" if column in row.figures else "-"

    with_state = not shown or any(row.state != "finished" for row in rows)
    leading = [*keys, *["status"] * with_state]
    body = [
        [*(row.label[key] or "-" for key in keys), *[row.state] * with_state]
        + [cell(row, column) for column in shown]
        for row in rows
    ]
    groups = [""] * len(leading) + [column.group for column in shown]
    return columns([*leading, *(column.name for column in shown)], body, groups)

"""What a sweep prints before it starts and when it ends."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mpt_sweep import cost
from mpt_sweep.models.advice import advice
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.labels import varying_settings
from mpt_sweep.specs.runs import DEMO_NOTICE
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import names_in
from mpt_sweep.store.states import Backlog, StoredRun
from mpt_sweep.terminal import columns, duration, plural

_METRICS = {
    "train_accuracy": "train acc",
    "validation_accuracy": "val acc",
    "test_accuracy": "test acc",
    "noise_auc": "noise AUC",
}
_AUROCS = {"auroc": "AUROC", "validation_auroc": "val AUROC"}
_MOST_ROWS = 60
_MANY_STORED_FEATURES = 1_000_000
_MOST_FAILURES = 20


def describe_data(trials: Sequence[Trial], notes: list[str]) -> str:
    sets = dict.fromkeys(images for trial in trials for images in trial.image_sets)
    lines = [
        f"{images}, {images.height}×{images.width}"
        + (", a SUBSET" if images.subset_of else "")
        + ("" if images.fingerprint else " (not checked)")
        for images in sets
    ]
    demo = [DEMO_NOTICE] if any(trial.run.settings.dataset == "digits" for trial in trials) else []
    kept = sum(t.run.train.count for t in trials for c in t.components if c.name == "knn")
    if kept >= _MANY_STORED_FEATURES:
        notes = [*notes, f"detector=knn stores {kept * 516 / 1e9:,.1f} GB for every 128 features."]
    return "\n".join([*demo, *dict.fromkeys(lines), *notes])


def _table(rows: list[dict[str, Any]]) -> str:
    header = list(dict.fromkeys(key for row in rows for key in row))
    return columns(header, ([row.get(key, "-") for key in header] for row in rows))


def dry_run(backlog: Backlog, out_dir: Path) -> tuple[str, list[Trial]]:
    """The listing, and the trials that a submission would take."""
    trials = [entry.trial for entry in backlog.entries]
    # Without its data a run's name has no known end, so a record under any end counts.
    unchecked = {trial.run.settings.name for trial in trials if not trial.run.train.fingerprint}
    stored = {
        start
        for name in (names_in(out_dir / "runs") if unchecked else ())
        if (start := name.rpartition("-")[0]) in unchecked
        and os.path.exists(RunFolder.of(out_dir, name).record)  # noqa: PTH110 (never raises)
    }
    pending = [entry for entry in backlog.pending if entry.trial.run.settings.name not in stored]
    work = {entry.trial.name: _next_step(entry) for entry in pending}
    rows, flops = _labels(trials), 0.0
    for row, entry in zip(rows, backlog.entries, strict=True):
        run, step = entry.trial.run, work.get(entry.trial.name)
        row["state"] = "(data not checked)" if run.settings.name in stored else entry.state
        row["work"] = step or "done"
        training = cost.training_flops(run) + cost.curve_flops(entry.trial)
        row["PFLOP"] = f"{training / 1e15:.3g}"
        flops += training if step in ("to train", "to resume") else 0
    petaflop = f"{flops / 1e15:,.0f}" if flops >= 1e17 else f"{flops / 1e15:.3g}"
    lines = [
        _table(rows),
        f"Dry run: {plural(len(trials), 'run')}, {len(trials) - len(pending)} done, "
        f"{len(pending)} to run.",
        f"Training left: {petaflop} PFLOP at most. On one core of this processor, roughly "
        f"{duration(sum(cost.core_seconds_here(e.trial) for e in pending))} with evaluation.",
        "To measure a GPU, or a cluster's: python -m mpt_sweep check",
    ]
    if any(trial.run.settings.model.target for trial in trials):
        lines.append("Your own model is counted as a ResNet-18.")
    if shared := cost.shared_seconds_here(entry.trial for entry in pending):
        lines.append(f"Frozen backbones add roughly {duration(shared)}, unless the cache has them.")
    return "\n".join(lines), [e.trial for e in backlog.unassigned if e.trial.name in work]


def _next_step(entry: StoredRun) -> str:
    if entry.damage:
        return "to repair"
    files = names_in(entry.folder.path)
    if entry.record or entry.folder.draft.name in files:
        return "to evaluate"
    return "to resume" if entry.folder.checkpoint.name in files else "to train"


def causes(entries: Sequence[StoredRun]) -> list[str]:
    """Why runs have no result. Those that one task or sweep left undone are named together."""
    groups: dict[tuple[str, str, str | None, str], list[str]] = {}
    for entry in (entry for entry in entries if entry.cause):
        alone = entry.trial.name if entry.state == "failed" else ""
        groups.setdefault((entry.state, entry.cause, entry.log, alone), []).append(entry.trial.name)
    return [
        f"{state.upper()} {names[0]}"
        + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        + f": {cause}"
        + (f"\n  see {log}" if log else "")
        for (state, cause, log, _), names in groups.items()
    ]


def advice_for(entries: Sequence[StoredRun]) -> list[str]:
    """What to try for the runs that have learnt nothing."""
    records = (entry.record for entry in entries if entry.record)
    return advice((each.run, each.metrics.get("test_accuracy", 1)) for each in records)


def _heading(figure: str) -> str | None:
    """None for a figure that the table leaves to the report."""
    for start, shown in _AUROCS.items():
        if figure.startswith(f"{start}_"):
            return f"{shown} {figure.removeprefix(f'{start}_')}"
    return _METRICS.get(figure)


def _labels(trials: Sequence[Trial]) -> list[dict[str, str]]:
    """What tells the runs apart, which may be only how many images they hold out."""
    labels = varying_settings([trial.run.settings for trial in trials])
    held = {(trial.run.settings.dataset, trial.run.train.held_out) for trial in trials}
    if len(held) > len(dict(held)):
        for label, trial in zip(labels, trials, strict=True):
            label["held_out"] = str(trial.run.train.held_out)
    return labels


def results(entries: Sequence[StoredRun]) -> str:
    """A table of the runs' states and headline figures, and the causes of any gaps."""
    rows, states = [], Counter[str]()
    labels = _labels([entry.trial for entry in entries])
    # What all runs share is said once, which keeps the table narrow.
    shared = {k: v for k, v in labels[0].items() if all(label[k] == v for label in labels)}
    labels = [{k: v for k, v in label.items() if k not in shared} for label in labels]
    several = any(len(entry.trial.evaluations) > 1 for entry in entries)
    for label, entry in zip(labels, entries, strict=True):
        state = entry.state
        states[state] += 1
        for number, evaluation in enumerate(entry.trial.evaluations, 1):
            figures = entry.record.headline(evaluation) if entry.record else {}
            stuck = entry.record and entry.record.at_chance(figures.get("test_accuracy", 1))
            metrics = {shown: value for name, value in figures.items() if (shown := _heading(name))}
            which = {"evaluation": f"{number} ({evaluation.ood_fit})"} if several else {}
            rows.append((label | which, state + (" (at chance)" if stuck else ""), metrics))
    heading = " ".join(f"{key}={value}" for key, value in shared.items())
    lines = [
        f"\n{heading}".rstrip(),
        _each_run(rows) if len(rows) <= _MOST_ROWS else _over_seeds(rows),
    ]
    lines.append(
        f"{plural(len(entries), 'run')}: " + ", ".join(f"{n} {s}" for s, n in states.items())
    )
    lines += advice_for(entries)
    explained = causes(entries)
    lines += explained[:_MOST_FAILURES]
    if len(explained) > _MOST_FAILURES:
        lines.append(f"and {len(explained) - _MOST_FAILURES} more; the status command lists all.")
    return "\n".join(lines)


_Row = tuple[dict[str, str], str, dict[str, float]]


def _each_run(rows: list[_Row]) -> str:
    return _table(
        [
            label | {"status": state} | {name: f"{value:.3f}" for name, value in metrics.items()}
            for label, state, metrics in rows
        ]
    )


def _over_seeds(rows: list[_Row]) -> str:
    groups: dict[tuple[tuple[str, str], ...], list[_Row]] = {}
    for row in rows:
        key = tuple(item for item in row[0].items() if item[0] not in ("seed", "batch_size"))
        groups.setdefault(key, []).append(row)
    table = []
    for key, members in groups.items():
        states = ", ".join(f"{n} {state}" for state, n in Counter(m[1] for m in members).items())
        names = dict.fromkeys(name for _, _, metrics in members for name in metrics)
        means = {
            name: f"{fmean(m[2][name] for m in members if name in m[2]):.3f}" for name in names
        }
        table.append(dict(key) | {"runs": states} | means)
    return f"{_table(table)}\nMeans of the finished runs, over seeds and batch sizes."

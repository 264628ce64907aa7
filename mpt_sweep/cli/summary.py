"""What a sweep prints before it starts and when it ends."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpt_sweep import cost
from mpt_sweep.cli.results_table import results_table
from mpt_sweep.models.advice import advice
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.specs.runs import DEMO_NOTICE
from mpt_sweep.store.curves import Curves
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import names_in
from mpt_sweep.store.states import Backlog, StoredRun
from mpt_sweep.terminal import columns, duration, plural, terminal_width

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
    labels = RunLabels(trials)
    rows, flops = [labels.columns[trial.name] for trial in trials], 0.0
    for row, entry in zip(rows, backlog.entries, strict=True):
        run, step = entry.trial.run, work.get(entry.trial.name)
        row["state"] = "(data not checked)" if run.settings.name in stored else entry.state
        row["work"] = step or "done"
        training = cost.training_flops(run) + cost.curve_flops(entry.trial)
        row["PFLOP"] = f"{training / 1e15:.3g}"
        flops += training if step in ("to train", "to resume") else 0
    seconds = sum(cost.core_seconds_here(e.trial, trained=bool(e.record)) for e in pending)
    petaflop = f"{flops / 1e15:,.0f}" if flops >= 1e17 else f"{flops / 1e15:.3g}"
    lines = [
        _table(rows),
        f"Dry run: {plural(len(trials), 'run')}, {len(trials) - len(pending)} done, "
        f"{len(pending)} to run.",
        f"Training left: {petaflop} PFLOP at most. On one core of this processor, roughly "
        f"{duration(seconds)} with evaluation.",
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
    labels = RunLabels(entry.trial for entry in entries if groups)
    return [
        f"{state.upper()} {labels.full(names[0])}"
        + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        + f": {cause}"
        + (f"\n  see {log}" if log else "")
        for (state, cause, log, _), names in groups.items()
    ]


def advice_for(entries: Sequence[StoredRun]) -> list[str]:
    """What to try for the runs that have learnt nothing."""
    records = (entry.record for entry in entries if entry.record)
    return advice((each.run, each.metrics.get("test_accuracy", 1)) for each in records)


def how_far(entry: StoredRun, curves: Curves) -> str:
    """Such as `epoch 3/30, loss 0.412, acc 0.871`, for a run that has started and is not done."""
    epochs = entry.trial.run.settings.epochs
    if entry.record or curves.epochs == epochs:
        return "measuring" if entry.owner else "trained, but not fully measured"
    return curves.describe(epochs)


def results(entries: Sequence[StoredRun]) -> str:
    """A table of the runs' states and headline figures, and the causes of any gaps."""
    states = Counter(entry.state for entry in entries)
    lines = [
        f"\n{results_table(entries, terminal_width())}",
        f"{plural(len(entries), 'run')}: " + ", ".join(f"{n} {s}" for s, n in states.items()),
        *advice_for(entries),
    ]
    explained = causes(entries)
    lines += explained[:_MOST_FAILURES]
    if len(explained) > _MOST_FAILURES:
        lines.append(f"and {len(explained) - _MOST_FAILURES} more; the status command lists all.")
    return "\n".join(lines)

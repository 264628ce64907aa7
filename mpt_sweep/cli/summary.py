"""What a sweep prints before it starts and when it ends."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mpt_sweep import cost
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.runs import DEMO_NOTICE, varying_settings
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.survey import StoredRun, stored_run
from mpt_sweep.terminal import columns, duration, plural

_METRICS = {"train_accuracy": "train acc", "test_accuracy": "test acc", "noise_auc": "noise AUC"}
_MOST_ROWS = 60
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
    return "\n".join([*demo, *dict.fromkeys(lines), *notes])


def _table(rows: list[dict[str, Any]]) -> str:
    header = list(dict.fromkeys(key for row in rows for key in row))
    return columns(header, ([row.get(key, "-") for key in header] for row in rows))


def dry_run(trials: Sequence[Trial], out_dir: Path) -> tuple[str, list[Trial]]:
    """The listing, and the trials that have work left."""
    unchecked = {path.parent.name.rpartition("-")[0] for path in out_dir.glob("runs/*/record.json")}
    rows, pending, flops = varying_settings([trial.run.settings for trial in trials]), [], 0.0
    for row, trial in zip(rows, trials, strict=True):
        folder = RunFolder.of(out_dir, trial.name)
        if not trial.run.train.fingerprint and trial.run.settings.name in unchecked:
            row["state"] = "done (data not checked)"
        elif stored_run(out_dir, trial).done:
            row["state"] = "done"
        elif folder.record.exists() or folder.draft.exists():
            row["state"] = "to evaluate"
            pending.append(trial)
        else:
            row["state"] = "to resume" if folder.checkpoint.exists() else "to train"
            flops += cost.training_flops(trial.run)
            pending.append(trial)
        row["PFLOP"] = f"{cost.training_flops(trial.run) / 1e15:.3g}"
    petaflop = f"{flops / 1e15:,.0f}" if flops >= 1e17 else f"{flops / 1e15:.3g}"
    lines = [
        _table(rows),
        f"Dry run: {plural(len(trials), 'run')}, {len(trials) - len(pending)} done, "
        f"{len(pending)} to run.",
        f"Training left: {petaflop} PFLOP if none diverges. On one CPU core with bfloat16, roughly "
        f"{duration(sum(map(cost.core_seconds, pending)))} with evaluation.",
        "GPU speed is unmeasured; one that sustains 100 TFLOP/s would train for "
        f"{flops / 3.6e17:.3g} hours.",
    ]
    if any(trial.run.settings.model.target for trial in trials):
        lines.append("Your own model is counted as a ResNet-18.")
    return "\n".join(lines), pending


def results(entries: Sequence[StoredRun], failures: dict[str, str]) -> str:
    rows, states = [], Counter[str]()
    labels = varying_settings([entry.trial.run.settings for entry in entries])
    # What all runs share is said once, which keeps the table narrow.
    shared = {k: v for k, v in labels[0].items() if all(label[k] == v for label in labels)}
    labels = [{k: v for k, v in label.items() if k not in shared} for label in labels]
    several = any(len(entry.trial.evaluations) > 1 for entry in entries)
    for label, entry in zip(labels, entries, strict=True):
        failed = entry.trial.name in failures
        state = "failed" if failed else entry.status if entry.done else "unfinished"
        states[state] += 1
        for number, evaluation in enumerate(entry.trial.evaluations, 1):
            figures = entry.record.headline(evaluation) if entry.record else {}
            stuck = entry.record and entry.record.at_chance(figures.get("test_accuracy", 1))
            metrics = {
                _METRICS.get(name, name.replace("auroc_", "AUROC ")): value
                for name, value in figures.items()
                if name in _METRICS or name.startswith("auroc_")
            }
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
    failed_entries = [entry for entry in entries if entry.trial.name in failures]
    for entry in failed_entries[:_MOST_FAILURES]:
        lines.append(
            f"FAILED {entry.trial.name}: {failures[entry.trial.name]}\n  see {entry.folder.failure}"
        )
    if len(failed_entries) > _MOST_FAILURES:
        lines.append(
            f"and {len(failed_entries) - _MOST_FAILURES} more; the status command lists all."
        )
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

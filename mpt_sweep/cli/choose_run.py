"""Finds the one run that a command's arguments mean."""

import re
from collections.abc import Sequence
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.launch.states import observe
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import absolute
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import exists
from mpt_sweep.store.states import StoredRun
from mpt_sweep.store.survey import Survey, survey
from mpt_sweep.terminal import columns, plural

_USUAL_OUT_DIR = Path("results")
_MOST_CANDIDATES = 20


def choose_run(given: Path, words: Sequence[str] = ()) -> tuple[StoredRun, list[str]]:
    """The run in its present state, with any warnings about how that was found.

    `given` is a run's folder, an out_dir, or a part of a run's name. Each of the `words` is a
    further part of the name, or a condition such as `lr=0.1`.
    """
    path = absolute(given.parent if given.name == "record.json" else given)
    if path.is_symlink() and path.parent.name == "tensorboard":
        path = path.resolve().parent
    if path.parent.name == "runs":
        out_dir, words = path.parents[1], [path.name, *words]
    elif exists(path / "plans") or exists(path / "runs"):
        out_dir = path
    elif record := RunFolder(path).read_record():
        trial = Trial(run=record.run, evaluations=record.evaluations)
        return StoredRun(trial, RunFolder(path), record), []
    elif not exists(path) and len(given.parts) == 1 and exists(_USUAL_OUT_DIR / "plans"):
        out_dir, words = absolute(_USUAL_OUT_DIR), [str(given), *words]
    else:
        raise UserError(f"{given} is neither a run's folder nor a sweep's out_dir")
    entry = _only_match(out_dir, words)
    return entry, observe(out_dir, [entry]).warnings


def _only_match(out_dir: Path, words: Sequence[str]) -> StoredRun:
    # A label that was pasted has commas between its settings.
    pieces = [piece for word in words for piece in re.split(r", +|,$", word) if piece]
    conditions = [piece for piece in pieces if set(piece) & set("<=>")]
    entries = survey(out_dir, name_parts=[p for p in pieces if p not in conditions]).entries
    entries = [entry for entry in entries if entry.folder.path.name in pieces] or entries
    if conditions:
        entries = _meeting(conditions, out_dir, entries)
    if len(entries) == 1:
        return entries[0]
    labels = RunLabels(entry.trial for entry in entries)
    rows = [[e.folder.path.name, labels.short(e.trial.name)] for e in entries[:_MOST_CANDIDATES]]
    raise UserError(
        f"that fits {plural(len(entries), 'run')}; add a part of the name or the settings of one:\n"
        + columns(["run", "settings"], rows)
        + (f"\nand {len(entries) - len(rows)} more" if len(entries) > len(rows) else "")
    )


def _meeting(conditions: list[str], out_dir: Path, entries: list[StoredRun]) -> list[StoredRun]:
    """A setting that is written as listings write it is matched without pandas, which is slow."""
    labels = RunLabels(entry.trial for entry in entries)
    left: list[str] = []
    for condition in conditions:
        key, _, value = condition.partition("=")
        kept = [e for e in entries if labels.columns[e.trial.name].get(key) == value]
        entries, left = (kept, left) if kept else (entries, [*left, condition])
    if not left:
        return entries
    from mpt_sweep.report.collect import collect
    from mpt_sweep.report.where import matching

    observe(out_dir, entries)
    names = set(matching(collect([out_dir], lambda _: Survey(entries)).runs, left)["run"])
    return [entry for entry in entries if entry.trial.name in names]

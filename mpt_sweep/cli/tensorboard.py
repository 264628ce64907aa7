"""Makes out_dir/tensorboard: a link to each run's event files, named after its settings."""

import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.event_files import EventFiles
from mpt_sweep.store.folders import RunFolder, make_folder
from mpt_sweep.store.plans import read_plans
from mpt_sweep.store.reading import exists, names_in
from mpt_sweep.store.states import StoredRun
from mpt_sweep.terminal import note

_LONGEST_NAME = 200


def prepare_tensorboard(out_dir: Path, entries: Sequence[StoredRun]) -> str:
    """Link a command's runs, and write those that are done. Returns how to open TensorBoard."""
    out_dir.mkdir(parents=True, exist_ok=True)
    for entry in entries:
        make_folder(entry.folder.path)
        entry.folder.events.mkdir(exist_ok=True)
        if entry.done:
            _write_finished(entry)
    planned = (trial for plan in read_plans(out_dir, []).values() for trial in plan.trials())
    logdir = out_dir / "tensorboard"
    try:
        _link(logdir, [*(entry.trial for entry in entries), *planned])
    except OSError as error:
        note(f"TensorBoard will name the runs by their folders, since links failed: {error}")
        logdir = out_dir / "runs"
    beside = Path(sys.executable).with_name("tensorboard")
    program = beside if beside.exists() and not shutil.which("tensorboard") else "tensorboard"
    return f"For the curves: {shlex.join([str(program), '--logdir', str(logdir)])}"


def _write_finished(entry: StoredRun) -> None:
    files = EventFiles(entry.folder, entry.trial.run.settings)
    if entry.record is None or files.are_current(entry.record):
        return
    if claim := Claim.take(entry.folder.path):
        with claim:
            files.write_record(entry.record, entry.folder.record.stat().st_mtime)


def _link(logdir: Path, trials: Sequence[Trial]) -> None:
    """Names change when a later command varies a further setting, so all are made anew."""
    known = {trial.name: trial for trial in trials}
    folders = {name: RunFolder.of(logdir.parent, name).events for name in known}
    labels = RunLabels(trial for name, trial in known.items() if exists(folders[name]))
    names = {name: _as_file_name(labels.short(name)) for name in labels.settings}
    counts = Counter(link.casefold() for link in names.values())
    wanted = {
        link if counts[link.casefold()] == 1 else f"{link},{name[-21:]}": (
            Path("..") / folders[name].relative_to(logdir.parent)
        )
        for name, link in names.items()
    }
    logdir.mkdir(exist_ok=True)
    for link, target in _our_links(logdir).items():
        if wanted.get(link.name) != target:
            link.unlink(missing_ok=True)
    for name, target in wanted.items():
        with suppress(FileExistsError):
            (logdir / name).symlink_to(target, target_is_directory=True)


def _as_file_name(label: str) -> str:
    return re.sub(r"[^\w=,.+-]+", "_", label.replace(", ", ","), flags=re.ASCII)[:_LONGEST_NAME]


def _our_links(logdir: Path) -> dict[Path, Path]:
    """Each with its target. Whatever else a user has put there is left alone."""
    links = {}
    for path in (logdir / name for name in names_in(logdir)):
        with suppress(OSError):
            if (target := path.readlink()).parts[:2] == ("..", "runs"):
                links[path] = target
    return links


def drop_dead_links(out_dir: Path) -> None:
    """Remove the links to runs that were deleted."""
    for link in _our_links(out_dir / "tensorboard"):
        if not exists(link):
            link.unlink(missing_ok=True)

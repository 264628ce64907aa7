"""A copy of the code, so that later edits do not reach queued runs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from mpt_sweep.installation import CONF_DIR, PACKAGE_DIR
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.user_code import source_of


def freeze(trials: Sequence[Trial], destination: Path) -> None:
    """Copy this package, and the user's modules that the trials import."""
    skipped = shutil.ignore_patterns("__pycache__", "conf")
    for source, copy in ((PACKAGE_DIR, "mpt_sweep"), (CONF_DIR, "mpt_sweep/conf")):
        shutil.copytree(source, destination / copy, ignore=skipped, copy_function=shutil.copyfile)
    targets = {part.target for trial in trials for part in trial.components if part.target}
    for root in {root for target in targets for root in source_of(target).roots}:
        _copy_source(root.absolute(), destination / root.name, destination)


def _copy_source(source: Path, copy: Path, destination: Path) -> None:
    """What is not Python is linked: it may be large, and the code may look for it by its side."""
    if source.suffix == ".py":
        shutil.copyfile(source, copy)
    elif source.is_dir() and not destination.is_relative_to(source) and any(source.rglob("*.py")):
        copy.mkdir()
        for child in source.iterdir():
            _copy_source(child, copy / child.name, destination)
    elif source.name != "__pycache__":
        copy.symlink_to(source)

"""Versions of the user's code that count as an earlier one, kept under out_dir/same_code."""

import fnmatch
from collections.abc import Collection
from pathlib import Path

from mpt_sweep import atomic
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.user_code import HASH_LENGTH, source_of
from mpt_sweep.store.format1 import format1_hash
from mpt_sweep.store.reading import names_in, read
from mpt_sweep.store.records import Stored

_FOLDER = "same_code"


class _Equivalence(Stored):
    target: str
    source: str | None
    counts_as: str | None


def _path(out_dir: Path, target: str) -> Path:
    return out_dir / _FOLDER / f"{digest([target, source_of(target).hash])}.json"


def code_in_effect(out_dir: Path, target: str, stored: Collection[str | None]) -> str | None:
    """The hash that runs of `target` carry in this folder, as its source now stands.

    `stored` has the hashes of the runs at hand, in case one of them is from format 1.
    """
    if declared := read(_path(out_dir, target), _Equivalence):
        return declared.counts_as
    source = source_of(target).hash
    old = {code for code in stored if len(code or "") != HASH_LENGTH}
    if old and source not in stored:
        # Format 1 overlooked some edits, so its hash is believed only until it is tied to ours.
        names = fnmatch.filter(names_in(out_dir / _FOLDER), "[!.]*.json")
        tied = (read(out_dir / _FOLDER / name, _Equivalence) for name in names)
        old -= {each.counts_as for each in tied if each and each.target == target}
        if old and (code := format1_hash(target)) in old:
            return code
    return source


def declare_same(out_dir: Path, target: str, code: str | None) -> None:
    """From now on, `target`'s present source counts as the version with this hash."""
    path = _path(out_dir, target)
    equivalence = _Equivalence(target=target, source=source_of(target).hash, counts_as=code)
    if read(path, _Equivalence) != equivalence:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(path, equivalence.model_dump_json())

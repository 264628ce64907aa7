"""Each image's kept scores, in files that hold only numbers. Reading them needs no torch.

A set has one .npz with a value for each image. One small file beside those has the quantiles of
them all, so that a report need not read every image's.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from mpt_sweep import atomic
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.measurements import Labels, kept_key
from mpt_sweep.specs.runs import ImageSet
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import ABSENT, Unreadable, patiently, read_bytes
from mpt_sweep.store.records import Record

QUANTILES = 200
CLASS_COLUMNS = ("label", "predicted")
# The score of an image on which the network overflowed.
_LOWEST = np.finfo(np.float64).min

Columns = dict[str, np.ndarray]


class ScoreFiles:
    """The scores that were kept of the weights that a record describes."""

    def __init__(self, folder: RunFolder, record: Record) -> None:
        self._path, self._record = folder.scores(record), record

    def quantiles(self, evaluation: Evaluation, labels: Labels | None = None) -> dict[str, Columns]:
        """By the name in `scored_sets` and the score's label, `QUANTILES` scores in rising order.

        Each stands for an equal share of the set, so their histogram is the set's. Images on which
        the network overflowed are left out. It is empty if nothing was kept, and reads one small
        file otherwise.
        """
        kept = self._kept(evaluation, labels or {})
        stored = self._read_quantiles() if kept else {}
        found = {
            name: {
                label: stored[at]
                for label, key in keys.items()
                if (at := _at(images, key)) in stored
            }
            for name, (images, keys) in kept.items()
        }
        return {name: columns for name, columns in found.items() if columns}

    def read(self, evaluation: Evaluation, labels: Labels | None = None) -> dict[str, Columns]:
        """By the name in `scored_sets`: each image's `label`, `predicted` class and scores.

        A negative class is that of an image on which the network overflowed.
        """
        found = {}
        for name, (images, keys) in self._kept(evaluation, labels or {}).items():
            columns = self._read_set(images)
            if not columns.keys() >= {*keys.values()}:
                raise self._unreadable(self._file(images), "is incomplete")
            found[name] = {column: columns[column] for column in CLASS_COLUMNS}
            found[name] |= {label: columns[key] for label, key in keys.items()}
        return found

    def add(self, images: ImageSet, columns: Columns) -> None:
        """Store these beside what the set has already: `CLASS_COLUMNS`, and scores by key."""
        quantiles = {
            _at(images, key): _quantiles(values)
            for key, values in columns.items()
            if key not in CLASS_COLUMNS
        }
        columns = columns | {name: columns[name].astype(np.int32) for name in CLASS_COLUMNS}
        with suppress(Unreadable):
            columns = self._read_set(images) | columns
        with suppress(Unreadable):
            quantiles = self._read_quantiles() | quantiles
        self._path.mkdir(exist_ok=True)
        with atomic.replacing(self._file(images)) as file:
            np.savez(file, **cast(dict[str, Any], columns))
        atomic.write(self._quantile_file, save(quantiles))

    def _kept(
        self, evaluation: Evaluation, labels: Labels
    ) -> dict[str, tuple[ImageSet, dict[str, str]]]:
        """Each set that the record has scores of, with the key for each score's label."""
        found = {}
        for name, images in evaluation.scored_sets.items():
            kept = (
                s for s in evaluation.scores if kept_key(s, images) in self._record.measurements
            )
            if keys := {labels.get(score.key, score.name): score.key for score in kept}:
                found[name] = images, keys
        return found

    def _file(self, images: ImageSet) -> Path:
        return self._path / f"{images.fingerprint}.npz"

    @property
    def _quantile_file(self) -> Path:
        return self._path / "quantiles.safetensors"

    def _read_set(self, images: ImageSet) -> Columns:
        def read() -> Columns:
            with np.load(self._file(images), allow_pickle=False) as archive:
                return dict(archive)

        try:
            return patiently(read)
        except (*ABSENT, ValueError, TypeError, EOFError, BadZipFile):
            raise self._unreadable(self._file(images), "is missing or damaged") from None

    def _read_quantiles(self) -> Columns:
        try:
            return load(read_bytes(self._quantile_file))
        except (*ABSENT, SafetensorError):
            raise self._unreadable(self._quantile_file, "is missing or damaged") from None

    def _unreadable(self, path: Path, problem: str) -> Unreadable:
        return Unreadable(
            f"{path} {problem}; delete its folder and repeat the sweep with keep_scores=true"
        )


def _at(images: ImageSet, key: str) -> str:
    return f"{images.fingerprint}/{key}"


def _quantiles(scores: np.ndarray) -> np.ndarray:
    ranked = np.sort(scores[scores > _LOWEST])
    middles = (2 * np.arange(QUANTILES) + 1) * len(ranked) // (2 * QUANTILES)
    return ranked[middles] if len(ranked) else ranked

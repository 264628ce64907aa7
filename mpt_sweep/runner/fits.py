"""What measuring leaves beside a run's weights: fitted detectors, thresholds and kept scores.

Each names the weights that it was made from, so none outlives them. Each is written before the
record that needs it, and no run counts as unfinished for the lack of a fit or a threshold.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from mpt_sweep.evaluation.detector import Fit, Fits, Unstorable
from mpt_sweep.runner.tensors import read_tensors, write_tensors
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import ImageSet
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.store.records import Record
from mpt_sweep.store.scores import ScoreFiles


class StoredFits(Fits):
    """Those of one run. `before_writing` may raise to forbid a write."""

    def __init__(
        self, folder: RunFolder, record: Record, before_writing: Callable[[], None] | None = None
    ) -> None:
        self._folder, self._before_writing = folder, before_writing
        self._origin = f"{record.run.name} {record.weights_checksum}"
        self._scores = ScoreFiles(folder, record)

    def fit(self, detector: Component) -> Fit:
        return self._read(self._folder.fit(detector), detector.key)

    def keep_fit(self, detector: Component, fit: Fit | Unstorable) -> None:
        tensors, obstacle = ({}, str(fit)) if isinstance(fit, Unstorable) else (fit, "")
        self._write(self._folder.fit(detector), tensors, detector.key, obstacle)

    def thresholds(self) -> dict[str, Tensor]:
        """Each score's `metrics.threshold_table`, by its threshold's key; or else `Unreadable`."""
        return self._read(self._folder.thresholds)

    def keep_thresholds(self, tables: dict[str, Tensor]) -> None:
        with suppress(Unreadable):
            tables = self.thresholds() | tables
        self._write(self._folder.thresholds, tables)

    def keep_scores(self, images: ImageSet, columns: dict[str, np.ndarray]) -> None:
        if self._before_writing:
            self._before_writing()
        self._scores.add(images, columns)

    def _read(self, path: Path, key: str = "") -> dict[str, Tensor]:
        try:
            file = read_tensors(path)
        except FileNotFoundError:
            raise Unreadable(f"{path} is missing") from None
        with suppress(ValueError, TypeError):
            *origin, obstacle = json.loads(file.note)
            if file.checksum and origin == [self._origin, key]:
                if obstacle:
                    raise Unstorable(obstacle)
                return file.tensors
        raise Unreadable(f"{path} was not made from this run's weights")

    def _write(
        self, path: Path, tensors: dict[str, Tensor], key: str = "", obstacle: str = ""
    ) -> None:
        if self._before_writing:
            self._before_writing()
        write_tensors(path, tensors, json.dumps([self._origin, key, obstacle]))

"""The files of one run, under out_dir/runs/<name>."""

import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mpt_sweep import atomic
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.measurements import KEPT_SUFFIX, calibration_key
from mpt_sweep.store.reading import Unreadable, exists, read
from mpt_sweep.store.records import Failure, Record

# Set inside a SLURM task, so that a failure can say where its log is.
LOG_VARIABLE = "MPT_SWEEP_LOG"


def make_folder(folder: Path) -> None:
    """Make a folder in an out_dir, but never the out_dir: a missing one was moved away."""
    if folder.parent.name == "runs":
        folder.parent.mkdir(exist_ok=True)
    folder.mkdir(exist_ok=True)


def file_name(score: Component) -> str:
    """Its key, with whatever a user has called it made fit for a file's name."""
    return re.sub(r"\W+", "_", score.name, flags=re.ASCII)[:32] + score.key[len(score.name) :]


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files, and their reading and writing."""

    path: Path

    @classmethod
    def of(cls, out_dir: Path, name: str) -> Self:
        return cls(out_dir / "runs" / name)

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def damaged_checkpoint(self) -> Path:
        """Where a checkpoint that failed its checksum lies until the run has finished."""
        return self.path / "damaged_checkpoint.safetensors"

    @property
    def replaced_record(self) -> Path:
        """The record of weights that were lost, once the run has been trained again."""
        return self.path / "replaced_record.json"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def thresholds(self) -> Path:
        """Each score's thresholds, for any share of in-distribution images to keep."""
        return self.path / "thresholds.safetensors"

    def fit(self, detector: Component) -> Path:
        """What fitting this detector to the training images has found."""
        return self.path / f"fit-{file_name(detector)}.safetensors"

    def scores(self, record: Record) -> Path:
        """The folder of each image's kept scores, named for the weights that gave them."""
        return self.path / f"scores-{(record.weights_checksum or '0')[:12]}"

    @property
    def backbone(self) -> Path:
        """A frozen backbone's weights, which `weights` then leaves out."""
        return self.path / "backbone.safetensors"

    @property
    def record(self) -> Path:
        return self.path / "record.json"

    @property
    def draft(self) -> Path:
        """The record while its evaluation is under way."""
        return self.path / "draft.json"

    @property
    def curves(self) -> Path:
        """The curves so far, until the record has them."""
        return self.path / "curves.json"

    @property
    def events(self) -> Path:
        """The folder of TensorBoard's files."""
        return self.path / "tensorboard"

    @property
    def failure(self) -> Path:
        return self.path / "failure.json"

    def read_record(self) -> Record | None:
        return self._as_files_stand(read(self.record, Record))

    def read_draft(self) -> Record | None:
        return self._as_files_stand(read(self.draft, Record))

    def _as_files_stand(self, record: Record | None) -> Record | None:
        """Deleted scores can be asked for again, and no run is retrained for its calibration."""
        if record is None:
            return None
        kept = [key for key in record.measurements if key.endswith(KEPT_SUFFIX)]
        if kept and not exists(self.scores(record)):
            for key in kept:
                del record.measurements[key]
        if record.format == 1 and record.status == "finished" and not exists(self.weights):
            for evaluation in record.evaluations:
                record.measurements[calibration_key(evaluation.test)] = {}
        return record

    def read_failure(self) -> Failure | None:
        try:
            return read(self.failure, Failure)
        except Unreadable as error:
            return Failure(cause=str(error), traceback="", time=0, log=None)

    def write_draft(self, record: Record) -> None:
        atomic.write(self.draft, record.model_dump_json(indent=1))

    def publish(self, record: Record) -> None:
        """One rename makes the record and removes the draft, so no kill leaves both."""
        self.write_draft(record)
        self.draft.replace(self.record)
        has_scores = any(key.endswith(KEPT_SUFFIX) for key in record.measurements)
        for folder in self.path.glob("scores-*"):
            if not has_scores or folder != self.scores(record):
                shutil.rmtree(folder, ignore_errors=True)

    def write_failure(self, cause: str, traceback: str) -> None:
        log = os.environ.get(LOG_VARIABLE)
        failure = Failure(cause=cause, traceback=traceback, time=time.time(), log=log)
        make_folder(self.path)
        atomic.write(self.failure, failure.model_dump_json(indent=1))

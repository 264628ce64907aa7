"""A run's curves and figures as TensorBoard's event files.

TensorBoard's readers differ in which points they discard after a restart, so none is stored
twice: each writer empties the earlier files and starts a new one with all the points so far.
"""

import io
import math
import os
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpt_sweep import atomic
from mpt_sweep.errors import UserError
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.evaluations import labels_of
from mpt_sweep.specs.labels import evaluation_labels, listed_settings
from mpt_sweep.specs.runs import Training
from mpt_sweep.store.curves import Curves
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import exists, names_in, read_bytes
from mpt_sweep.store.records import Record

_PREFIX = "events.out.tfevents."


def require_tensorboard() -> None:
    """Refuse, with the install command, unless event files can be written."""
    try:
        import tensorboard.summary.writer.record_writer  # noqa: F401
    except ImportError:
        raise UserError(
            f"tensorboard=true needs TensorBoard: {shlex.quote(sys.executable)} -m pip install "
            "tensorboard"
        ) from None


class EventFiles:
    """Writes into a run's folder, for whoever holds its claim."""

    def __init__(self, folder: RunFolder, settings: Training) -> None:
        self._folder, self._settings = folder.events, settings
        self._file: Path | None = None
        self._epochs = 0
        # Holds a hash of the record, once the files have all of it.
        self._stamp = self._folder / "complete"

    def are_current(self, record: Record) -> bool:
        """Whether they hold all that this record does."""
        return exists(self._stamp) and read_bytes(self._stamp) == _hash(record)

    def write_curves(self, curves: Curves, ended: float | None = None) -> None:
        """Add the epochs that are new. `ended` is the time of the last, if that is not now."""
        if self._file is None:
            self._start()
        ends = curves.epoch_ends[: curves.epochs]
        ends = ends if len(ends) == curves.epochs else [0] * curves.epochs
        began = (ended or time.time()) - max(ends, default=0)
        self._append(
            _scalars(
                {f"curves/{name}": v[at] for name, v in curves.values.items() if at < len(v)},
                at + 1,
                began + ends[at],
            )
            for at in range(self._epochs, curves.epochs)
        )
        self._epochs = curves.epochs

    def write_record(self, record: Record, ended: float | None = None) -> None:
        """Add the last of the curves, and the figures at their last step."""
        self.write_curves(Curves.of(record), ended)
        self._append([_scalars(dict(_figures(record)), self._epochs, ended or time.time())])
        atomic.write(self._stamp, _hash(record), durable=False)

    def _start(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._folder.mkdir(exist_ok=True)
        self._stamp.unlink(missing_ok=True)
        earlier = [name for name in names_in(self._folder) if name.startswith(_PREFIX)]
        # Not deleted at once, since a TensorBoard that is reading a file stops if it vanishes.
        for path in (self._folder / name for name in earlier):
            if path.stat().st_size:
                os.truncate(path, 0)
            else:
                path.unlink()
        numbers = (name.removeprefix(_PREFIX) for name in earlier)
        number = 1 + max((int(each) for each in numbers if each.isdecimal()), default=0)
        self._file, self._epochs, now = self._folder / f"{_PREFIX}{number:06}", 0, time.time()
        settings = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in listed_settings(self._settings).items()
        }
        self._append(
            [
                Event(wall_time=now, file_version="brain.Event:2"),
                # Makes a TensorBoard that is open drop the points of the earlier files.
                Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)),
                Event(wall_time=now, summary=hparams_pb(settings, self._folder.parent.name)),
            ]
        )

    def _append(self, events: Iterable[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        writer = RecordWriter(content := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        # Nothing can be read after half a record, so a write that fails gives the file up.
        path, self._file = self._file, None
        assert path is not None
        with path.open("ab") as file:
            file.write(content.getvalue())
        self._file = path


def _hash(record: Record) -> bytes:
    return digest([record.curves, dict(_figures(record))]).encode()


def _scalars(values: dict[str, float], step: int, wall_time: float) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(wall_time=wall_time, step=step)
    for tag, value in values.items():
        if not math.isnan(value):
            event.summary.value.add(tag=tag, simple_value=value)
    return event


def _figures(record: Record) -> Iterator[tuple[str, float]]:
    """By tag. A figure names its evaluation only if it is not the same in all of them."""
    if record.diverged_at_step is not None:
        yield "results/diverged_at_step", record.diverged_at_step
    labels = labels_of([c for each in record.evaluations for c in (*each.scores, *each.chosen)])
    found = [each.figures(record.measurements, labels) for each in record.evaluations]
    for figures, label in zip(found, evaluation_labels(record.evaluations), strict=True):
        for name, value in figures.items():
            differs = any(
                other.get(name, value) != value for other in found if other is not figures
            )
            group = "results_by_part" if "@" in name else "results"
            yield f"{group}/{name}" + (f" [{label}]" if differs else ""), value

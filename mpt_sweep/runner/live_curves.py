"""Shows a run's curves to the pool, to `show` and `status`, and to TensorBoard while it trains."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mpt_sweep import atomic
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.runner.messages import EpochEnded
from mpt_sweep.specs.runs import Run
from mpt_sweep.store.claims import Claim, ClaimLost
from mpt_sweep.store.curves import Curves
from mpt_sweep.store.event_files import EventFiles
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.records import Record
from mpt_sweep.terminal import note
from mpt_sweep.training.trainer import Trainer

_LEAST_SECONDS_APART, _MOST_SECONDS_APART = 2.0, 60.0
# On a slow file system, writes are spaced out until they take no more than this share of the time.
_SHARE_OF_TIME = 0.01


class LiveCurves:
    """The curves of one attempt. They are only for show, so a write that fails fails no run."""

    def __init__(self, run: Run, device: WorkerDevice, claim: Claim) -> None:
        self._run, self._send, self._claim = run, device.send, claim
        self._folder = RunFolder.of(device.execution.out_dir, run.name)
        wanted = device.execution.tensorboard
        self._events = EventFiles(self._folder, run.settings) if wanted else None
        self._written: int | None = None
        self._due = time.monotonic() + _LEAST_SECONDS_APART
        self._warned = False

    @contextmanager
    def following(self, trainer: Trainer, epoch_ends: list[float]) -> Iterator[Callable[[], None]]:
        """Gives what to call after each step. The last epochs are written however this ends."""

        def write() -> None:
            if trainer.epochs_done != self._written:
                self._write(Curves(values=trainer.curves(), epoch_ends=epoch_ends))
                self._written = trainer.epochs_done

        def after_step() -> None:
            if time.monotonic() >= self._due:
                write()

        try:
            yield after_step
        except BaseException:
            # After an error of the device the curves cannot be read, and that error is the cause.
            with suppress(RuntimeError, OSError, ClaimLost):
                write()
            raise
        write()

    def finish(self, record: Record) -> None:
        """Hand over to the record, which has been published."""
        with self._writing():
            self._folder.curves.unlink(missing_ok=True)
            if self._events and not self._events.are_current(record):
                self._events.write_record(record)

    def _write(self, curves: Curves) -> None:
        self._send(EpochEnded(self._run.name, curves.describe(self._run.settings.epochs)))
        started = time.monotonic()
        with self._writing():
            atomic.write(self._folder.curves, curves.model_dump_json(), durable=False)
            pause = min((time.monotonic() - started) / _SHARE_OF_TIME, _MOST_SECONDS_APART)
            self._due = started + max(pause, _LEAST_SECONDS_APART)
            if self._events:
                self._events.write_curves(curves)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._claim.check()
        try:
            yield
        except OSError as error:
            self._due = time.monotonic() + _MOST_SECONDS_APART
            if not self._warned:
                note(f"The curves of {self._run.name} could not be written: {error}")
            self._warned = True

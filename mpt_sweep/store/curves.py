"""A run's curves, from its record or, until it has one, from the file that training keeps."""

import math
from contextlib import suppress

from pydantic import Field

from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable, read
from mpt_sweep.store.records import Record, Stored

_SHORT_NAMES = {"accuracy": "acc", "validation_accuracy": "val acc"}


class Curves(Stored):
    """A value for each finished epoch, by name."""

    values: dict[str, list[float]] = Field(default_factory=dict)
    # The seconds of training that had passed when each epoch ended.
    epoch_ends: list[float] = Field(default_factory=list)

    @classmethod
    def of(cls, record: Record) -> "Curves":
        return cls(values=record.curves, epoch_ends=record.epoch_ends)

    @property
    def epochs(self) -> int:
        return max(map(len, self.values.values()), default=0)

    @property
    def latest(self) -> dict[str, float]:
        """The values of the last finished epoch."""
        last = {name: values[-1] for name, values in self.values.items() if values}
        return {name: value for name, value in last.items() if math.isfinite(value)}

    def describe(self, epochs: int) -> str:
        """Such as `epoch 3/30, loss 0.412, acc 0.871`, for a run of this many epochs."""
        figures = (f"{_SHORT_NAMES.get(name, name)} {v:.3f}" for name, v in self.latest.items())
        return ", ".join([f"epoch {self.epochs}/{epochs}", *figures])


def how_it_diverged(record: Record) -> str:
    """When a run diverged, and what to try."""
    step = "" if record.diverged_at_step is None else f" at step {record.diverged_at_step:,}"
    epochs = record.run.settings.epochs
    return (
        f"Its loss or weights stopped being finite{step}, in epoch "
        f"{min(Curves.of(record).epochs + 1, epochs)} of {epochs}. "
        "Try a smaller lr, or warmup=0.1 clip=1."
    )


def curves_so_far(folder: RunFolder) -> Curves:
    """Those of a run that has no record. They are only for show, so a damaged file gives none."""
    with suppress(Unreadable, OSError):
        if draft := folder.read_draft():
            return Curves.of(draft)
        return read(folder.curves, Curves) or Curves()
    return Curves()

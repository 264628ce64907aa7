"""Names for the runs of a listing, since a folder's name hides most settings in a hash."""

from collections.abc import Iterable

from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.labels import as_label, describe_images, listed_settings, telling_apart
from mpt_sweep.specs.runs import AXES, as_text


class RunLabels:
    """What tells each of some runs from the others, by the run's name."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        runs = {trial.name: trial.run for trial in trials}
        rows = [
            {key: as_text(value) for key, value in listed_settings(run.settings).items()}
            | {"held_out": str(run.train.held_out), "train_data": describe_images(run.train)}
            for run in runs.values()
        ]
        self.settings = dict(zip(runs, telling_apart(rows), strict=True))
        keys = [*AXES, *(key for row in rows for key in row)]
        named = {*AXES, *(key for label in self.settings.values() for key in label)}
        shown = [key for key in dict.fromkeys(keys) if key in named]
        # For a table: the same keys for every run, and the grid's axes among them.
        self.columns = {
            name: {key: row.get(key, "") for key in shown}
            for name, row in zip(runs, rows, strict=True)
        }

    def short(self, name: str) -> str:
        """Such as `seed=1, lr=0.1`, or the name of a run that is alone."""
        return as_label(self.settings[name]) or name

    def full(self, name: str) -> str:
        """The name, and in brackets whatever of `short` it does not show."""
        hidden = {key: value for key, value in self.settings[name].items() if key not in AXES}
        return f"{name} ({as_label(hidden)})" if hidden else name

"""Live progress on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from mpt_sweep import cost
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.terminal import duration, note

_QUIET_SECONDS = 30
_MOST_RUNS_SHOWN = 8


class Meter:
    """The share of a pool's work that is done, and the latest epoch of each run under way."""

    def __init__(self, trials: Sequence[Trial], labels: RunLabels | None = None) -> None:
        self.labels = labels or RunLabels(trials)
        self._latest: dict[str, str] = {}
        self._costs = {trial.name: cost.core_seconds(trial) for trial in trials}
        self._left = sum(self._costs.values())
        self._total = self._left
        self._fractions: dict[str, float] = {}
        self._worked, self._ended = 0.0, 0
        self._started = self._printed = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(BarColumn(), TextColumn("{task.description}"), console=console)
        self._task = self._bar.add_task("starting", total=1)
        self._live = (
            Live(self._bar, console=console, transient=True) if sys.stderr.isatty() else None
        )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def epoch_ended(self, name: str, latest: str) -> None:
        self._latest[name] = latest
        self._show()

    def advance(self, name: str, fraction: float) -> None:
        """A run's first report sets its base, since a resumed run did not do that work now."""
        before = self._fractions.get(name)
        self._left -= self._costs[name] * (fraction - (before or 0))
        self._worked += 0 if before is None else self._costs[name] * (fraction - before)
        self._fractions[name] = fraction
        self._show()

    def end(self, name: str, how: str, cause: str = "") -> None:
        rest = self._costs[name] * (1 - self._fractions.pop(name, 0))
        self._left -= rest
        self._worked += rest if how == "finished" else 0
        self._ended += 1
        self._latest.pop(name, None)
        self._show(f"{self.labels.full(name)} {how}" + (f": {cause}" if cause else ""))

    def _show(self, event: str = "") -> None:
        now, done = time.monotonic(), min(1.0, max(0.0, 1 - self._left / self._total))
        text = f"{self._ended}/{len(self._costs)} runs, {done:.0%}"
        if self._worked > 0 and self._ended < len(self._costs):
            text += f", about {duration((now - self._started) * self._left / self._worked)} left"
        self._bar.update(self._task, completed=done, description=text)
        shown = list(self._latest.items())[:_MOST_RUNS_SHOWN]
        runs = [f"  {self.labels.short(name)}: {latest}" for name, latest in shown]
        if self._live:
            self._live.update(Group(self._bar, *map(Text, runs)), refresh=bool(event))
            if event:
                self._live.console.print(event, markup=False, highlight=False, soft_wrap=True)
        elif event or now - self._printed > _QUIET_SECONDS:
            self._printed = now
            note(f"[{text}] {event}" if event else "\n".join([f"[{text}]", *runs]))

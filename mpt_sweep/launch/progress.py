"""Live progress on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mpt_sweep import cost
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.terminal import duration, note

_QUIET_SECONDS = 30


class Meter:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self._costs = {trial.name: cost.core_seconds(trial) for trial in trials}
        self._left = sum(self._costs.values())
        self._total = self._left
        self._fractions: dict[str, float] = {}
        self._worked, self._ended = 0.0, 0
        self._started = self._printed = time.monotonic()
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._live = sys.stderr.isatty()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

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
        self._show(f"{name} {how}: {cause}" if cause else f"{name} {how}")

    def _show(self, event: str = "") -> None:
        now, done = time.monotonic(), min(1.0, max(0.0, 1 - self._left / self._total))
        text = f"{self._ended}/{len(self._costs)} runs, {done:.0%}"
        if self._worked > 0 and self._ended < len(self._costs):
            text += f", about {duration((now - self._started) * self._left / self._worked)} left"
        self._bar.update(self._task, completed=done, description=text)
        if self._live and event:
            self._bar.console.print(event, markup=False, highlight=False, soft_wrap=True)
        elif not self._live and (event or now - self._printed > _QUIET_SECONDS):
            self._printed = now
            note(f"[{text}] {event}".rstrip())

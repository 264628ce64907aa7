"""What a pool concludes from failures: that a device is broken, or that the whole sweep is."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable

from mpt_sweep.runner.messages import Ended
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.runs import as_text

# Workers that fail in a row, after which a device rests while another is sound.
_STRIKES = 3
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 30, 900
_LEAST_FAILURES_ALIKE = 3


class DeviceHealth:
    """Rests devices that keep failing, which they do so quickly that they would take every run."""

    def __init__(self, devices: Iterable[str]) -> None:
        self._devices = set(devices)
        self._strikes: Counter[str] = Counter()
        self._struck_at: dict[str, float] = {}

    def worker_failed(self, device: str) -> None:
        """Count one strike, however many runs the worker had."""
        self._strikes[device] += 1
        self._struck_at[device] = time.monotonic()

    def run_advanced(self, device: str) -> None:
        """Clear the device's strikes."""
        self._strikes[device] = 0

    def has_sound_alternative(self, *devices: str) -> bool:
        """Whether a device other than these is not under suspicion."""
        return any(self._strikes[other] < _STRIKES for other in self._devices - {*devices})

    def is_resting(self, device: str) -> bool:
        """Whether the device gets no work for now. Each rest is twice as long as the last."""
        excess = self._strikes[device] - _STRIKES
        if excess < 0 or not self.has_sound_alternative(device):
            return False
        rest = min(_LONGEST_REST_SECONDS, _FIRST_REST_SECONDS * 2**excess)
        return time.monotonic() - self._struck_at[device] < rest


class FailuresAlike:
    """Notices a sweep whose first runs all fail for one cause, so that the rest would too."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self._possible = True
        self._furthest = 0.0
        self._parts: set[str] = set()
        self._values: set[tuple[str, str]] = set()

    def observe(self, trial: Trial, ended: Ended) -> None:
        """Take in a run's final ending."""
        self.causes.append(ended.cause)
        # Shapes, sizes and run names differ between runs that fail for the same reason.
        kinds = {re.sub(r"\S*\d\S*", "", cause) for cause in self.causes[-2:]}
        self._possible &= ended.how == "failed" and len(kinds) == 1
        if self._possible:
            self._furthest = max(self._furthest, ended.fraction)
            self._parts |= _parts(trial)
            self._values |= _values(trial)

    @property
    def suspected(self) -> bool:
        return self._possible and bool(self.causes)

    def novelty(self, trial: Trial) -> tuple[int, int]:
        """How far a trial differs from those that failed: trying it next tells the most."""
        return len(_parts(trial) - self._parts), len(_values(trial) - self._values)

    def is_certain(self, waiting: Iterable[Trial], running: Collection[float]) -> bool:
        """Whether every part has failed, and no run has got further than the failures did."""
        return (
            self._possible
            and len(self.causes) >= _LEAST_FAILURES_ALIKE
            and all(fraction <= self._furthest for fraction in running)
            and all(_parts(trial) <= self._parts for trial in waiting)
        )


def _parts(trial: Trial) -> set[str]:
    """Its data and components. Model and loss count as a pair, since either may suit the other."""
    model, loss, *others = (part.key for part in trial.components)
    return {trial.run.train.fingerprint, f"{model} {loss}", *others}


def _values(trial: Trial) -> set[tuple[str, str]]:
    return {(key, as_text(value)) for key, value in trial.run.settings.flat().items()}

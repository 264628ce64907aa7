"""What a pool and its workers say to each other. Free of torch, which the pool never imports."""

from dataclasses import dataclass
from typing import Literal

from mpt_sweep.specs.runs import Trial


@dataclass(frozen=True)
class Pack:
    """Trials to run side by side on one device."""

    trials: tuple[Trial, ...]
    threads: int = 1


@dataclass(frozen=True)
class Progress:
    fractions: dict[str, float]


@dataclass(frozen=True)
class Ended:
    name: str
    how: Literal["finished", "diverged", "stopped", "busy", "failed"]
    advanced: bool = False
    cause: str = ""
    traceback: str = ""

    @property
    def ends_worker(self) -> bool:
        """After a failure the process cannot be trusted: CUDA errors, for one, are sticky."""
        return self.how in ("failed", "stopped")

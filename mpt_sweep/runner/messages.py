"""What a pool and its workers say to each other. Free of torch, which the pool never imports."""

from dataclasses import dataclass, field
from typing import Literal

from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.store.states import State


@dataclass(frozen=True)
class Pack:
    """Trials to run side by side on one device."""

    trials: tuple[Trial, ...]
    threads: int = 1
    # The accelerations that have failed for this model on this device, with the causes.
    stepped_down: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """The share of each named run that is done."""

    fractions: dict[str, float]


@dataclass(frozen=True)
class EpochEnded:
    """A run's latest epoch, with its loss and accuracy, in words."""

    name: str
    latest: str


@dataclass(frozen=True)
class Verifying:
    """The acceleration that is being tried, or None. A worker that ends now was ended by it."""

    acceleration: Literal["compile", "cuda_graph"] | None
    cause: str = ""


@dataclass(frozen=True)
class Ended:
    """How a worker's attempt at a run came out."""

    name: str
    how: State  # "running" if another process has the run
    advanced: bool = False
    cause: str = ""
    traceback: str = ""
    fraction: float = 0
    # The user's modules are no longer as imported, so the next run needs a fresh process.
    left_traces: bool = False

    @property
    def ends_worker(self) -> bool:
        """After a failure the process cannot be trusted: CUDA errors, for one, are sticky."""
        return self.how in ("failed", "stopped") or self.left_traces


Message = Progress | EpochEnded | Verifying | Ended

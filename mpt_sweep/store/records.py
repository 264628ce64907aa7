"""The stored account of one run."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.runs import Run


class Stored(BaseModel):
    """A file that later releases must still read: change its layout only with a migration."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")

    format: Literal[1, 2] = 2


class Environment(BaseModel):
    """How a part of the training ran."""

    versions: dict[str, str]
    hardware: str
    precision: Literal["bf16", "fp32"]
    threads: int
    compiled: bool
    cuda_graph: bool
    runs_on_device: int
    # Whether the backward pass could leave out prior images of negligible weight.
    sampled_prior: bool = False
    # Why compilation or CUDA graphs were given up, if they were.
    stepped_down: dict[str, str] = Field(default_factory=dict)


class Record(Stored):
    """The result of a run: how it was trained, and all that has been measured of it."""

    status: Literal["finished", "diverged"]
    run: Run
    # The headline figures of the last evaluation, for whoever opens the file.
    metrics: dict[str, float] = Field(default_factory=dict)
    diverged_at_step: int | None
    train_seconds: float
    # The part of train_seconds spent building and compiling the network.
    setup_seconds: float = 0
    # How much of train_seconds had passed when each epoch ended.
    epoch_ends: list[float] = Field(default_factory=list)
    evaluation_seconds: float = 0
    # Of the worker so far, when training ended: on the GPU if it used one.
    peak_memory_bytes: int = 0
    # One for each different way in which a part of the training ran.
    environments: list[Environment]
    class_names: list[str]
    # None in format 1, and for a diverged run.
    weights_checksum: str | None = None
    curves: dict[str, list[float]]
    evaluations: tuple[Evaluation, ...] = ()
    measurements: dict[str, dict[str, float]] = Field(default_factory=dict)
    measured_by: list[str] = Field(default_factory=list)

    def covers(self, keys: frozenset[str]) -> bool:
        """Whether nothing among these measurements is left to do."""
        return self.status == "diverged" or self.measurements.keys() >= keys

    def headline(self, evaluation: Evaluation) -> dict[str, float]:
        """An evaluation's figures, without the parts of its means."""
        figures = evaluation.figures(self.measurements)
        return {name: value for name, value in figures.items() if "@" not in name}

    @property
    def made_by(self) -> list[str]:
        """Each version of mpt-sweep that trained or measured a part of this run."""
        trained = (each.versions.get("mpt-sweep", "") for each in self.environments)
        return sorted({*trained, *self.measured_by})

    def at_chance(self, test_accuracy: float) -> bool:
        """Less than a fiftieth of the way from guessing to perfection."""
        chance = 1 / self.run.train.classes
        return test_accuracy < chance + 0.02 * (1 - chance)


class Failure(Stored):
    cause: str
    traceback: str
    time: float
    log: str | None

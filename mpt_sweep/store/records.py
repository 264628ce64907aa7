"""The stored account of one run."""

from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import TRAIN_KEY, Evaluation, Run

OOD_METRICS = ("auroc", "fpr95", "aupr")


class Stored(BaseModel):
    """A file that later releases must still read: change its layout only with a migration."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2] = 2


class Environment(BaseModel):
    versions: dict[str, str]
    hardware: str
    precision: Literal["bf16", "fp32"]
    threads: int
    compiled: bool
    cuda_graph: bool
    runs_on_device: int


class Record(Stored):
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
    curves: dict[str, list[float]]
    evaluations: tuple[Evaluation, ...] = ()
    measurements: dict[str, dict[str, float]] = Field(default_factory=dict)

    def covers(self, keys: frozenset[str]) -> bool:
        """Whether nothing among these measurements is left to do."""
        return self.status == "diverged" or self.measurements.keys() >= keys

    def figures(self, evaluation: Evaluation, scores: dict[str, Component]) -> dict[str, float]:
        """Flat metrics. A mean is left out unless everything under it has been measured."""
        figures: dict[str, float] = {}

        def add(name: str, key: str, field: str) -> float | None:
            if key in self.measurements:
                figures[name] = self.measurements[key][field]
            return figures.get(name)

        def add_mean(name: str, parts: list[float | None]) -> None:
            if parts and None not in parts:
                figures[name] = fmean(part for part in parts if part is not None)

        add("train_accuracy", TRAIN_KEY, "accuracy")
        add("test_accuracy", evaluation.accuracy_key(), "accuracy")
        noisy = [
            add(f"noise_accuracy@{level:g}", evaluation.accuracy_key(level), "accuracy")
            for level in evaluation.noise_levels
        ]
        add_mean("noise_auc", noisy)
        for label, score in scores.items():
            keys = {images.name: evaluation.ood_key(score, images) for images in evaluation.ood}
            for metric in OOD_METRICS:
                name = f"{metric}_{label}"
                add_mean(name, [add(f"{name}@{ood}", key, metric) for ood, key in keys.items()])
        return figures

    def headline(self, evaluation: Evaluation) -> dict[str, float]:
        figures = self.figures(evaluation, {score.name: score for score in evaluation.scores})
        return {name: value for name, value in figures.items() if "@" not in name}

    def at_chance(self, test_accuracy: float) -> bool:
        """Less than a fiftieth of the way from guessing to perfection."""
        chance = 1 / self.run.train.classes
        return test_accuracy < chance + 0.02 * (1 - chance)


class Failure(Stored):
    cause: str
    traceback: str
    time: float
    log: str | None

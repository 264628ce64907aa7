"""What each command asked for, so that a run that never started is still counted."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import model_validator

from mpt_sweep import atomic
from mpt_sweep.specs.evaluations import Evaluation, Trial
from mpt_sweep.specs.runs import Run
from mpt_sweep.store.records import Stored


class Plan(Stored):
    time: float
    # A grid has few evaluations and many runs, so runs point into one list.
    evaluations: list[Evaluation]
    runs: list[tuple[Run, tuple[int, ...]]]

    @model_validator(mode="after")
    def _points_into_list(self) -> Self:
        if any(not 0 <= at < len(self.evaluations) for _, places in self.runs for at in places):
            raise ValueError("a run names an evaluation that is not there")
        return self

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        places: dict[frozenset[str], int] = {}
        evaluations: list[Evaluation] = []

        def place(evaluation: Evaluation) -> int:
            key = evaluation.keys | {evaluation.protocol}
            if places.setdefault(key, len(evaluations)) == len(evaluations):
                evaluations.append(evaluation)
            return places[key]

        runs = [(trial.run, tuple(map(place, trial.evaluations))) for trial in trials]
        return cls(time=time.time(), evaluations=evaluations, runs=runs)

    def trials(self) -> list[Trial]:
        return [
            Trial(run=run, evaluations=tuple(self.evaluations[at] for at in places))
            for run, places in self.runs
        ]


def activity_folder(plan_file: Path) -> Path:
    """A local sweep claims this while it works, which shows its waiting runs to be queued."""
    return plan_file.with_suffix("")


def save_plan(out_dir: Path, trials: Sequence[Trial]) -> Path:
    """Named by its content, so repeating a command only renews its time."""
    plan = Plan.of(trials)
    name = hashlib.sha256(plan.model_dump_json(exclude={"time"}).encode()).hexdigest()[:12]
    path = out_dir / "plans" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(path, plan.model_dump_json())
    return path

"""What each command asked for, so that a run that never started is still counted."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from pydantic import BaseModel, model_validator

from mpt_sweep import atomic
from mpt_sweep.specs.evaluations import Evaluation, Trial
from mpt_sweep.specs.runs import Run
from mpt_sweep.store.claims import Claim, Standing, last_claim, redate_claims
from mpt_sweep.store.reading import Unreadable, names_in, noting_unreadable, read, read_bytes
from mpt_sweep.store.records import Stored
from mpt_sweep.store.states import Launch, State

# What became of a local sweep's runs, by what became of its claim.
_FATES: dict[Standing, tuple[State, str]] = {
    "held": ("queued", ""),
    "released": ("stopped", "its sweep was stopped before it finished"),
    "dead": ("lost", "its sweep's process died"),
    "copied": ("missing", "this folder is a copy, and its sweep worked in the original"),
}


class Plan(Stored):
    """The trials of one command."""

    # Later than that of every plan before it in the folder, whatever the clock says.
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
    def of(cls, trials: Sequence[Trial], asked: float = 0) -> Self:
        places: dict[frozenset[str], int] = {}
        evaluations: list[Evaluation] = []

        def place(evaluation: Evaluation) -> int:
            key = evaluation.keys | {evaluation.protocol}
            if places.setdefault(key, len(evaluations)) == len(evaluations):
                evaluations.append(evaluation)
            return places[key]

        runs = [(trial.run, tuple(map(place, trial.evaluations))) for trial in trials]
        return cls(time=asked, evaluations=evaluations, runs=runs)

    def trials(self) -> list[Trial]:
        return [
            Trial(run=run, evaluations=tuple(self.evaluations[at] for at in places))
            for run, places in self.runs
        ]


class PlanTime(BaseModel):
    """Only the time of a plan, which is far quicker to read than its runs."""

    time: float


def plan_files(out_dir: Path) -> list[Path]:
    names = names_in(out_dir / "plans")
    return [out_dir / "plans" / n for n in names if n.endswith(".json") and not n.startswith(".")]


def read_plans(out_dir: Path, unreadable: list[str]) -> dict[Path, Plan]:
    """Every plan that can be read. A line about each other one is added to `unreadable`."""
    plans = {}
    with noting_unreadable(unreadable):
        for path in plan_files(out_dir):
            with noting_unreadable(unreadable):
                if plan := read(path, Plan):
                    plans[path] = plan
    return plans


def time_of(plan_file: Path) -> float:
    """0 for a plan that cannot be read."""
    with suppress(Unreadable, OSError):
        if plan := read(plan_file, PlanTime):
            return plan.time
    return 0


def save_plan(out_dir: Path, trials: Sequence[Trial]) -> Path:
    """Store a command's plan as the latest. Its content names it, so a repeat adds no file."""
    latest = max(map(time_of, plan_files(out_dir)), default=0)
    plan = Plan.of(trials, max(time.time(), math.nextafter(latest, math.inf)))
    name = hashlib.sha256(plan.model_dump_json(exclude={"time"}).encode()).hexdigest()[:12]
    path = out_dir / "plans" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(path, plan.model_dump_json())
    redate_claims(out_dir / "slurm")
    for parent in (out_dir / "plans", out_dir / "runs"):
        for child in names_in(parent):
            redate_claims(parent / child)
    return path


def prune_plan(path: Path, plan: Plan, unwanted: Callable[[str, Evaluation], bool]) -> None:
    """Take evaluations out of a stored plan, by run name, and with them the runs left with none.

    The file keeps its name, so repeating its command restores it.
    """
    kept = [
        tuple(at for at in places if not unwanted(run.name, plan.evaluations[at]))
        for run, places in plan.runs
    ]
    if not any(kept):
        path.unlink(missing_ok=True)
    elif kept != [places for _, places in plan.runs]:
        # Edited as plain JSON, so that the rest stays in the format that wrote it.
        content = json.loads(read_bytes(path))
        runs = zip(content["runs"], kept, strict=True)
        content["runs"] = [(run, places) for (run, _), places in runs if places]
        atomic.write(path, json.dumps(content, separators=(",", ":")))


def _sweep_folder(plan_file: Path, number: int) -> Path:
    """Several local sweeps can work on one plan at once, and each claims a folder of its own."""
    return plan_file.with_suffix(f".{number}" if number else "")


def announce_sweep(plan_file: Path) -> Claim:
    """The claim that a local sweep holds while it works, which shows its runs to be queued."""
    asked = time_of(plan_file)
    attempts = (Claim.take(_sweep_folder(plan_file, number), asked=asked) for number in count())
    return next(filter(None, attempts))


def local_launches(plan_file: Path, *, only_live: bool) -> Iterator[Launch]:
    """The local sweeps that work or last worked on a plan."""
    for number in count():
        if not (found := last_claim(_sweep_folder(plan_file, number))):
            return
        owner, standing = found
        if (standing == "held" or not only_live) and (plan := read(plan_file, Plan)):
            state, cause = _FATES[standing]
            trials = {trial.name: trial for trial in plan.trials()}
            yield Launch(owner.asked or plan.time, state, trials, cause)

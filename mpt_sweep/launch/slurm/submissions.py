"""What was handed to SLURM, kept under out_dir/slurm/<name>."""

import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from mpt_sweep import atomic
from mpt_sweep.launch.slurm.queue import Queued
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.plans import Plan
from mpt_sweep.store.reading import read
from mpt_sweep.store.records import Failure, Stored


class Manifest(Stored):
    execution: Execution
    plan: Plan
    # For each array, for each of its tasks, places in the plan.
    arrays: list[list[list[int]]]


class _Receipt(Stored):
    """Written last: a submission without one was cut short."""

    job_ids: list[str]


@dataclass(frozen=True)
class Submission:
    folder: Path

    def job_name(self, part: int | str) -> str:
        return f"mpt-{self.folder.name}-{part}"

    def logs(self, part: int | str) -> Path:
        return self.folder / "logs" / str(part)

    def job_names(self) -> list[str]:
        return [self.job_name(path.name) for path in self.folder.glob("logs/*")]

    @property
    def code(self) -> Path:
        return self.folder / "code"

    def manifest(self) -> Manifest | None:
        return read(self.folder / "manifest.json", Manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        atomic.write(self.folder / "manifest.json", manifest.model_dump_json())

    def job_ids(self) -> list[str] | None:
        receipt = read(self.folder / "receipt.json", _Receipt)
        return receipt.job_ids if receipt else None

    def write_receipt(self, job_ids: list[str]) -> None:
        atomic.write(self.folder / "receipt.json", _Receipt(job_ids=job_ids).model_dump_json())

    def saw(self, failure: Failure | None) -> bool:
        """Whether the run failed in this submission, which will then not try it again."""
        return failure is not None and self.folder.name in (failure.log or "")

    def log_of(self, array: int, index: int) -> Path | None:
        ids = self.job_ids()
        if ids is None:
            return None
        names = (f"{ids[array]}_{index}_0_log.out", f"{ids[array]}_0_log.out")
        return next((path for name in names if (path := self.logs(array) / name).exists()), None)


def new_submission(out_dir: Path) -> Submission:
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    return Submission(out_dir / "slurm" / name)


def is_our_job(name: str | None) -> bool:
    """Users give their own jobs names such as mpt-test, and run local sweeps in them."""
    return re.fullmatch(r"mpt-\d{8}-\d{6}-[0-9a-f]{8}-\w+", name or "") is not None


def submissions_in(out_dir: Path) -> list[Submission]:
    """Oldest first."""
    return [Submission(path) for path in sorted(out_dir.glob("slurm/[0-9]*"))]


def job_names(submissions: list[Submission]) -> list[str]:
    return [name for submission in submissions for name in submission.job_names()]


def promised(
    submissions: list[Submission], live: list[Queued]
) -> dict[str, list[tuple[Submission, Trial]]]:
    """By run name, the trials that queued or running tasks hold."""
    tasks = {(job.name, job.index) for job in live}
    names = {job.name for job in live}
    found: dict[str, list[tuple[Submission, Trial]]] = {}
    for submission in submissions:
        if names.isdisjoint(submission.job_names()) or not (manifest := submission.manifest()):
            continue
        trials = manifest.plan.trials()
        for number, array in enumerate(manifest.arrays):
            for index, places in enumerate(array):
                if (submission.job_name(number), index) in tasks:
                    for at in places:
                        found.setdefault(trials[at].name, []).append((submission, trials[at]))
    return found

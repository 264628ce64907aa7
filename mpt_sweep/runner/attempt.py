"""Takes one trial from whatever is stored for it to a finished record."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Literal

from pydantic import BaseModel, ValidationError
from torch import nn

from mpt_sweep import cost, hardware
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.models.networks import build_model
from mpt_sweep.runner.tensors import read_tensors, write_tensors
from mpt_sweep.runner.workbench import Workbench
from mpt_sweep.specs import user_code
from mpt_sweep.specs.runs import Trial, merge_evaluations
from mpt_sweep.store.claims import Claim, ClaimLost
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.store.records import Environment, Record
from mpt_sweep.terminal import note
from mpt_sweep.training.trainer import Trainer

# "busy" means that another process has the run.
Ending = Literal["finished", "diverged", "stopped", "busy"]


class _Stopped(Exception):
    pass


class _History(BaseModel):
    seconds: float = 0
    setup_seconds: float = 0
    epoch_ends: list[float] = []
    environments: list[Environment] = []


class Attempt:
    """`steps` yields between small pieces of work, so that attempts can share a device."""

    def __init__(self, trial: Trial, bench: Workbench, stopping: Callable[[], bool]) -> None:
        self.trial, self._bench, self._stopping = trial, bench, stopping
        self._folder = RunFolder.of(bench.execution.out_dir, trial.name)
        self._training_share = cost.training_share(trial)
        self._saved_at = time.monotonic()
        self._first: tuple[float, float] | None = None
        self.fraction = 0.0
        # Whether anything was stored that the next attempt need not do again.
        self.advanced = False

    def steps(self) -> Generator[None, None, Ending]:
        claim = Claim.take(self._folder.path)
        if claim is None:
            return "busy"
        with claim:
            self._claim = claim
            try:
                return (yield from self._complete())
            except _Stopped:
                return "stopped"
            except ClaimLost:
                return "busy"

    def _complete(self) -> Generator[None, None, Ending]:
        folder, model = self._folder, None
        try:
            record = folder.read_record()
            if record and record.covers(self.trial.keys):
                return record.status
            record = folder.read_draft() or record
        except Unreadable as error:
            raise Unreadable(f"{error}. To train this run again, delete that file.") from None
        folder.failure.unlink(missing_ok=True)
        for part in self.trial.components:
            if part.target and user_code.source_digest(part.target) != part.code:
                raise UserError(
                    f"{part.target} was edited after the sweep began; repeat the command"
                )
        if record is None:
            record, model = yield from self._train()
        folder.checkpoint.unlink(missing_ok=True)
        if record.status == "finished":
            yield from self._evaluate(record, model or self._stored_model())
        record.evaluations = merge_evaluations(*record.evaluations, *self.trial.evaluations)
        record.metrics = record.headline(record.evaluations[-1])
        self._save(lambda: folder.publish(record))
        return record.status

    def _train(self) -> Generator[None, None, tuple[Record, nn.Module]]:
        run, started = self.trial.run, time.monotonic()
        data, speed = self._bench.load(run.train), self._bench.speed(run)
        trainer = Trainer(run.settings, data, speed)
        if self._stopping():
            # The signal may have killed the compiler, and eager steps round differently.
            raise _Stopped
        history = self._resume(trainer)
        history.setup_seconds += time.monotonic() - started
        started -= history.seconds
        if (environment := self._bench.environment(trainer, speed)) not in history.environments:
            history.environments.append(environment)

        def checkpoint() -> None:
            history.seconds = time.monotonic() - started
            write_tensors(self._folder.checkpoint, trainer.state(), history.model_dump_json())

        while True:
            trainer.advance()
            if trainer.epochs_done > len(history.epoch_ends):
                history.epoch_ends.append(round(time.monotonic() - started, 3))
            if trainer.done:
                break
            self._pause(self._training_share * trainer.step / trainer.steps, checkpoint)
            yield
        record = Record(
            status="finished" if trainer.diverged_at_step is None else "diverged",
            run=run,
            diverged_at_step=trainer.diverged_at_step,
            curves=trainer.curves(),
            train_seconds=time.monotonic() - started,
            setup_seconds=history.setup_seconds,
            epoch_ends=history.epoch_ends,
            peak_memory_bytes=hardware.peak_memory(self._bench.device),
            environments=history.environments,
            class_names=list(data.class_names),
        )
        self._claim.check()
        if record.status == "finished":
            write_tensors(self._folder.weights, trainer.model.state_dict())
        if self._folder.checkpoint.exists():
            self._save(lambda: self._folder.write_draft(record))
        return record, trainer.model

    def _resume(self, trainer: Trainer) -> _History:
        if self._folder.checkpoint.exists():
            try:
                state, text = read_tensors(self._folder.checkpoint)
                history = _History.model_validate_json(text)
                trainer.restore(state)
                return history
            except (Unreadable, ValidationError):
                note(f"{self._folder.checkpoint} is damaged, so the run starts again.")
        return _History()

    def _stored_model(self) -> nn.Module:
        run = self.trial.run
        model = build_model(
            run.settings.model, run.train.classes, run.settings.seed, run.train.size
        )
        model.load_state_dict(read_tensors(self._folder.weights)[0])
        return model.to(self._bench.device)

    def _evaluate(self, record: Record, model: nn.Module) -> Iterator[None]:
        started = time.monotonic() - record.evaluation_seconds
        wanted = self.trial.keys
        saved = (
            len(record.measurements) if self._folder.draft.exists() or record.evaluations else -1
        )

        def draft() -> bool:
            nonlocal saved
            if saved == len(record.measurements):
                return False
            self._folder.write_draft(record)
            saved = len(record.measurements)
            return True

        evaluator = Evaluator(model, self.trial.run, self._bench.load, record.measurements)
        for evaluation in self.trial.evaluations:
            for _ in evaluator.measure(evaluation):
                record.evaluation_seconds = time.monotonic() - started
                left = len(wanted - record.measurements.keys()) / len(wanted)
                self._pause(1 - (1 - self._training_share) * left, draft)
                yield
        record.evaluation_seconds = time.monotonic() - started

    def _pause(self, fraction: float, save: Callable[[], bool | None]) -> None:
        """Report progress, save if it is time, and leave if asked to."""
        now, stopping = time.monotonic(), self._stopping()
        self.fraction = self._claim.owner.fraction = fraction
        since, base = self._first = self._first or (now, fraction)
        if fraction > base:
            self._claim.owner.seconds_left = (now - since) * (1 - fraction) / (fraction - base)
        if stopping or now - self._saved_at >= self._bench.execution.checkpoint_seconds:
            self._save(save)
        if stopping:
            raise _Stopped

    def _save(self, write: Callable[[], bool | None]) -> None:
        """`write` returns False if there was nothing new to store."""
        self._claim.check()
        if write() is not False:
            self._saved_at, self.advanced = time.monotonic(), True

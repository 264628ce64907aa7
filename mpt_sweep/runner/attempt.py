"""Takes one trial from whatever is stored for it to a finished record."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from mpt_sweep import atomic, cost, hardware
from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.installation import code_version
from mpt_sweep.models.build import build_model
from mpt_sweep.runner.backbone import put_backbone_in, starting_weights
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.runner.fits import StoredFits
from mpt_sweep.runner.live_curves import LiveCurves
from mpt_sweep.runner.messages import Progress
from mpt_sweep.runner.shared_features import SharedFeatures, trains_on_features, without_images
from mpt_sweep.runner.tensors import read_tensors, read_weights, write_tensors
from mpt_sweep.specs.evaluations import Evaluation, Trial, merge_evaluations
from mpt_sweep.store.claims import Claim, ClaimLost
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable, exists, read_bytes
from mpt_sweep.store.records import Environment, Record
from mpt_sweep.store.same_code import code_in_effect
from mpt_sweep.store.states import State
from mpt_sweep.terminal import note
from mpt_sweep.training.own_state import OwnState, Unsavable
from mpt_sweep.training.trainer import VALIDATION_CURVE, Trainer

_PROGRESS_SECONDS = 0.25


class _Leave(BaseException):
    """Not an Exception, since it may pass through a user's measurement."""

    def __init__(self, how: State) -> None:
        self.how = how


class _History(BaseModel):
    """What a checkpoint says of the training so far, besides the trainer's state."""

    seconds: float = 0
    setup_seconds: float = 0
    epoch_ends: list[float] = []
    environments: list[Environment] = []
    # The fingerprint of the images behind the validation curve.
    validation: str | None = None


class Attempt:
    """One try at a trial. `steps` yields often, so that attempts can share a device."""

    def __init__(self, trial: Trial, device: WorkerDevice, stopping: Callable[[], bool]) -> None:
        self.trial, self._device, self._stopping = trial, device, stopping
        self._folder = RunFolder.of(device.execution.out_dir, trial.name)
        self._training_share = cost.training_share(trial)
        self._saved_at = self._reported_at = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._own_modules: OwnState | None = None
        self._can_checkpoint = True
        self._features: SharedFeatures | None = None
        self._cache = Cache(device.execution.cache)
        self.fraction = 0.0
        # Whether anything was stored that the next attempt need not do again.
        self.advanced = False

    @property
    def left_traces(self) -> bool:
        """Whether the user's modules now hold something that a later run would inherit."""
        return self._own_modules is not None and self._own_modules.changed()

    def steps(self) -> Generator[None, None, State]:
        """Claim the run and do what it lacks. Returns the state that this leaves it in."""
        claim = Claim.take(self._folder.path)
        if claim is None:
            return "running"
        with claim:
            self._claim, self._curves = claim, LiveCurves(self.trial.run, self._device, claim)
            try:
                return (yield from self._complete())
            except _Leave as leaving:
                return leaving.how
            except ClaimLost:
                return "running"

    def _complete(self) -> Generator[None, None, State]:
        folder = self._folder
        try:
            published = folder.read_record()
            if published and published.covers(self.trial.keys):
                return published.status
            record = folder.read_draft() or published
        except Unreadable as error:
            raise Unreadable(f"{error}. To train this run again, delete that file.") from None
        folder.failure.unlink(missing_ok=True)
        self._import_own_code()
        if trains_on_features(self.trial.run.settings):
            self._features = SharedFeatures(self.trial.run, self._device, self._pause_for_features)
        model = self._stored_model(record) if record and record.status == "finished" else None
        if record is None or (record.status == "finished" and model is None):
            record, model = yield from self._train()
        for checkpoint in (folder.checkpoint, folder.damaged_checkpoint):
            checkpoint.unlink(missing_ok=True)
        if model is not None and record.status == "finished":
            if self._features:
                self._claim.check()
                put_backbone_in(folder, self.trial.run.settings, self._cache)
            yield from self._evaluate(record, model)
        record.evaluations = merge_evaluations(*record.evaluations, *self.trial.evaluations)
        record.metrics = record.headline(record.evaluations[-1])
        record.format = 2
        if published and published.weights_checksum != record.weights_checksum:
            self._save(lambda: atomic.write(folder.replaced_record, read_bytes(folder.record)))
        self._save(lambda: folder.publish(record))
        self._curves.finish(record)
        return record.status

    def _import_own_code(self) -> None:
        own = [part for part in self.trial.components if part.target]
        out_dir = self._device.execution.out_dir
        for part in own:
            if code_in_effect(out_dir, str(part.target), [part.code]) != part.code:
                raise UserError(
                    f"{part.target} was edited after the sweep began; repeat the command"
                )
        self._own_modules = OwnState.of_modules(own) if own else None

    def _stored_model(self, record: Record) -> nn.Module | None:
        try:
            weights = read_weights(self._folder.weights, record.weights_checksum)
        except Unreadable as error:
            note(f"{error}, so the run is trained and measured again.")
            return None
        return self._network(weights, on_features=self._features is not None)

    def _network(self, weights: dict[str, Tensor], *, on_features: bool = False) -> nn.Module:
        settings, train = self.trial.run.settings, self.trial.run.train
        model = build_model(
            settings.model, train.classes, settings.seed, train.size, on_features=on_features
        )
        model.load_state_dict(weights)
        return model

    def _train(self) -> Generator[None, None, tuple[Record, nn.Module]]:
        run, features = self.trial.run, self._features
        load = features.load if features else self._device.load
        data = features.with_prior(run.train) if features else self._device.training_data(run)
        validation = load(self.trial.validation) if self.trial.validation else None
        started, acceleration = time.monotonic(), self._device.acceleration(run, data)
        trainer = Trainer(run.settings, data, acceleration, validation)
        if run.settings.weights or not features:
            trainer.model.load_state_dict(starting_weights(run.settings, self._cache), strict=False)
        trainer.before_first_shortcut = lambda: self._device.verify(run, data, acceleration)
        history = self._resume(trainer)
        history.setup_seconds += time.monotonic() - started
        started -= history.seconds
        environment = self._device.environment(trainer, acceleration)
        if environment not in history.environments:
            history.environments.append(environment)

        def checkpoint() -> bool:
            history.seconds = time.monotonic() - started
            try:
                if self._can_checkpoint:
                    state = trainer.state_dict()
                    write_tensors(self._folder.checkpoint, state, history.model_dump_json())
            except Unsavable as error:
                self._can_checkpoint = False
                note(
                    f"{self.trial.name} cannot be checkpointed any more, because {error} has "
                    "changed. Create it in __init__, as tensors, numbers or an object with "
                    "state_dict and load_state_dict."
                )
            return self._can_checkpoint

        with self._curves.following(trainer, history.epoch_ends) as show_curves:
            while True:
                if not trainer.done:
                    trainer.advance()
                if trainer.epochs_done > len(history.epoch_ends):
                    history.epoch_ends.append(round(time.monotonic() - started, 3))
                if trainer.done:
                    break
                show_curves()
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
            peak_memory_bytes=hardware.peak_memory(self._device.device),
            environments=history.environments,
            class_names=list(data.class_names),
        )
        self._claim.check()
        if record.status == "finished":
            record.weights_checksum = write_tensors(
                self._folder.weights, trainer.model.state_dict()
            )
        if exists(self._folder.checkpoint) or exists(self._folder.record):
            self._save(lambda: self._folder.write_draft(record))
        return record, trainer.model

    def _resume(self, trainer: Trainer) -> _History:
        """An error of the file system passes through: it fails the run and keeps the checkpoint."""
        validation = self.trial.validation.fingerprint if self.trial.validation else None
        try:
            file = read_tensors(self._folder.checkpoint)
            history = _History.model_validate_json(file.note)
            if history.validation != validation:
                history.validation = validation
                file.tensors.pop(VALIDATION_CURVE, None)
            trainer.load_state_dict(file.tensors)
            return history
        except FileNotFoundError:
            pass
        except (Unreadable, ValidationError):
            self._folder.checkpoint.replace(self._folder.damaged_checkpoint)
            note(f"{self._folder.checkpoint} is damaged, so the run starts again.")
        except Unsavable as error:
            note(f"{self._folder.checkpoint} lacks {error}, so the run starts again.")
        return _History(validation=validation)

    def _evaluate(self, record: Record, model: nn.Module) -> Iterator[None]:
        started, run = time.monotonic() - record.evaluation_seconds, self.trial.run
        wanted, stored = self.trial.keys, record.measurements
        saved = len(stored) if exists(self._folder.draft) or record.evaluations else -1
        record.measured_by = sorted({*record.measured_by, code_version()})

        def draft() -> bool:
            nonlocal saved
            if saved == len(stored):
                return False
            self._folder.write_draft(record)
            saved = len(stored)
            return True

        def pause() -> None:
            record.evaluation_seconds = time.monotonic() - started
            left = len(wanted - stored.keys()) / len(wanted)
            self._pause(1 - (1 - self._training_share) * left, draft)

        self._device.release_memory()
        fits = StoredFits(self._folder, record, self._claim.check)

        def measure(
            network: nn.Module, asked: Evaluation, features: SharedFeatures | None
        ) -> Iterator[None]:
            layout = hardware.inference_layout(run.settings.model)
            hardware.place(network, run.settings.model, self._device.device, layout)
            load, noisy = (features.load, features.load) if features else (self._device.load, None)
            return Evaluator(network, run, asked, stored, load, pause, fits, noisy).measure()

        try:
            if self._features:
                for evaluation in self.trial.evaluations:
                    yield from measure(model, without_images(evaluation), self._features)
                if wanted - stored.keys():
                    start = starting_weights(run.settings, self._cache)
                    model = self._network(start | model.state_dict())
            for evaluation in self.trial.evaluations:
                yield from measure(model, evaluation, None)
        except Exception:
            # A measurement that fails must not cost the training.
            with suppress(OSError, ClaimLost):
                self._save(draft)
            raise
        record.evaluation_seconds = time.monotonic() - started

    def _pause_for_features(self, stored_some: bool) -> None:
        """What was measured since the last draft is not saved, as it takes seconds to repeat."""
        self.advanced |= stored_some
        self._pause(self.fraction, lambda: False)

    def _pause(self, fraction: float, save: Callable[[], bool | None]) -> None:
        """Report progress, save if it is time, and leave if asked to."""
        now, stopping = time.monotonic(), self._stopping()
        self.fraction = self._claim.owner.fraction = fraction
        since, base = self._first = self._first or (now, fraction)
        if fraction > base:
            self._claim.owner.seconds_left = (now - since) * (1 - fraction) / (fraction - base)
        if now - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = now
            self._device.send(Progress({self.trial.name: fraction}))
        if stopping or now - self._saved_at >= self._device.execution.checkpoint_seconds:
            try:
                self._save(save)
            except ClaimLost:
                raise _Leave("running") from None
        if stopping:
            raise _Leave("stopped")

    def _save(self, write: Callable[[], bool | None]) -> None:
        """`write` returns False if there was nothing new to store."""
        self._claim.check()
        if write() is not False:
            self._saved_at, self.advanced = time.monotonic(), True

"""What `weights=` names, checked against its run and copied into the cache."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mpt_sweep import atomic, processes
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.parts import stamp
from mpt_sweep.errors import UserError
from mpt_sweep.models.recipes import PAPER
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.runs import UNIFORM_PRIOR, ImageSet, StartingWeights, Training, as_text
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.records import Record

# These change what a network computes, though its weights would fit either way.
_MUST_AGREE = ("model", "model._target_", "model.head", "model.input_mean", "model.input_std")


@dataclass
class Starts:
    """Gives runs their starting weights. Each file is read once, and only if it has changed."""

    cache: Cache
    notes: list[str]
    _records: dict[Path, Record | None] = field(default_factory=dict)
    _fingerprints: dict[str, str] = field(default_factory=dict)

    def started(
        self, settings: Training, path: Path, train: ImageSet, evaluation: Evaluation
    ) -> Training:
        """The settings of a run that starts from this run's folder or file."""
        path = _run_or_file(path)
        if path not in self._records:
            self._records[path] = _finished_run(path) if path.is_dir() else None
        if record := self._records[path]:
            _check_model(path, record.run.settings, settings)
            _check_unseen(path, record, train, evaluation)
            self._check_classes(path, record, settings, train)
        elif "input_mean" not in settings.model.options:
            self.notes.append(
                f"{path.name} gets images in [-1, 1]. If it was trained on others, give "
                "+model.input_mean=[...] +model.input_std=[...]"
            )
        weights = StartingWeights(
            fingerprint=self._fingerprint(path, settings, train),
            name=record.run.name if record else path.name,
            outliers=_outliers_of(record) if record else (),
        )
        if not settings.epochs:
            self.notes.append("epochs=0 trains nothing, so the training settings have no effect.")
            settings = _untrained(settings, record)
        return settings.but(weights=weights)

    def _check_classes(
        self, path: Path, record: Record, settings: Training, train: ImageSet
    ) -> None:
        known = self.cache.summaries.get(train)
        if known and not settings.epochs and list(known.class_names) != record.class_names:
            raise UserError(
                f"{path} learnt the classes of {record.run.train.name}, which are not those of "
                f"{train.name}; train it on them, with epochs above 0"
            )

    def _fingerprint(self, path: Path, settings: Training, train: ImageSet) -> str:
        folder = RunFolder(path)
        files = [folder.record, folder.weights] if path.is_dir() else [path]
        fit = (settings.model, train.classes, train.size, settings.epochs > 0)
        key = digest([repr(stamp(files)), settings.model.key, *fit[1:]], 24)
        if key not in self._fingerprints:
            self._fingerprints[key], notes = self._imported(key, path, fit)
            self.notes += notes
        return self._fingerprints[key]

    def _imported(self, key: str, path: Path, fit: tuple[object, ...]) -> tuple[str, list[str]]:
        index = self.cache.backbone(key).with_suffix(".json")
        with suppress(OSError, ValueError):
            fingerprint, notes = json.loads(index.read_bytes())
            if self.cache.backbone(fingerprint).exists():
                return fingerprint, notes
        if self.cache.read_only:
            return key, []
        index.parent.mkdir(parents=True, exist_ok=True)
        importing = "mpt_sweep.runner.given_weights:import_weights"
        found = processes.call(importing, path, Cache(self.cache.folder), *fit)
        atomic.write(index, json.dumps(found))
        return found


def _run_or_file(path: Path) -> Path:
    """A run's own files stand for the run, whose record says what its weights are."""
    folder = RunFolder(path.parent)
    return (
        folder.path if path in (folder.weights, folder.record) and folder.record.exists() else path
    )


def _finished_run(path: Path) -> Record:
    record = RunFolder(path).read_record()
    if record is None:
        raise UserError(
            f"weights={path} holds no finished run; give a folder under out_dir/runs, or a file"
        )
    if record.status == "diverged":
        raise UserError(f"weights={path} diverged, so it has no weights")
    return record


def _outliers_of(record: Record) -> tuple[str, ...]:
    earlier = record.run.settings.weights.outliers if record.run.settings.weights else ()
    return (*earlier, record.run.outliers.name) if record.run.outliers else earlier


def _check_model(path: Path, theirs: Training, ours: Training) -> None:
    had, has = theirs.flat(), ours.flat()
    if any(had.get(key) != has.get(key) for key in _MUST_AGREE):
        options = (key for key in had if key.partition(".")[0] == "model")
        typed = " ".join(f"{key}={as_text(had[key])}" for key in options)
        raise UserError(f"weights={path} is of another network; that run has {typed}")


def _check_unseen(path: Path, record: Record, train: ImageSet, evaluation: Evaluation) -> None:
    """Refuse to judge weights on images that they may have been trained on."""
    before = record.run.train
    judged = {images.name for images in (*evaluation.ood, *evaluation.validation_ood)}
    if seen := judged & {before.name, *_outliers_of(record)}:
        raise UserError(f"{path} was trained on {min(seen)}, so leave that out of the OOD sets")
    if before.name != train.name or before.fingerprint == train.fingerprint:
        return

    def is_same(ours: ImageSet, theirs: ImageSet | None) -> bool:
        """At another size, the pixels cannot be compared."""
        if theirs is None or ours.count != theirs.count:
            return False
        return ours.size != theirs.size or ours.fingerprint in ("", theirs.fingerprint)

    for split in ("test", "validation"):
        ours = getattr(evaluation, split)
        if ours and not any(is_same(ours, getattr(each, split)) for each in record.evaluations):
            raise UserError(
                f"{path} did not have these {split} images of {train.name}, so it may have been "
                "trained on them. Give the validation, dataset.holdout and dataset.split_seed "
                "that it had or, if this is other data, another dataset.name"
            )


def _untrained(settings: Training, record: Record | None) -> Training:
    """The same whatever else was typed, or copies of one result would pass for several.

    A run keeps its own loss and α, which say what its probabilities are. Other logits count as
    those of cross entropy.
    """
    plain = {"loss": Component(name="cross_entropy"), "alpha": 1, "seed": 0, "prior": UNIFORM_PRIOR}
    start = settings.but(**PAPER | plain, momentum=0.9, input_noise=0, precision="auto")
    if record:
        start = record.run.settings
        # A record never decides what is imported.
        if start.loss.target or start.prior.target:
            start = start.but(loss=Component(name="conditional_ce"), prior=UNIFORM_PRIOR)
    return start.but(dataset=settings.dataset, model=settings.model, epochs=0)

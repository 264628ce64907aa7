"""What `weights=` names, checked against its run and copied into the cache."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt_sweep import atomic, processes
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.parts import stamp
from mpt_sweep.errors import UserError
from mpt_sweep.models.entry import Network
from mpt_sweep.models.networks.pretrained import frozen_backbone
from mpt_sweep.models.recipes import PAPER
from mpt_sweep.planning.sets import Sets
from mpt_sweep.planning.unseen import Unseen, trained_on
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import UNIFORM_PRIOR, ImageSet, StartingWeights, Training, as_text
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.records import Record

# These say only how a built-in network is trained. Its other options change what it computes.
_OF_TRAINING_ONLY = ("init", "frozen", "backbone_lr", "fingerprint")
# Of a user's network, those that are known to.
_OF_OWN_NETWORKS = ("head", "input_mean", "input_std")


@dataclass
class Starts:
    """Gives runs their starting weights. Each file is read once, and only if it has changed."""

    cache: Cache
    notes: list[str]
    _records: dict[Path, Record | None] = field(default_factory=dict)
    _fingerprints: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _unseen(self) -> Unseen:
        return Unseen(self.cache, self.notes)

    def started(self, settings: Training, path: Path, sets: Sets) -> Training:
        """The settings of a run that starts from this run's folder or file."""
        path, train = _run_or_file(path), sets.splits.train
        if path not in self._records:
            self._records[path] = _finished_run(path) if path.is_dir() else None
        if record := self._records[path]:
            self._check_model(path, record.run.settings.model, settings)
            self._unseen.check(path, record, sets)
            self._check_classes(path, record, settings, train)
            if (size := record.run.train.size) != train.size:
                self.notes.append(
                    f"{path.name} was trained on images of {size[0]}×{size[1]}, and now gets "
                    f"{train.height}×{train.width}; dataset.size sets that."
                )
        else:
            self._note_file(path, settings.model, train)
        labelled, outliers = trained_on(record) if record else ((), ())
        frozen = frozen_backbone(record.run.settings) if record else None
        weights = StartingWeights(
            fingerprint=self._fingerprint(path, settings, train),
            name=record.run.name if record else path.name,
            train=labelled,
            outliers=outliers,
            backbone=frozen.fingerprint if frozen else "",
            loss_is_known=record is not None and _has_known_loss(record.run.settings),
        )
        if not settings.epochs:
            self.notes.append("epochs=0 trains nothing, so the training settings have no effect.")
            settings = _untrained(settings, record)
        return settings.but(weights=weights)

    def _note_file(self, path: Path, model: Component, train: ImageSet) -> None:
        can_rescale = model.target or "input_mean" in type(Network.of(model)).model_fields
        if can_rescale and "input_mean" not in model.options:
            self.notes.append(
                f"{path.name} gets images in [-1, 1]. If it was trained on others, give "
                "+model.input_mean=[...] +model.input_std=[...]"
            )
        if train.held_out:
            self.notes.append(
                f"The validation images come from the training set of {train.name}. If "
                f"{path.name} was trained on all of that, their figures and thresholds flatter it."
            )

    def _check_model(self, path: Path, theirs: Component, settings: Training) -> None:
        """Weights may fit a network that computes something else with them."""
        had, has = _what_it_computes(theirs), _what_it_computes(settings.model)
        differing = [key for key in had | has if had.get(key) != has.get(key)]
        if "model" in differing:
            differing = [key for key in had if had[key] is not None]
        typed = " ".join(f"{key}={_as_override(had.get(key))}" for key in differing)
        known = ("model", "model._target_", *(f"model.{key}" for key in _OF_OWN_NETWORKS))
        # A user's other options may be meant to change for more training, as a dropout rate is.
        may_differ = theirs.target and settings.epochs and not set(differing) & set(known)
        if differing and not may_differ:
            raise UserError(f"weights={path} is of another network; that run has {typed}")
        if differing:
            self.notes.append(f"{path.name} was trained with {typed}.")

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
    if not RunFolder(path).weights.exists():
        raise UserError(f"weights={path} has lost its file of weights")
    return record


def _what_it_computes(model: Component) -> dict[str, Any]:
    """The overrides that choose this network."""
    if model.target:
        name, options = "custom", {"_target_": model.target} | model.options
    else:
        entry = Network.of(model)
        left_out = (*_OF_TRAINING_ONLY, *entry.measured)
        name, options = model.name, {k: v for k, v in entry if k not in left_out}
    return {"model": name} | {f"model.{key}": value for key, value in options.items()}


def _as_override(value: object) -> str:
    return "null" if value is None else as_text(value).replace(", ", ",")


def _has_known_loss(settings: Training) -> bool:
    if settings.weights and not settings.epochs:
        return settings.weights.loss_is_known
    return not (settings.loss.target or settings.prior.target)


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
    model = start.model if settings.model.target is None else settings.model
    return start.but(dataset=settings.dataset, model=model, epochs=0)

"""A finished run as a module that classifies images and flags those out of distribution."""

import os
import shlex
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mpt_sweep import hardware
from mpt_sweep.data import decoding, depth
from mpt_sweep.data.arrays import reduce_depth, to_rgb
from mpt_sweep.data.images import Shape
from mpt_sweep.device_images import check_input, to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import metrics, scores
from mpt_sweep.evaluation.batching import Batcher
from mpt_sweep.evaluation.detector import Detector, Unstorable
from mpt_sweep.evaluation.entry import build_detector
from mpt_sweep.evaluation.features import outputs_of
from mpt_sweep.evaluation.scores import SCORES
from mpt_sweep.models.build import build_model
from mpt_sweep.models.entry import ADDED_HEADS
from mpt_sweep.runner.backbone import stored_weights
from mpt_sweep.runner.fits import StoredFits
from mpt_sweep.specs import user_code
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Evaluation, current_revision, labels_of
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.store.records import Record
from mpt_sweep.store.same_code import code_in_effect

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Prediction:
    """What a model makes of one image. `probability` is that of `label`."""

    label: str
    score: float
    threshold: float
    in_distribution: bool
    probability: float = 0
    # Of every class, by name.
    probabilities: dict[str, float] = field(default_factory=dict, repr=False, hash=False)


@dataclass(frozen=True)
class MeasuredScore:
    """One of a run's scores, with the latest evaluation that measured it."""

    label: str
    spec: Component
    evaluation: Evaluation

    @property
    def threshold_key(self) -> str:
        return self.evaluation.threshold_key(self.spec)

    @property
    def threshold_set(self) -> str:
        """Which images set its thresholds."""
        return "validation" if self.evaluation.validation else "test"

    @property
    def is_current(self) -> bool:
        """Whether it was measured with today's arithmetic."""
        return self.spec.name in SCORES or self.spec.revision == current_revision(self.spec)


def _measured_scores(record: Record) -> dict[str, MeasuredScore]:
    """By the name to choose each by, which for a `_target_` is that dotted name."""
    found: list[tuple[Component, Evaluation]] = []
    for evaluation in record.evaluations:
        for spec in evaluation.scores:
            found = [old for old in found if old[0] != spec and not spec.is_revision_of(old[0])]
            found.append((spec, evaluation))
    named = [spec.but(name=spec.target or spec.name) for spec, _ in found]
    labels = labels_of(named)
    measured = (MeasuredScore(labels[n.key], *pair) for n, pair in zip(named, found, strict=True))
    return {each.label: each for each in measured}


class TrainedModel(nn.Module):
    """Maps preprocessed images, N×3×H×W in [-1, 1], to logits."""

    def __init__(self, network: nn.Module, record: Record, folder: RunFolder) -> None:
        super().__init__()
        self.network, self.record, self.folder = network, record, folder
        self._layout = hardware.inference_layout(record.run.settings.model)
        hardware.place(network, record.run.settings.model, None, self._layout)
        self._fits, self.scores = StoredFits(folder, record), _measured_scores(record)
        parts = (record.run.settings.model, *(each.spec for each in self.scores.values()))
        self._batcher = Batcher(may_be_coupled=any(each.target for each in parts))
        self._detectors: dict[tuple[str, torch.device], Detector] = {}
        self._tables: dict[str, Tensor] = {}
        self.class_names = list(record.class_names)
        self.shape = Shape(record.run.train.height, record.run.train.width)
        # The bits in use in 16-bit images, as in training. Set it if training had none.
        self.bit_depth = record.run.train.bit_depth
        # For each score that `predict` takes, the threshold that keeps 95%.
        self.thresholds = {
            label: record.measurements[score.threshold_key]["threshold"]
            for label, score in self.scores.items()
        }
        # Of the three usual scores, the best on the validation outliers, or else the paper's.
        self.default_score = max(
            ("max_energy", *SCORES),
            key=lambda name: record.metrics.get(f"validation_auroc_{name}", 0),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous(memory_format=self._layout))

    def preprocess(self, images: Picture | Sequence[Picture]) -> Tensor:
        """Paths, Pillow images or arrays as one batch, decoded and resized as in training.

        A bare array is a whole set, in any layout that an .npz may have.
        """
        return to_input(torch.tensor(self._bytes(images))).to(next(self.parameters()).device)

    def _bytes(self, images: Picture | Sequence[Picture]) -> np.ndarray:
        if isinstance(images, np.ndarray):
            return self._from_array(images)
        several = (
            [images] if isinstance(images, str | os.PathLike | Image.Image | Tensor) else images
        )
        pixels, peaks = [], {}
        for number, image in enumerate(several):
            decoded = self._decode(image)
            pixels.append(decoded.pixels)
            if decoded.peak is not None:
                peaks[f"image {number}" if isinstance(image, Image.Image) else str(image)] = (
                    decoded.peak
                )
        if not pixels:
            raise UserError("no images were given")
        depth.check_for_model(peaks, self.bit_depth)
        return np.stack(pixels)

    def _from_array(self, images: np.ndarray) -> np.ndarray:
        if self.bit_depth and images.dtype == np.uint16 and images.size:
            depth.check_for_model({"the array": int(images.max())}, self.bit_depth)
            images = reduce_depth(images, self.bit_depth)
        return to_rgb("the array", images, self.shape)

    def _decode(self, image: Picture) -> decoding.Decoded:
        if isinstance(image, np.ndarray):
            return decoding.Decoded(self._from_array(image[None])[0])
        if isinstance(image, str | os.PathLike):
            return decoding.decode(Path(image), self.shape, self.bit_depth or 16)
        if not isinstance(image, Image.Image):
            raise UserError(
                "preprocess takes paths, Pillow images and NumPy arrays, not "
                f"{type(image).__name__}; for a tensor of bytes, pass tensor.numpy()"
            )
        try:
            return decoding.to_pixels(image, self.shape, self.bit_depth or 16)
        except (ValueError, OSError) as error:
            raise UserError(f"the image cannot be read: {error}") from None

    def score_named(self, name: str) -> MeasuredScore:
        """The score that `name` chooses, if it can be used."""
        if (score := self.scores.get(name) or self.scores.get(name.replace(",", ", "))) is None:
            raise UserError(self._no_such_score(name))
        if not score.is_current:
            raise UserError(
                f"an earlier version measured {name} in another way. Repeat the sweep's command, "
                "which measures it again and trains nothing"
            )
        return score

    def _no_such_score(self, name: str) -> str:
        alike = [s for s in self.scores.values() if name in (s.spec.name, s.spec.target)]
        choices = " or ".join(shlex.quote(each.label) for each in alike)
        if any(each.spec.target not in (None, name) for each in alike):
            return (
                f"{name} is not built in, and reading a run never imports code. If you trust the "
                f"name, pass {choices} as --score (in Python, score=...)"
            )
        if alike:
            return f"this run has several detectors named {name}; choose {choices}"
        return (
            f"this run has no score named {name}; choose from {', '.join(self.scores)}. To add a "
            "detector, repeat the sweep's command with detector=NAME, which trains nothing"
        )

    def threshold(self, score: str | None = None, keep: float = metrics.USUAL_SHARE) -> float:
        """The highest value of the score that this share of the validation images reach.

        A run without validation images uses its test images. The share is rounded up to a
        multiple of 0.001.
        """
        if not 0 < keep <= 1:
            raise UserError(f"keep={keep} must be a share above 0 and at most 1, such as 0.99")
        chosen = self.score_named(score or self.default_score)
        if keep == metrics.USUAL_SHARE:
            return self.thresholds[chosen.label]
        try:
            if chosen.threshold_key not in self._tables:
                self._tables = self._fits.thresholds()
            if chosen.threshold_key not in self._tables:
                raise Unreadable(f"{self.folder.thresholds} lacks {chosen.label}")
        except Unreadable as error:
            raise self._to_refit(error, chosen) from None
        ranking = metrics.threshold_keeping(self._tables[chosen.threshold_key].numpy(), keep)
        return scores.as_score(chosen.spec.key, ranking)

    def _to_refit(self, error: Unreadable, score: MeasuredScore) -> Unreadable:
        command = ["python", "-m", "mpt_sweep", "refit", str(self.folder.path)]
        if score.spec.name not in SCORES:
            command += ["--score", score.label]
        if target := self.record.run.settings.model.target:
            command += ["--model", target]
        return Unreadable(f"{error}. This makes it without training: {shlex.join(command)}")

    def detector(self, name: str) -> Detector | None:
        """The fitted detector behind a score, on the model's device; None if logits suffice."""
        score, weight = self.score_named(name), next(self.parameters())
        if (spec := score.spec).name in SCORES:
            return None
        if (key := (spec.key, weight.device)) in self._detectors:
            return self._detectors[key]
        check_code(self.folder, spec)
        sample = weight.new_zeros(2, 3, self.shape.height, self.shape.width)
        detector = build_detector(spec, self.network, sample, self.record.run.train.classes)
        try:
            if detector.needs_fit:
                detector.load_state_dict(self._fits.fit(spec), weight.device)
        except Unreadable as error:
            raise self._to_refit(error, score) from None
        except Unstorable as error:
            raise UserError(
                f"{score.label} can be measured in a sweep but not used afterwards: {error}"
            ) from None
        return self._detectors.setdefault(key, detector)

    def judge(
        self, score: str | None = None, keep: float = metrics.USUAL_SHARE
    ) -> Callable[[Tensor], dict[str, Tensor]]:
        """The function from a preprocessed batch to answers that `predict` runs and export traces.

        It gives each image's `class`, `probabilities`, `score` and `in_distribution`.
        """
        score = score or self.default_score
        return partial(self._answers, score, self.detector(score), self.threshold(score, keep))

    def _answers(
        self, name: str, detector: Detector | None, threshold: float, images: Tensor
    ) -> dict[str, Tensor]:
        images = images.contiguous(memory_format=self._layout)
        if detector:
            outputs, values = detector.alone(self.network, images)
            self.network.eval()  # Monte Carlo dropout, for one, switches modes
        else:
            outputs = outputs_of(self.network, images)
            values = SCORES[name](outputs.logits.detach())
        logits, sound = outputs.logits.detach(), outputs.sound
        values = scores.rankable(values, sound)
        return {
            "class": scores.classes(logits, sound),
            "probabilities": scores.probabilities(logits, sound, self.record.run.settings),
            "score": values,
            "in_distribution": (values >= threshold) & (values > scores.LOWEST),
        }

    @torch.inference_mode(False)  # ODIN needs a gradient
    @torch.no_grad()
    def predict(
        self,
        images: Tensor | Picture | Sequence[Picture],
        score: str | None = None,
        keep: float = metrics.USUAL_SHARE,
    ) -> list[Prediction]:
        """Classify images or a preprocessed batch, and flag those below `threshold(score, keep)`.

        `score` is any key of `thresholds`, and `default_score` if it is left out. An image on which
        the network overflows is out of distribution, with an empty label and probabilities of 0.
        """
        judge, threshold = self.judge(score, keep), self.threshold(score, keep)
        if isinstance(images, Tensor):
            check_input(images, self.shape.height, self.shape.width)
            batch = images.to(next(self.parameters()))
        else:
            batch = self.preprocess(images)
        names, predictions = dict(enumerate(self.class_names)), []
        for found in self._batcher.map(judge, batch, kind=score):
            columns = (
                found[n].tolist() for n in ("class", "probabilities", "score", "in_distribution")
            )
            for at, shares, value, inside in zip(*columns, strict=True):
                by_name = dict(zip(self.class_names, shares, strict=False))
                label = names.get(at, "")
                predictions.append(
                    Prediction(label, value, threshold, inside, max(shares), by_name)
                )
        return predictions


def on_best_device(model: TrainedModel) -> torch.device:
    """Move the model to a GPU if there is one, and set this process up for a long job there."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    hardware.tune_process(device)
    model.to(device)
    return device


def check_code(folder: RunFolder, spec: Component, or_else: str = "") -> None:
    """Refuse a `_target_` whose code is no longer what the run in this folder used."""
    if spec.target is None:
        return
    user_code.look_again()
    if code_in_effect(folder.path.absolute().parents[1], spec.target, [spec.code]) != spec.code:
        raise UserError(
            f"{spec.target} has been edited since this run. If that changes nothing, repeat "
            f"the sweep's command with same_code={spec.code}; or else restore the code{or_else}"
        )


def load_model(
    run: str | os.PathLike[str], model: Callable[..., Any] | str | None = None
) -> TrainedModel:
    """Load the run in this folder, on the CPU and in evaluation mode.

    A record never decides what is imported. For a run of your own model, pass as `model` its
    class or function, its dotted name, or an instance to fill. Under `model.head`, a copy of
    the instance is filled.
    """
    path = Path(run)
    folder = RunFolder(path.parent if path.name == "record.json" else path)
    record = folder.read_record()
    if record is None:
        raise UserError(f"{run} holds no finished run; give a folder under out_dir/runs")
    if record.status == "diverged":
        raise UserError(f"{run} diverged, so it has no weights")
    spec = record.run.settings.model
    if spec.target and not callable(model):
        if model != spec.target:
            raise UserError(
                f"this run used the model {spec.target!r}, and reading a run never imports code. "
                "If you trust that name, pass it as --model (in Python, model=...)"
            )
        check_code(folder, spec, ", or pass the class itself to load_model")
    if isinstance(model, nn.Module) and spec.target and spec.options.get("head") in ADDED_HEADS:
        model = deepcopy(model)  # the head would take its last layer away
    factory = (lambda **_: model) if isinstance(model, nn.Module) else model
    train, seed = record.run.train, record.run.settings.seed
    if isinstance(model, nn.Module) and not spec.target:
        network = model
    else:
        network = build_model(
            spec, train.classes, seed, train.size, factory if callable(factory) else None
        )
    try:
        network.load_state_dict(stored_weights(folder, record))
    except Unreadable as error:
        raise Unreadable(
            f"{error}. To train the run again, delete its record.json and repeat the sweep"
        ) from None
    except RuntimeError as error:
        raise UserError(f"{folder.weights} does not fit the model: {error}") from None
    return TrainedModel(network, record, RunFolder(folder.path.absolute())).eval()

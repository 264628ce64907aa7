"""Measures a trained network in float32, sharing each pass over a set among all its uses."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep import hardware, streams
from mpt_sweep.device_images import DeviceImages, fixed_batch, inference_batch, to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import metrics, scores
from mpt_sweep.evaluation.batching import Batcher
from mpt_sweep.evaluation.detector import Detector, Fit, Fits, Unstorable, outputs_for
from mpt_sweep.evaluation.entry import build_detector
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import (
    TRAIN_KEY,
    ChosenMeasurement,
    Evaluation,
    Values,
    separation_key,
)
from mpt_sweep.specs.runs import ImageSet, Run


@dataclass(frozen=True)
class Inputs:
    """A set as batches of network inputs and labels, which can be gone through repeatedly."""

    load: Callable[[], DeviceImages]
    layout: torch.memory_format
    noise: float = 0
    shuffled: bool = False
    before_batch: Callable[[], None] = lambda: None
    # Images in a batch. None is as many as on any device, for code whose results may depend on it.
    size: int | None = None
    # For a part of a set, the even number of images before it, so that it gets their noise.
    first: int = 0

    def __len__(self) -> int:
        return len(self._rows(self.load()))

    def _rows(self, data: DeviceImages) -> tuple[Tensor, ...]:
        count, device = len(data), data.pixels.device
        order = streams.stream("fit").permutation(count) if self.shuffled else np.arange(count)
        size = self.size or fixed_batch(*data.pixels.shape[1:3])
        return torch.from_numpy(order).to(device).split(size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data = self.load()
        # Drawn on the host, so that every run on every device sees the same noise, which
        # is one stream however it is cut into batches.
        random = streams.stream("noise", round(self.noise * 1e9))
        bits: Any = random.bit_generator
        bits.advance(self.first * data.pixels[0].numel() // 2)  # two values a draw
        for rows in self._rows(data):
            self.before_batch()
            pixels = data.pixels.index_select(0, rows)
            images = to_input(pixels)
            if self.noise:
                uniform = torch.from_numpy(random.random(pixels.shape, np.float32))
                noise = uniform.to(images.device).permute(0, 3, 1, 2).mul_(2).sub_(1)
                images.add_(noise, alpha=self.noise).clamp_(-1, 1)
            yield images.contiguous(memory_format=self.layout), data.labels[rows]


@dataclass(frozen=True)
class Sets:
    """A run's data, as a measurement gets it. Each set yields batches of (images, labels)."""

    train: Inputs
    test: Inputs
    ood: dict[str, Inputs]
    validation: Inputs | None
    validation_ood: dict[str, Inputs]


@dataclass
class _Pass:
    accuracy: float
    scores: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class _Fitting:
    """What a detector has been shown of the training set, kept on the host."""

    detector: Detector
    pieces: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    count: int = 0

    @property
    def wants_more(self) -> bool:
        return self.count < self.detector.most_images

    def add(self, values: Tensor, labels: Tensor, sound: Tensor) -> None:
        """Images on which the network overflows are left out."""
        if self.wants_more:
            (rows,) = sound.nonzero(as_tuple=True)
            rows = rows[: int(min(len(rows), self.detector.most_images - self.count))]
            self.pieces.append((values[rows].cpu(), labels[rows].cpu()))
            self.count += len(rows)

    def finish(self, inputs: Inputs, size: int, device: torch.device) -> bool:
        """Fit the detector, and say whether there was anything to fit it to."""
        streams.seed_global(streams.torch_seed("detector"), device)
        if not self.pieces:
            self.detector.fit_images(lambda smaller: replace(inputs, size=smaller), size, device)
            return True
        values, labels = map(torch.cat, zip(*self.pieces, strict=True))
        self.pieces = []
        if self.count:
            self.detector.fit(values, labels, device)
        return self.count > 0


class Evaluator:
    """Adds to `stored` what an evaluation lacks. It answers the questions of `Subject`.

    `before_batch` is called before every batch, and may raise to leave the work. `fits` gets the
    fitted detectors and the thresholds, and a detector that it already has is not fitted again.
    `load_noisy` is for sets whose noise cannot be added here, because they come as features.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Run,
        evaluation: Evaluation,
        stored: dict[str, Values],
        load: Callable[[ImageSet], DeviceImages],
        before_batch: Callable[[], None] = lambda: None,
        fits: Fits | None = None,
        load_noisy: Callable[[ImageSet, float], DeviceImages] | None = None,
    ) -> None:
        self._load_noisy = load_noisy
        self._model, self._run, self._evaluation = model.eval(), run, evaluation
        self._stored, self._load, self._before_batch = stored, load, before_batch
        self._inside_passes: dict[ImageSet, _Pass] = {}
        self._ood_passes: dict[tuple[ImageSet, ImageSet], _Pass] = {}
        self._fits = fits or Fits()
        self._unfitted: dict[str, Component] = {}
        self._unfittable: set[str] = set()
        parts = (run.settings.model, *evaluation.detectors)
        self._batcher = Batcher(may_be_coupled=any(each.target for each in parts))
        pairs = [(each.inside, ood) for each in evaluation.detections() for ood in each.outliers]
        self._scores = [
            score
            for score in evaluation.scores
            if evaluation.threshold_key(score) not in stored
            or any(separation_key(score, *pair) not in stored for pair in pairs)
        ]

    def measure(self) -> Iterator[None]:
        """Compute and store each missing key, yielding after each."""
        for measurement in self._evaluation.measurements():
            for key, compute in measurement.computations():
                if key not in self._stored:
                    self._stored[key] = compute(self)
                    yield

    def training_accuracy(self) -> float:
        """The share of the training images that the network gets right."""
        return self._training_pass.accuracy

    def accuracy(self, images: ImageSet, noise: float) -> float:
        """The share of the test or validation images that it gets right under this much noise."""
        if not noise:
            return self._inside_pass(images).accuracy
        return self._pass(self._inputs(images, noise), []).accuracy

    def threshold(self, score: Component) -> float:
        """The highest value of the score that 95% of the evaluation's `threshold_set` reach."""
        table = self._threshold_tables[self._evaluation.threshold_key(score)]
        return scores.as_score(score.key, metrics.threshold_keeping(table, metrics.USUAL_SHARE))

    def separation(self, score: Component, inside: ImageSet, outside: ImageSet) -> Values:
        """How well the score tells the test or validation images from a set of outliers."""
        pair, values = (inside, outside), self._inside_pass(inside).scores[score.key]
        if pair not in self._ood_passes:
            lacking = [s for s in self._scores if separation_key(s, *pair) not in self._stored]
            self._ood_passes = {pair: self._pass(self._inputs(outside), lacking)}
        return metrics.separation(values, self._ood_passes[pair].scores[score.key])

    def apply(self, measurement: ChosenMeasurement) -> Values:
        """Call a user's measurement, and give its result as named numbers."""
        asked, measure = self._evaluation, build_measurement(measurement)
        sets = Sets(
            self._inputs(self._run.train),
            self._inputs(asked.test),
            {images.name: self._inputs(images) for images in asked.ood},
            self._inputs(asked.validation) if asked.validation else None,
            {images.name: self._inputs(images) for images in asked.validation_ood},
        )
        streams.seed_global(streams.torch_seed("measurement"), self._device)
        # It may change the weights or modes, as test-time adaptation does, and others come after.
        weights = {name: each.clone() for name, each in self._model.state_dict().items()}
        with torch.no_grad():
            result = measure(self._model, sets)
        self._model.eval().load_state_dict(weights)
        parts = result if isinstance(result, Mapping) else {"": result}
        try:
            return {str(name): float(value) for name, value in parts.items()} or {"": float("nan")}
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"measurement {measurement.name} must return a number or a dict of numbers"
            ) from None

    @property
    def _device(self) -> torch.device:
        return self._load(self._evaluation.test).pixels.device

    def _inputs(self, images: ImageSet, noise: float = 0) -> Inputs:
        layout = hardware.inference_layout(self._run.settings.model)
        # A sample of the training set must not be its first classes.
        shuffled = images.split == "train"
        load = partial(self._load, images)
        if noise and self._load_noisy:
            load, noise = partial(self._load_noisy, images, noise), 0
        return Inputs(load, layout, noise, shuffled, self._before_batch)

    @cached_property
    def _detectors(self) -> dict[str, Detector]:
        specs = [score for score in self._scores if score in self._evaluation.detectors]
        if not specs:
            return {}
        sample = next(iter(self._inputs(self._run.train)))[0][:2]
        return {spec.key: self._detector(spec, sample) for spec in specs}

    def _detector(self, spec: Component, sample: Tensor) -> Detector:
        """With its stored fit if that can be used, and otherwise noted as still to be fitted."""
        build = partial(build_detector, spec, self._model, sample, self._run.train.classes)
        detector, fit = build(), None
        if not detector.needs_fit:
            return detector
        with suppress(UserError):
            fit = self._fits.fit(spec)
            detector.load_state_dict(fit, sample.device)
            return detector
        self._unfitted[spec.key] = spec
        return detector if fit is None else build()  # a failed load leaves a part of the fit

    @cached_property
    def _training_pass(self) -> _Pass:
        """It also fits the detectors, which see no other data."""
        inputs, right = self._inputs(self._run.train), []
        fittings = {k: _Fitting(each) for k, each in self._detectors.items() if k in self._unfitted}
        for found in self._batches(inputs, tuple(fittings), fitting=True):
            right.append(found["right"])
            gathering = [key for key in fittings if key in found]
            for key in gathering:
                fittings[key].add(found[key], found["labels"], found["sound"])
            if TRAIN_KEY in self._stored and not any(fittings[k].wants_more for k in gathering):
                break
        for key, fitting in fittings.items():
            if not fitting.finish(inputs, fixed_batch(*self._run.train.size), self._device):
                self._unfittable.add(key)
            self._model.eval()
            self._fits.keep_fit(self._unfitted[key], self._fit_of(key))
        return _Pass(_share(right))

    def _fit_of(self, key: str) -> Fit | Unstorable:
        if key in self._unfittable:
            return Unstorable("the network overflows on every training image")
        try:
            return self._detectors[key].state_dict()
        except Unstorable as reason:
            return reason

    def _inside_pass(self, images: ImageSet) -> _Pass:
        """Over the test or the validation images."""
        if images not in self._inside_passes:
            if self._detectors and self._unfitted:
                _ = self._training_pass
            self._inside_passes[images] = self._pass(self._inputs(images), self._scores)
        return self._inside_passes[images]

    @cached_property
    def _threshold_tables(self) -> dict[str, np.ndarray]:
        """For each threshold that is not stored yet, by its key. They go to `fits` too."""
        asked = self._evaluation
        found = self._inside_pass(asked.threshold_set).scores
        keys = {asked.threshold_key(score): score.key for score in self._scores}
        tables = {
            k: metrics.threshold_table(found[s]) for k, s in keys.items() if k not in self._stored
        }
        self._fits.keep_thresholds({key: torch.from_numpy(each) for key, each in tables.items()})
        return tables

    def _pass(self, inputs: Inputs, asked: list[Component]) -> _Pass:
        """Accuracy and scores from one forward pass."""
        keys = tuple(score.key for score in asked)
        kept: dict[str, list[Tensor]] = {key: [] for key in ("right", *keys)}
        for found in self._batches(inputs, keys, fitting=False):
            for key, values in kept.items():
                values.append(found[key])
        return _Pass(_share(kept["right"]), {k: torch.cat(kept[k]).cpu().numpy() for k in keys})

    def _batches(
        self, inputs: Inputs, keys: tuple[str, ...], *, fitting: bool
    ) -> Iterator[dict[str, Tensor]]:
        data, place = inputs.load(), 0
        size = inference_batch(data.pixels.device, *data.pixels.shape[1:3])
        work = partial(self._work, keys, fitting)
        for images, labels in replace(inputs, load=lambda: data, size=size):
            yield from self._batcher.map(work, images, labels, kind=(keys, fitting), place=place)
            place += len(labels)

    @torch.no_grad()
    def _work(
        self, keys: tuple[str, ...], fitting: bool, images: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Under each key, the images' scores or, when `fitting`, what its detector is fitted to."""
        detectors = {key: self._detectors[key] for key in keys if key not in scores.RANKINGS}
        outputs = outputs_for(detectors.values(), self._model, images)
        logits, sound = outputs.logits.detach(), outputs.sound
        found = {"logits": logits, "labels": labels, "sound": sound}
        found["right"] = scores.classes(logits, sound) == labels
        for key in keys:
            if key not in detectors:
                found[key] = scores.rankable(scores.RANKINGS[key](logits), sound)
            elif key in self._unfittable:
                found[key] = torch.full_like(sound, scores.LOWEST, dtype=torch.float64)
            elif not fitting:
                found[key] = scores.rankable(detectors[key](outputs), sound)
                self._model.eval()  # Monte Carlo dropout, for one, switches modes
            elif (view := detectors[key].view(outputs)) is not None:
                found[key] = view
        return found


def _share(right: list[Tensor]) -> float:
    return torch.cat(right).double().mean().item()


def build_measurement(spec: Component) -> Callable[[nn.Module, Sets], Any]:
    """A user's measurement with its options bound. Fails now if it could not be called."""
    measure: Any = targets.resolve(str(spec.target))
    options = spec.options
    if inspect.isclass(measure):
        measure, options = measure(**options), {}
    targets.signature(measure).bind(None, None, **options)
    return lambda model, sets: measure(model, sets, **options)

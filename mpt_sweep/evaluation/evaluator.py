"""Measures a trained network in float32, sharing each pass over a set among all its uses."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep import hardware, streams
from mpt_sweep.device_images import DeviceImages, inference_batch, to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import metrics
from mpt_sweep.evaluation.features import Outputs
from mpt_sweep.evaluation.scores import SCORES
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import ChosenMeasurement, Evaluation, Values
from mpt_sweep.specs.runs import ImageSet, Run

if TYPE_CHECKING:
    from mpt_sweep.evaluation.detector import Detector


@dataclass(frozen=True)
class Inputs:
    """A set as batches of network inputs and labels, which can be gone through repeatedly."""

    load: Callable[[], DeviceImages]
    layout: torch.memory_format
    noise: float = 0
    shuffled: bool = False
    before_batch: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return len(self._rows(self.load()))

    def _rows(self, data: DeviceImages) -> tuple[Tensor, ...]:
        count, device = len(data), data.pixels.device
        order = streams.stream("fit").permutation(count) if self.shuffled else np.arange(count)
        size = inference_batch(device, *data.pixels.shape[1:3])
        return torch.from_numpy(order).to(device).split(size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data = self.load()
        # Drawn on the host, so that every run on every device sees the same noise.
        random = streams.stream("noise", round(self.noise * 1e9))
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


@dataclass
class _Pass:
    accuracy: float
    scores: dict[str, np.ndarray] = field(default_factory=dict)


class Evaluator:
    """Adds to `stored` what an evaluation lacks. It answers the questions of `Subject`.

    `before_batch` is called before every batch, and may raise to leave the work.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Run,
        evaluation: Evaluation,
        stored: dict[str, Values],
        load: Callable[[ImageSet], DeviceImages],
        before_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self._run, self._evaluation = model.eval(), run, evaluation
        self._stored, self._load, self._before_batch = stored, load, before_batch
        self._ood_passes: dict[str, _Pass] = {}
        self._scores = [
            score
            for score in evaluation.scores
            if evaluation.threshold_key(score) not in stored
            or any(evaluation.ood_key(score, images) not in stored for images in evaluation.ood)
        ]

    def measure(self) -> Iterator[None]:
        """Yields after each key that it adds."""
        for measurement in self._evaluation.measurements():
            for key, compute in measurement.computations():
                if key not in self._stored:
                    self._stored[key] = compute(self)
                    yield

    def training_accuracy(self) -> float:
        return self._training_pass.accuracy

    def test_accuracy(self, noise: float) -> float:
        if not noise:
            return self._test_pass.accuracy
        return self._pass(self._inputs(self._evaluation.test, noise), []).accuracy

    def threshold(self, score: Component) -> float:
        return metrics.threshold_95(self._test_pass.scores[score.key])

    def separation(self, score: Component, images: ImageSet) -> Values:
        inside = self._test_pass.scores[score.key]
        if images.fingerprint not in self._ood_passes:
            asked = self._evaluation
            lacking = [s for s in self._scores if asked.ood_key(s, images) not in self._stored]
            self._ood_passes = {images.fingerprint: self._pass(self._inputs(images), lacking)}
        return metrics.separation(inside, self._ood_passes[images.fingerprint].scores[score.key])

    def apply(self, measurement: ChosenMeasurement) -> Values:
        asked, measure = self._evaluation, build_measurement(measurement)
        ood = {images.name: self._inputs(images) for images in asked.ood}
        sets = Sets(self._inputs(self._run.train), self._inputs(asked.test), ood)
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
        return Inputs(lambda: self._load(images), layout, noise, shuffled, self._before_batch)

    @cached_property
    def _detectors(self) -> dict[str, "Detector"]:
        specs = [score for score in self._scores if score in self._evaluation.detectors]
        if not specs:
            return {}
        from mpt_sweep.evaluation.detector import Detector  # seconds to import

        sample, classes = next(iter(self._inputs(self._run.train)))[0][:2], self._run.train.classes
        return {spec.key: Detector(spec, self._model, sample, classes) for spec in specs}

    @cached_property
    def _training_pass(self) -> _Pass:
        """It also fits the detectors, which see no other data."""
        inputs = self._inputs(self._run.train)
        unfitted = [each for each in self._detectors.values() if each.needs_fit]
        found = self._pass(inputs, [], unfitted)
        for detector in unfitted:
            detector.fit(inputs)
        return found

    @cached_property
    def _test_pass(self) -> _Pass:
        if any(each.needs_fit for each in self._detectors.values()):
            _ = self._training_pass
        return self._pass(self._inputs(self._evaluation.test), self._scores)

    def _pass(
        self, inputs: Inputs, scores: list[Component], unfitted: "list[Detector] | None" = None
    ) -> _Pass:
        """Accuracy and scores from one forward pass."""
        detectors = {s.key: self._detectors[s.key] for s in scores if s.key not in SCORES}
        parts = next((d.parts for d in (*detectors.values(), *(unfitted or ())) if d.parts), None)
        right: list[Tensor] = []
        found: dict[str, list[Tensor]] = {score.key: [] for score in scores}
        for number, (images, labels) in enumerate(inputs):
            if self._run.settings.model.target or detectors:
                streams.seed_global(number, images.device)
            with torch.no_grad():
                outputs = parts(images) if parts else Outputs(images, self._model(images))
            logits = outputs.logits
            right.append((logits.argmax(dim=1) == labels) & ~logits.isnan().any(dim=1))
            for detector in unfitted or ():
                detector.gather(outputs, labels)
            for key, values in found.items():
                values.append(detectors[key](outputs) if key in detectors else SCORES[key](logits))
            if detectors:
                self._model.eval()  # Monte Carlo dropout, for one, switches modes
        accuracy = torch.cat(right).double().mean().item()
        return _Pass(accuracy, {key: _rankable(torch.cat(values)) for key, values in found.items()})


def _rankable(scores: Tensor) -> np.ndarray:
    """An image on which the network overflows counts as out of distribution."""
    return scores.double().nan_to_num(nan=torch.finfo(torch.float64).min).cpu().numpy()


def build_measurement(spec: Component) -> Callable[[nn.Module, Sets], Any]:
    """A user's measurement with its options bound. Fails now if it could not be called."""
    measure: Any = targets.resolve(str(spec.target))
    options = spec.options
    if inspect.isclass(measure):
        measure, options = measure(**options), {}
    targets.signature(measure).bind(None, None, **options)
    return lambda model, sets: measure(model, sets, **options)

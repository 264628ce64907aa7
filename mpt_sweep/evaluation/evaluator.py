"""Measures a trained network in float32, sharing each pass over a set among all its uses."""

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.device_images import DeviceImages, inference_batch, to_input
from mpt_sweep.evaluation import metrics
from mpt_sweep.evaluation.features import Outputs
from mpt_sweep.evaluation.scores import SCORES
from mpt_sweep.models.networks import layout
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import TRAIN_KEY, Evaluation, ImageSet, Run

if TYPE_CHECKING:
    from mpt_sweep.evaluation.detectors import Detector


Measurements = dict[str, dict[str, float]]


class Inputs:
    """A set as batches of network inputs and labels, which can be gone through repeatedly."""

    def __init__(
        self, data: DeviceImages, model: Component, *, noise: float = 0, shuffled: bool = False
    ) -> None:
        self._data, self._layout = data, layout(model)
        self._noise, self._shuffled = noise, shuffled
        self._size = inference_batch(data.pixels.device, *data.pixels.shape[1:3])

    def __len__(self) -> int:
        return -(-len(self._data) // self._size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data, count = self._data, len(self._data)
        order = streams.stream("fit").permutation(count) if self._shuffled else np.arange(count)
        # Drawn on the host, so that every run on every device sees the same noise.
        random = streams.stream("noise", round(self._noise * 1e9))
        for rows in torch.from_numpy(order).to(data.pixels.device).split(self._size):
            pixels = data.pixels.index_select(0, rows)
            images = to_input(pixels)
            if self._noise:
                uniform = torch.from_numpy(random.random(pixels.shape, np.float32))
                noise = uniform.to(images.device).permute(0, 3, 1, 2).mul_(2).sub_(1)
                images.add_(noise, alpha=self._noise).clamp_(-1, 1)
            yield images.contiguous(memory_format=self._layout), data.labels[rows]


class Evaluator:
    """Adds what `measurements` lacks. `measure` yields after each batch, so that it can be left."""

    def __init__(
        self,
        model: nn.Module,
        run: Run,
        load: Callable[[ImageSet], DeviceImages],
        measurements: Measurements,
    ) -> None:
        self._model, self._run, self._load = model.eval(), run, load
        self._measured = measurements
        self._detectors: dict[str, Detector] = {}

    def measure(self, evaluation: Evaluation) -> Iterator[None]:
        measured = self._measured

        def lacking(images: ImageSet) -> list[Component]:
            return [s for s in evaluation.scores if evaluation.ood_key(s, images) not in measured]

        scores = [
            score
            for score in evaluation.scores
            if evaluation.threshold_key(score) not in measured
            or any(score in lacking(images) for images in evaluation.ood)
        ]
        yield from self._on_training_set([s for s in scores if s in evaluation.detectors])
        if scores or evaluation.accuracy_key() not in measured:
            accuracy, inside = yield from self._pass(self._inputs(evaluation.test), scores)
            measured[evaluation.accuracy_key()] = {"accuracy": accuracy}
            for score in scores:
                threshold = metrics.threshold_95(inside[score.key])
                measured[evaluation.threshold_key(score)] = {"threshold": threshold}
            for images in evaluation.ood:
                if needed := lacking(images):
                    _, outside = yield from self._pass(self._inputs(images), needed)
                    for score in needed:
                        separation = metrics.separation(inside[score.key], outside[score.key])
                        measured[evaluation.ood_key(score, images)] = separation
        for level in evaluation.noise_levels:
            if evaluation.accuracy_key(level) not in measured:
                accuracy, _ = yield from self._pass(self._inputs(evaluation.test, level), [])
                measured[evaluation.accuracy_key(level)] = {"accuracy": accuracy}

    def _inputs(self, images: ImageSet, noise: float = 0) -> Inputs:
        # A sample of the training set must not be its first classes.
        shuffled = images.split == "train"
        return Inputs(self._load(images), self._run.settings.model, noise=noise, shuffled=shuffled)

    def _on_training_set(self, specs: list[Component]) -> Iterator[None]:
        """Training accuracy and the fitting of detectors, which see no other data."""
        specs = [spec for spec in specs if spec.key not in self._detectors]
        if TRAIN_KEY in self._measured and not specs:
            return
        inputs = self._inputs(self._run.train)
        sample = next(iter(inputs))[0][:2]
        for spec in specs:
            from mpt_sweep.evaluation.detectors import Detector  # seconds to import

            self._detectors[spec.key] = Detector(spec, self._model, sample, self._run.train.classes)
        unfitted = [self._detectors[s.key] for s in specs if self._detectors[s.key].needs_fit]
        if unfitted or TRAIN_KEY not in self._measured:
            accuracy, _ = yield from self._pass(inputs, [], unfitted)
            self._measured.setdefault(TRAIN_KEY, {"accuracy": accuracy})
        for detector in unfitted:
            detector.fit(inputs)

    def _pass(
        self, inputs: Inputs, scores: list[Component], unfitted: "list[Detector] | None" = None
    ) -> Generator[None, None, tuple[float, dict[str, np.ndarray]]]:
        """Accuracy and scores from one forward pass."""
        detectors = {s.key: self._detectors[s.key] for s in scores if s.key in self._detectors}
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
            yield
        accuracy = torch.cat(right).double().mean().item()
        return accuracy, {key: _rankable(torch.cat(values)) for key, values in found.items()}


def _rankable(scores: Tensor) -> np.ndarray:
    """An image on which the network overflows counts as out of distribution."""
    return scores.double().nan_to_num(nan=torch.finfo(torch.float64).min).cpu().numpy()

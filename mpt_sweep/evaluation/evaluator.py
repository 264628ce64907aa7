"""Measures a trained network, sharing each pass over a set among all its uses."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from mpt_sweep import hardware, streams
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import metrics, scores
from mpt_sweep.evaluation.detector import Fits
from mpt_sweep.evaluation.inputs import Inputs, Sets
from mpt_sweep.evaluation.measurement_entry import build_measurement
from mpt_sweep.evaluation.passes import Pass, Passes
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.measurements import ChosenMeasurement, Values
from mpt_sweep.specs.runs import ImageSet, Run


class Evaluator:
    """Adds to `stored` what an evaluation lacks. It answers the questions of `Subject`.

    `before_batch` is called before every batch, and may raise to leave the work. `fits` gets the
    fitted detectors, thresholds and kept scores. A detector that it has is not fitted again.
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
        self._fits = fits or Fits()
        self._done: dict[ImageSet, Pass] = {}
        self._kept: set[ImageSet] = set()
        # The scores, by key, that each set still has to be given.
        self._wanted: dict[ImageSet, dict[str, Component]] = defaultdict(dict)
        for measurement in evaluation.measurements():
            for key, score, images in measurement.scorings():
                if key not in stored:
                    self._wanted[images][score.key] = score
        wanted = {key for each in self._wanted.values() for key in each}
        detectors = [each for each in evaluation.detectors if each.key in wanted]
        self._passes = Passes(self._model, run, detectors, self._inputs(run.train), self._fits)

    def measure(self) -> Iterator[None]:
        """Compute and store each missing key, yielding after each."""
        for measurement in self._evaluation.measurements():
            for key, compute in measurement.computations():
                if key not in self._stored:
                    self._stored[key] = compute(self)
                    yield

    def training_accuracy(self) -> float:
        """The share of the training images that the network gets right."""
        return self._passes.training_accuracy()

    def accuracy(self, images: ImageSet, noise: float) -> float:
        """The share of the test or validation images that it gets right under this much noise."""
        found = self._passes.over(self._inputs(images, noise)) if noise else self._pass(images)
        return float(found.right.mean())

    def block_accuracies(self, images: ImageSet, blocks: int) -> list[float]:
        """The accuracy on each of this many equal, consecutive blocks of a labelled set."""
        return self._pass(images).right.reshape(blocks, -1).mean(axis=1).tolist()

    def calibration(self, images: ImageSet) -> Values:
        """The negative log-likelihood and the calibration error of the test or validation set."""
        found = self._pass(images)
        assert found.confidence is not None and found.log_likelihood is not None
        # With its confidence of 0, an image that got no class would be perfectly calibrated.
        confidence = np.where(found.predicted == scores.NO_CLASS, 1, found.confidence)
        return {
            "nll": 0 - float(found.log_likelihood.mean()),
            "ece": metrics.calibration_error(confidence, found.right),
        }

    def threshold(self, score: Component) -> float:
        """The highest value of the score that 95% of the evaluation's `threshold_set` reach."""
        table = self._threshold_tables[self._evaluation.threshold_key(score)]
        return scores.as_score(score.key, metrics.threshold_keeping(table, metrics.USUAL_SHARE))

    def separation(self, score: Component, inside: ImageSet, outside: ImageSet) -> Values:
        """How well the score tells the test or validation images from a set of outliers."""
        return metrics.separation(*(self._pass(s).scores[score.key] for s in (inside, outside)))

    def quantities(self, score: Component, images: ImageSet) -> Values:
        """The mean over a set of each quantity that a detector reports."""
        found = self._pass(images).quantities
        return {each.name: float(found[score.key, each.name].mean()) for each in score.quantities}

    def keep_scores(self, images: ImageSet) -> None:
        """Hand `fits` each image's classes, with those of its scores that are to be kept."""
        if images not in self._kept:
            found, asked = self._pass(images), self._evaluation.kept
            columns = {k: scores.as_scores(k, v) for k, v in found.scores.items() if k in asked}
            self._fits.keep_scores(
                images, columns | {"label": found.labels, "predicted": found.predicted}
            )
            self._kept.add(images)

    def apply(self, measurement: ChosenMeasurement) -> Values:
        """Call a chosen measurement, and give its result as named numbers."""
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

    def _pass(self, images: ImageSet) -> Pass:
        """With all that any missing key needs of this set."""
        if images not in self._done:
            asked, wanted = self._evaluation, list(self._wanted[images].values())
            calibrated = asked.calibration and images in asked.inside_sets.values()
            found = self._passes.over(self._inputs(images), wanted, probabilities=calibrated)
            self._done[images] = found
        return self._done[images]

    @cached_property
    def _threshold_tables(self) -> dict[str, np.ndarray]:
        """For each threshold that is not stored yet, by its key. They go to `fits` too."""
        asked = self._evaluation
        found = self._pass(asked.threshold_set).scores
        keys = {asked.threshold_key(score): score.key for score in asked.scores}
        tables = {
            k: metrics.threshold_table(found[s]) for k, s in keys.items() if k not in self._stored
        }
        self._fits.keep_thresholds({key: torch.from_numpy(each) for key, each in tables.items()})
        return tables

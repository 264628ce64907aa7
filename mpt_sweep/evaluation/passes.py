"""Runs a network over whole sets in float32, with the detectors that one pass can serve."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.device_images import fixed_batch, inference_batch
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import scores
from mpt_sweep.evaluation.batching import Batcher
from mpt_sweep.evaluation.detector import Detector, Fit, Fits, Unstorable, outputs_for
from mpt_sweep.evaluation.entry import build_detector
from mpt_sweep.evaluation.inputs import Inputs
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import Run


@dataclass(frozen=True)
class Pass:
    """What the network made of each image of a set."""

    labels: np.ndarray
    # `scores.NO_CLASS` where it overflowed.
    predicted: np.ndarray
    # What the metrics rank by, under each score's key.
    scores: dict[str, np.ndarray]
    # By the detector's key and the quantity's name.
    quantities: dict[tuple[str, str], np.ndarray]
    # If they were asked for: the probability of the predicted class, and the logarithm of the
    # label's.
    confidence: np.ndarray | None = None
    log_likelihood: np.ndarray | None = None

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels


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


class Passes:
    """Passes of one network, which can give the logit scores and those of `detectors`.

    Detectors are fitted to `train` when first needed, unless `fits` has them already.
    """

    def __init__(
        self, model: nn.Module, run: Run, detectors: Sequence[Component], train: Inputs, fits: Fits
    ) -> None:
        self._model, self._run, self._specs = model, run, detectors
        self._train, self._fits = train, fits
        self._unfitted: dict[str, Component] = {}
        self._unfittable: set[str] = set()
        parts = (run.settings.model, *detectors)
        self._batcher = Batcher(may_be_coupled=any(each.target for each in parts))

    def training_accuracy(self) -> float:
        """From a pass that also fits the detectors."""
        return self._through_training_set(whole=True)

    def over(
        self, inputs: Inputs, asked: Sequence[Component] = (), *, probabilities: bool = False
    ) -> Pass:
        """Classes and these scores, from one forward pass."""
        keys = tuple(score.key for score in asked)
        if any(key not in scores.RANKINGS for key in keys) and self._detectors and self._unfitted:
            self._through_training_set(whole=False)
        pieces = defaultdict(list)
        for found in self._batches(inputs, keys, fitting=False):
            logits, sound = found.pop("logits"), found.pop("sound")
            found["predicted"] = scores.classes(logits, sound)
            if probabilities:
                logs = scores.log_probabilities(logits, sound, self._run.settings)
                found["confidence"] = logs.amax(dim=1).exp()
                found["log_likelihood"] = logs.gather(1, found["labels"][:, None])[:, 0]
            for name, values in found.items():
                pieces[name].append(values)
        columns = {name: torch.cat(each).cpu().numpy() for name, each in pieces.items()}
        unknown = np.full(len(columns["labels"]), np.nan)  # from a detector that has no fit
        return Pass(
            columns["labels"],
            columns["predicted"],
            {key: columns[key] for key in keys},
            {
                (score.key, each.name): columns.get(f"{score.key}/{each.name}", unknown)
                for score in asked
                for each in score.quantities
            },
            columns.get("confidence"),
            columns.get("log_likelihood"),
        )

    @cached_property
    def _detectors(self) -> dict[str, Detector]:
        if not self._specs:
            return {}
        sample = next(iter(self._train))[0][:2]
        return {spec.key: self._detector(spec, sample) for spec in self._specs}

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

    def _through_training_set(self, *, whole: bool) -> float:
        """Fits the detectors, which see no other data. Gives the accuracy on the images seen."""
        fittings = {k: _Fitting(each) for k, each in self._detectors.items() if k in self._unfitted}
        right = []
        for found in self._batches(self._train, tuple(fittings), fitting=True):
            right.append(scores.classes(found["logits"], found["sound"]) == found["labels"])
            gathering = [key for key in fittings if key in found]
            for key in gathering:
                fittings[key].add(found[key], found["labels"], found["sound"])
            if not whole and not any(fittings[key].wants_more for key in gathering):
                break
        for key, fitting in fittings.items():
            if not fitting.finish(self._train, fixed_batch(*self._run.train.size), right[0].device):
                self._unfittable.add(key)
            self._model.eval()
            self._fits.keep_fit(self._unfitted.pop(key), self._fit_of(key))
        return torch.cat(right).double().mean().item()

    def _fit_of(self, key: str) -> Fit | Unstorable:
        if key in self._unfittable:
            return Unstorable("the network overflows on every training image")
        try:
            return self._detectors[key].state_dict()
        except Unstorable as reason:
            return reason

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
        for key in keys:
            if key not in detectors:
                found[key] = scores.rankable(scores.RANKINGS[key](logits), sound)
            elif key in self._unfittable:
                found[key] = torch.full_like(sound, scores.LOWEST, dtype=torch.float64)
            elif not fitting:
                values, quantities = detectors[key].with_quantities(outputs, labels)
                found[key] = scores.rankable(values, sound)
                found |= {f"{key}/{name}": each.double() for name, each in quantities.items()}
                self._model.eval()  # Monte Carlo dropout, for one, switches modes
            elif (view := detectors[key].view(outputs)) is not None:
                found[key] = view
        return found

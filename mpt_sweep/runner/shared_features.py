"""A frozen backbone's features, computed once for all the runs and workers that share a cache.

A set is cut into pieces, each with a claim of its own, so that workers divide the work among
them and a kill costs one piece.
"""

import inspect
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mpt_sweep import hardware, streams
from mpt_sweep.data.cache import Cache
from mpt_sweep.device_images import DeviceImages, inference_batch
from mpt_sweep.evaluation.batching import Batcher
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.evaluation.inputs import Inputs
from mpt_sweep.models.build import build_model
from mpt_sweep.models.networks.pretrained import (
    ENCODER,
    PRIOR_IMAGES,
    Pretrained,
    may_share_features,
)
from mpt_sweep.runner.backbone import starting_weights
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.runner.tensors import TensorFile, read_tensors, write_tensors
from mpt_sweep.specs import targets
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.runs import ImageSet, Run, Training
from mpt_sweep.store.claims import Claim
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.terminal import note
from mpt_sweep.training.method import Forward, Method

_PIECE = 512
_WAIT_SECONDS, _SILENT_SECONDS = 0.1, 60
# Network inputs with their labels, and the names of the classes.
_Batches = tuple[Iterator[tuple[Tensor, Tensor]], tuple[str, ...]]
_Source = Callable[[slice], _Batches]


def trains_on_features(settings: Training) -> bool:
    """A user's Method may look at the images, so it gets them, and runs the backbone itself."""
    if not may_share_features(settings):
        return False
    loss = targets.resolve(settings.loss.target) if settings.loss.target else None
    return not (inspect.isclass(loss) and issubclass(loss, Method))


def without_images(evaluation: Evaluation) -> Evaluation:
    """The part of an evaluation that features are enough for."""
    built_in = (each for each in evaluation.detectors if not each.target)
    detectors = tuple(each for each in built_in if not DetectorEntry.of(each).needs_images)
    return evaluation.but(detectors=detectors, chosen=())


class SharedFeatures:
    """Gives a run's sets as features. `pause` is called often, with whether a piece was stored.

    Those of the training and prior images are computed in the run's precision, and all others in
    float32, as in any evaluation.
    """

    def __init__(self, run: Run, device: WorkerDevice, pause: Callable[[bool], None]) -> None:
        self._run, self._device, self._pause = run, device, pause
        self._cache, self._bfloat16 = Cache(device.execution.cache), device.uses_bfloat16(run)
        entry = Pretrained.of(run.settings.model)
        # The same weights may serve several architectures, as CLIP's do with two activations.
        self._backbone = f"{entry.fingerprint}-{digest([entry.backbone, entry.arguments], 8)}"
        self._batcher = Batcher(may_be_coupled=False)

    def load(self, images: ImageSet, noise: float = 0) -> DeviceImages:
        """The features of a set, under this level of noise."""

        def source(rows: slice) -> _Batches:
            # Each image is needed once, and at a backbone's size the sets may not fit on a card.
            data = self._device.load(images, on_host=True)
            pixels, labels = (t[rows].to(self._device.device) for t in (data.pixels, data.labels))
            piece = replace(data, pixels=pixels, labels=labels)
            inputs = Inputs(lambda: piece, torch.channels_last, noise, size=self._batch)
            return iter(replace(inputs, first=rows.start)), data.class_names

        bfloat16 = self._bfloat16 and images in self._run.image_sets
        return self._kept(images, f"{images.fingerprint}-noise{noise!r}", bfloat16, source)

    def with_prior(self, images: ImageSet) -> DeviceImages:
        """The training set's features, with those of its outliers or else of uniform images."""
        if outliers := self._run.outliers:
            return replace(self.load(images), prior_pixels=self.load(outliers).pixels)

        def source(rows: slice) -> _Batches:
            random = torch.Generator().manual_seed(streams.torch_seed("frozen prior", rows.start))
            noise = torch.empty(_PIECE, 3, *images.size).uniform_(-1, 1, generator=random)
            batches = (each.to(self._device.device) for each in noise.split(self._batch))
            return ((each, torch.zeros(len(each), dtype=torch.int64)) for each in batches), ()

        name, count = f"prior-{images.height}x{images.width}", PRIOR_IMAGES
        prior = self._kept(images.but(count=count), name, self._bfloat16, source)
        return replace(self.load(images), prior_pixels=prior.pixels)

    @property
    def _batch(self) -> int:
        return inference_batch(self._device.device, *self._run.train.size)

    def _kept(self, images: ImageSet, name: str, bfloat16: bool, source: _Source) -> DeviceImages:
        folder = self._cache.features(self._backbone, f"{name}-{'bf16' if bfloat16 else 'fp32'}")
        gather = partial(self._gather, folder, images, bfloat16, source)
        return self._device.keep(images, str(folder), gather)

    def _gather(
        self, folder: Path, images: ImageSet, bfloat16: bool, source: _Source
    ) -> DeviceImages:
        said_at = time.monotonic()
        starts, pieces = range(0, images.count, _PIECE), dict[int, TensorFile]()
        while missing := [start for start in starts if start not in pieces]:
            for start in missing:
                compute = partial(self._compute, slice(start, start + _PIECE), bfloat16, source)
                if piece := self._read_or_make(folder / str(start), compute):
                    pieces[start] = piece
                if time.monotonic() - said_at > _SILENT_SECONDS:
                    said_at, done = time.monotonic(), min(start + _PIECE, images.count)
                    note(f"The frozen backbone is at image {done:,} of {images}.")
            if len(pieces) < len(starts):
                self._pause(False)
                time.sleep(_WAIT_SECONDS)
        features, labels = (
            torch.cat([pieces[start].tensors[name] for start in starts]).to(self._device.device)
            for name in ("features", "labels")
        )
        return DeviceImages(features[:, None, None], labels, tuple(json.loads(pieces[0].note)))

    def _read_or_make(self, folder: Path, compute: Callable[[], TensorFile]) -> TensorFile | None:
        """None while another worker is making it."""
        path = folder / "features.safetensors"
        if piece := _read(path):
            return piece
        for parent in reversed(folder.relative_to(self._cache.folder).parents[:-1]):
            (self._cache.folder / parent).mkdir(exist_ok=True)  # but never a cache that was moved
        if (claim := Claim.take(folder)) is None:
            return None
        with claim:
            if (piece := _read(path)) is None:
                piece = compute()
                write_tensors(path, piece.tensors, piece.note)
                self._pause(True)
        return piece

    @cached_property
    def _encoder(self) -> nn.Module:
        run = self._run
        model = build_model(run.settings.model, run.train.classes, 0, run.train.size)
        model.load_state_dict(starting_weights(run.settings, self._cache), strict=False)
        hardware.place(model, run.settings.model, self._device.device, torch.channels_last)
        return model.get_submodule(ENCODER)

    @torch.no_grad()
    def _compute(self, rows: slice, bfloat16: bool, source: _Source) -> TensorFile:
        layout = torch.channels_last
        encode = Forward(self._encoder, bfloat16, False, layout, layout)
        (batches, class_names), features, labels = source(rows), [], []
        for images, these in batches:
            self._pause(False)
            found = self._batcher.map(lambda each: {"": encode(each)}, images)
            features += [each[""].cpu() for each in found]
            labels.append(these.cpu())
        tensors = {"features": torch.cat(features), "labels": torch.cat(labels)}
        return TensorFile(tensors, json.dumps(class_names), None)


def _read(path: Path) -> TensorFile | None:
    """None if it is absent or damaged, since it can be made again."""
    try:
        return read_tensors(path)
    except (FileNotFoundError, Unreadable):
        return None

"""A finished run as a module that classifies images and flags those out of distribution."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from mpt_sweep.evaluation import scores
from mpt_sweep.evaluation.batching import Batcher
from mpt_sweep.evaluation.features import outputs_of
from mpt_sweep.evaluation.scores import SCORES
from mpt_sweep.models.build import build_model
from mpt_sweep.runner.tensors import read_weights
from mpt_sweep.specs import user_code
from mpt_sweep.specs.components import Component
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.store.records import Record
from mpt_sweep.store.same_code import code_in_effect

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float
    threshold: float
    in_distribution: bool


class TrainedModel(nn.Module):
    """Maps preprocessed images, N×3×H×W in [-1, 1], to logits."""

    def __init__(self, network: nn.Module, record: Record) -> None:
        super().__init__()
        self.network, self.record = network, record
        self._layout = hardware.inference_layout(record.run.settings.model)
        hardware.place(network, record.run.settings.model, None, self._layout)
        self._batcher = Batcher(may_be_coupled=record.run.settings.model.target is not None)
        self.class_names = list(record.class_names)
        self.shape = Shape(record.run.train.height, record.run.train.width)
        # The bits in use in 16-bit images, as in training. Set it if training had none.
        self.bit_depth = record.run.train.bit_depth
        evaluation = record.evaluations[-1]
        self.thresholds = {
            name: record.measurements[evaluation.threshold_key(Component(name=name))]["threshold"]
            for name in SCORES
        }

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

    @torch.no_grad()
    def predict(
        self, images: Tensor | Picture | Sequence[Picture], score: str = "max_energy"
    ) -> list[Prediction]:
        """From images or a preprocessed batch. The threshold accepts 95% of the test set.

        An image on which the network overflows is out of distribution, and its label is empty.
        """
        if score not in SCORES:
            raise UserError(f"there is no score named {score}; choose from {', '.join(SCORES)}")
        if isinstance(images, Tensor):
            check_input(images, self.shape.height, self.shape.width)
            batch = images.to(next(self.parameters()))
        else:
            batch = self.preprocess(images)
        pieces = list(self._batcher.map(self._run, batch))
        logits, sound = (torch.cat([each[name] for each in pieces]) for name in ("logits", "sound"))
        names, threshold = dict(enumerate(self.class_names)), self.thresholds[score]
        labels = [names.get(at, "") for at in scores.classes(logits, sound).tolist()]
        values = scores.rankable(SCORES[score](logits), sound).tolist()
        return [
            Prediction(label, value, threshold, value >= threshold and value > scores.LOWEST)
            for label, value in zip(labels, values, strict=True)
        ]

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        outputs = outputs_of(self.network, images.contiguous(memory_format=self._layout))
        return {"logits": outputs.logits, "sound": outputs.sound}


def load_model(
    run: str | os.PathLike[str], model: Callable[..., Any] | str | None = None
) -> TrainedModel:
    """Load the run in this folder, on the CPU and in evaluation mode.

    A record never decides what is imported. For a run of your own model, pass as `model` its
    class or function, its dotted name, or an instance to fill.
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
        user_code.look_again()
        if code_in_effect(folder.path.absolute().parents[1], spec.target, [spec.code]) != spec.code:
            raise UserError(
                f"{spec.target} has been edited since this run. If that changes nothing, repeat "
                f"the sweep's command with same_code={spec.code}; or else restore the code, or "
                "pass the class itself to load_model"
            )
    factory = model if callable(model) else None
    train = record.run.train
    if isinstance(model, nn.Module):
        network = model
    else:
        network = build_model(spec, train.classes, record.run.settings.seed, train.size, factory)
    try:
        network.load_state_dict(read_weights(folder.weights, record.weights_checksum))
    except Unreadable as error:
        raise Unreadable(
            f"{error}. To train the run again, delete its record.json and repeat the sweep"
        ) from None
    except RuntimeError as error:
        raise UserError(f"{folder.weights} does not fit the model: {error}") from None
    return TrainedModel(network, record).eval()

"""A white-box attack within a bound on each input value."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.device_images import inference_batch
from mpt_sweep.evaluation import scores
from mpt_sweep.evaluation.batching import Batcher, Work
from mpt_sweep.evaluation.inputs import Inputs

# Input values that are attacked together, so that the images still standing fill whole batches.
_POOL_VALUES = 2**23
# How strongly the highest wrong logit is preferred, at the first and the last step.
_SHARPNESS = (3, 48)


class Attack:
    """Signed gradient steps from a random start, within `radius` of each input value.

    Each step lowers the right logit and raises the wrong ones: at first several, and in the end
    only the highest. They are weighed in units of the logits' own spread, so neither α nor a sure
    network can make the gradient vanish, as that of the cross entropy does. An image stands only
    if it is right when clean and after every step, so a fallen one is dropped at once.
    """

    def __init__(self, model: nn.Module, radius: float, step: float, steps: int) -> None:
        self._model, self._radius, self._step, self._steps = model, radius, step, steps
        self._batcher = Batcher(may_be_coupled=True)

    def accuracy(self, inputs: Inputs, most: int | None = None) -> float:
        """The share of the images that stand, or of a fixed sample of `most` of them."""
        data = inputs.load()
        count, values = min(most or len(data), len(data)), data.pixels[0].numel()
        pools = replace(inputs, shuffled=count < len(data), size=max(1, _POOL_VALUES // values))
        # Drawn on the host, so that every run on every device starts from the same points.
        random, left, standing = streams.stream("attack"), count, 0
        for images, labels in pools:
            clean = images[:left]
            uniform = torch.from_numpy(random.random(clean.shape, np.float32)).to(clean.device)
            start = clean.add(uniform.mul_(2).sub_(1), alpha=self._radius).clamp_(-1, 1)
            standing += self._standing(clean, start, labels[:left], inputs.before_batch)
            if not (left := left - len(clean)):
                break
        return standing / count

    def _standing(
        self, clean: Tensor, moved: Tensor, labels: Tensor, pause: Callable[[], None]
    ) -> int:
        steps = (partial(self._advance, each) for each in np.geomspace(*_SHARPNESS, self._steps))
        stages: list[Work] = [self._check_clean, *steps, self._check_moved]
        for stage in stages:
            found: list[dict[str, Tensor]] = []
            for piece in self._pieces(len(labels), clean):
                pause()
                batch = (each[piece] for each in (clean, moved, labels))
                found += self._batcher.map(stage, *batch, kind=isinstance(stage, partial))
            right = torch.cat([each["right"] for each in found])[: len(labels)]
            if not len(rows := right.nonzero()[:, 0]):
                return 0
            if "moved" in found[0]:
                moved = torch.cat([each["moved"] for each in found])
            clean, moved, labels = clean[rows], moved[rows], labels[rows]
        return len(labels)

    @staticmethod
    def _pieces(count: int, images: Tensor) -> tuple[Tensor, ...]:
        """The rows of each batch. A GPU tunes its kernels for each new size, so it gets few."""
        size = inference_batch(images.device, *images.shape[2:])
        padding = 0 if images.device.type == "cpu" else -count % (size // 4)
        return (torch.arange(count + padding, device=images.device) % count).split(size)

    def _check_clean(self, clean: Tensor, moved: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"right": _is_right(self._model(clean.clone()), labels)}

    def _check_moved(self, clean: Tensor, moved: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"right": _is_right(self._model(moved.clone()), labels)}

    def _advance(
        self, sharpness: float, clean: Tensor, moved: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Whether each image is right where it stands, and where the next step takes it."""
        with torch.enable_grad():
            point = moved.detach().requires_grad_()
            logits = self._model(point.clone())  # a model may normalise in place
        found = logits.detach().double()
        spread = found.nan_to_num(neginf=0).std(dim=1, keepdim=True).clamp(min=1e-300)
        wrong = (float(sharpness) * found / spread).scatter(1, labels[:, None], -torch.inf)
        weights = wrong.softmax(dim=1).scatter(1, labels[:, None], -1).to(logits.dtype)
        (gradient,) = torch.autograd.grad(logits, point, weights)
        moved = moved.add(gradient.sign().nan_to_num_(), alpha=self._step)
        moved = moved.clamp_(clean - self._radius, clean + self._radius).clamp_(-1, 1)
        return {"right": _is_right(found, labels), "moved": moved}


def _is_right(logits: Tensor, labels: Tensor) -> Tensor:
    return scores.classes(logits, scores.is_sound(logits)) == labels

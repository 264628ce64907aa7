"""MOOD (Lin, Roy and Li, 2021): simple images leave a network early, and are judged there."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import png, scores
from mpt_sweep.evaluation.detector import Detector
from mpt_sweep.evaluation.detectors.entries import NEEDS_EXITS
from mpt_sweep.evaluation.features import Outputs
from mpt_sweep.models.exits import WithExits

# MOOD divides PNG sizes up to this many bytes evenly among the exits, for images of 32×32.
_SPAN, _PIXELS = 2700, 32 * 32


def band_limits(exits: int, pixels: int, band: int | None) -> list[float]:
    """The largest PNG size that leaves by each exit but the last, for images of so many pixels."""
    if band is not None:
        return [band * at for at in range(1, exits)]
    published = (_SPAN * at / exits for at in range(1, exits))
    return [png.OVERHEAD + (each - png.OVERHEAD) * pixels / _PIXELS for each in published]


class Mood(Detector):
    """The energy at the exit that an image's PNG size chooses, less that exit's usual energy."""

    _energy: Callable[..., Tensor]
    needs_fit = needs_exits = True
    most_images = 10_000
    why_no_export = "compresses each image as a PNG, which an ONNX file cannot"

    def __init__(self, model: nn.Module, band: int | None, score: str = "energy") -> None:
        if not isinstance(model, WithExits):
            raise UserError(NEEDS_EXITS)
        self._model, self._band = model, band
        self._energy = torch.logsumexp if score == "energy" else torch.amax

    def view(self, outputs: Outputs) -> Tensor:
        assert outputs.at_exits is not None
        return self._energy(outputs.at_exits.double(), 2)

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        if self._model.has_neglected_exits():
            raise UserError(
                "detector=mood needs every exit, but only the last was trained. A Method trains "
                "them all by adding up its loss over network.at_exits(images, prior_images)"
            )
        means = values.where(values.isfinite(), torch.nan).nanmean(dim=0)
        self.load_state_dict({"means": means}, device)

    def exits(self, images: Tensor) -> Tensor:
        """The number of each image's exit, from 0."""
        pixels = (images.detach().permute(0, 2, 3, 1) + 1).mul_(127.5).round_().clamp_(0, 255)
        # MOOD's published sizes are of files with red and blue exchanged.
        sizes = png.png_sizes(pixels.to(torch.uint8).flip(3))
        limits = band_limits(len(self._model.exits), pixels[0, ..., 0].numel(), self._band)
        return torch.from_numpy((sizes[:, None] > limits).sum(axis=1)).to(images.device)

    def _score(self, logits: Tensor, exits: Tensor) -> Tensor:
        centred = self._energy(logits.double(), 1) - self._fit["means"][exits]
        return scores.rankable(centred, scores.is_sound(logits))

    def __call__(self, outputs: Outputs) -> Tensor:
        return self._score(*self._chosen(outputs))

    def _chosen(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """The logits at each image's exit, and its number."""
        assert outputs.at_exits is not None
        exits = self.exits(outputs.images)
        return outputs.at_exits.detach().take_along_dim(exits[:, None, None], dim=1)[:, 0], exits

    def alone(self, model: nn.Module, images: Tensor) -> tuple[Outputs, Tensor]:
        exits = self.exits(images)
        logits = self._model.leaving_at(images, exits)
        return Outputs(images, logits), self._score(logits, exits)

    def with_quantities(self, outputs: Outputs, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, exits = self._chosen(outputs)
        counts = torch.tensor(self._model.multiply_adds(outputs.images.shape[2:])).double()
        # MOOD counts the exits that an image passes, although none of them has to be run.
        published, needed = counts.sum(dim=1).cumsum(dim=0), counts[:, 0].cumsum(0) + counts[:, 1]
        return self._score(logits, exits), {
            "saved": (1 - needed / needed[-1]).to(exits.device)[exits],
            "operations": published.to(exits.device)[exits],
            "accuracy": scores.classes(logits, scores.is_sound(logits)) == labels,
        }

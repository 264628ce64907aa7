"""Generalized ODIN (Hsu et al., 2020): the numerator of a decomposed head, as a score."""

import math
from itertools import islice

import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.batching import halving
from mpt_sweep.evaluation.detector import Batches, Detector, ascent, outputs_for
from mpt_sweep.evaluation.detectors.entries import NEEDS_DECOMPOSED_HEAD
from mpt_sweep.evaluation.features import Outputs, SplitAtHead, outputs_of
from mpt_sweep.models.heads import Decomposed

# The paper's, in standard deviations of the images' values.
STEP_SIZES = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)
# Each costs as much as about ten forward passes.
_IMAGES_TO_CHOOSE_BY = 512


class GeneralizedOdin(Detector):
    """The largest h, after a step on the image that raises it.

    Without `eps`, the step has the size that gives training images the highest mean score.
    """

    parts: SplitAtHead

    def __init__(self, model: nn.Module, sample: Tensor, eps: float | None) -> None:
        if not isinstance(head := getattr(model, "head", None), Decomposed):
            raise UserError(NEEDS_DECOMPOSED_HEAD)
        self.parts, self._head, self._eps = SplitAtHead(model, sample), head, eps
        self.needs_fit, self.needs_gradient = eps is None, eps != 0

    def _top(self, outputs: Outputs) -> Tensor:
        return self._head.h(outputs.maps.flatten(1)).amax(dim=1)

    def _after_steps(self, outputs: Outputs, sizes: Tensor | list[float]) -> Tensor:
        """The scores after a step of each size, as sizes × images."""
        direction = ascent(self._top, outputs)
        moved = (outputs.images + size * direction for size in sizes)
        return torch.stack([self._top(outputs_of(self.parts.model, each)) for each in moved])

    def view(self, outputs: Outputs) -> None:
        return None

    @torch.no_grad()
    def fit_images(self, batches: Batches, size: int, device: torch.device) -> None:
        first = islice(batches(size), math.ceil(_IMAGES_TO_CHOOSE_BY / size))
        images = torch.cat([batch for batch, _ in first])[:_IMAGES_TO_CHOOSE_BY]
        sizes = torch.tensor(STEP_SIZES).to(device) * images.std()

        def all_scores(count: int) -> Tensor:
            passes = (outputs_for([self], self.parts.model, each) for each in images.split(count))
            return torch.cat([self._after_steps(each, sizes) for each in passes], dim=1)

        found = halving(all_scores, size).double()
        totals = found.where(found.isfinite().all(dim=0), 0).sum(dim=1)
        self.load_state_dict({"eps": sizes[totals.argmax()]}, device)

    def __call__(self, outputs: Outputs) -> Tensor:
        if self._eps == 0:
            return self._top(outputs)
        return self._after_steps(outputs, [self._eps] if self._eps else self._fit["eps"][None])[0]

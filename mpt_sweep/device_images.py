"""A set of images that stays on the device as bytes, and its conversion to network inputs."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mpt_sweep.data.images import Images
from mpt_sweep.errors import UserError

# Inputs beyond this are checked for being noise, and not images on another scale.
_NOISY = 1.75


@dataclass(frozen=True)
class DeviceImages:
    """A whole set's pixels and labels, as tensors on one device.

    For a frozen backbone, each image may be replaced by one float32 pixel of all its features.
    """

    pixels: Tensor  # uint8, N × H × W × 3
    labels: Tensor
    class_names: tuple[str, ...]
    # Prior images to draw from, in the same form, if they are not made as training goes.
    prior_pixels: Tensor | None = None

    @property
    def are_features(self) -> bool:
        return self.pixels.is_floating_point()

    @classmethod
    def of(cls, images: Images, device: torch.device) -> Self:
        """Copy a set to the device; on the CPU it shares the arrays' memory."""
        pixels, labels = (torch.from_numpy(a).to(device) for a in (images.pixels, images.labels))
        return cls(pixels, labels, images.class_names)

    def __len__(self) -> int:
        return len(self.labels)


def to_input(pixels: Tensor) -> Tensor:
    """N×H×W×3 bytes as N×3×H×W in [-1, 1], which leaves them channels-last. Features stay."""
    channels = pixels.permute(0, 3, 1, 2)
    return channels if pixels.is_floating_point() else channels.float().div_(127.5).sub_(1)


def check_input(batch: Tensor, height: int, width: int) -> None:
    """Refuse a batch that `to_input` cannot have made, even with noise added to it."""
    if batch.ndim != 4 or batch.shape[1:] != (3, height, width) or not len(batch):
        problem = f"has shape {tuple(batch.shape)}"
    elif not batch.is_floating_point():
        problem = f"holds {batch.dtype}"
    elif not (problem := _wrong_scale(batch.detach())):
        return
    raise UserError(
        f"the batch {problem}, but the model takes N×3×{height}×{width} floats on a scale from -1 "
        "to 1; make it with model.preprocess, from paths, Pillow images or arrays"
    )


def _wrong_scale(batch: Tensor) -> str:
    low, high = (each.item() for each in batch.aminmax())
    if not math.isfinite(high - low):
        return "holds NaN or infinity"
    from_zero = 0 <= low < high and _starts_at_zero(batch)
    too_wide = max(-low, high) > _NOISY and _is_wider_than_noise(batch)
    return f"has values from {low:.4g} to {high:.4g}" if from_zero or too_wide else ""


def _starts_at_zero(batch: Tensor) -> bool:
    """Whether a batch with no negative value has black at 0, and is not merely bright."""
    # Bytes become odd multiples of 1/255 here, and any multiples under ToTensor.
    steps = batch * 255
    if batch.element_size() >= 4 and (steps - steps.round()).abs().max() < 1e-3:
        return bool((steps.round() % 2 == 0).any())
    # Bright images do not all stop just at mid-grey.
    lows = batch.flatten(1).amin(dim=1)
    return bool((lows == 0).any() or (lows < 0.1).sum() >= 3)


def _is_wider_than_noise(batch: Tensor) -> bool:
    """Noise takes few values far, both ways, and neither repeats them nor sets them together."""
    is_far, images = batch.abs() > _NOISY, batch.flatten(1).float()
    far, steps = batch[is_far], batch.diff()[is_far[..., 1:]].abs()
    return bool(
        ((images.abs() - 1).clamp_(min=0).square_().mean(dim=1) > 1).any()
        or ((images.amin(dim=1) >= 0) & (images.amax(dim=1) > 3)).any()
        or (batch.element_size() >= 4 and 4 * len(far.unique()) <= len(far))
        or (len(steps) >= 30 and steps.median() < 0.25)
    )


def fixed_batch(height: int, width: int) -> int:
    """The same on every device: few enough images that their activations stay in a CPU's cache."""
    return max(1, 2**16 // (height * width))


def inference_batch(device: torch.device, height: int, width: int) -> int:
    """The most images that are worth running at once, if there is memory for them."""
    # Networks for large images shrink them at once, and need several to fill a matrix product.
    return max(32, fixed_batch(height, width)) * (1 if device.type == "cpu" else 16)

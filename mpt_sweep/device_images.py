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
    """A whole set's pixels and labels, as tensors on one device."""

    pixels: Tensor  # uint8, N × H × W × 3
    labels: Tensor
    class_names: tuple[str, ...]

    @classmethod
    def of(cls, images: Images, device: torch.device) -> Self:
        """Copy a set to the device; on the CPU it shares the arrays' memory."""
        pixels, labels = (torch.from_numpy(a).to(device) for a in (images.pixels, images.labels))
        return cls(pixels, labels, images.class_names)

    def __len__(self) -> int:
        return len(self.labels)


def to_input(pixels: Tensor) -> Tensor:
    """N×H×W×3 bytes as N×3×H×W in [-1, 1], which leaves them channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def check_input(batch: Tensor, height: int, width: int) -> None:
    """Refuse a batch that `to_input` cannot have made, even with noise added to it."""
    if batch.ndim != 4 or batch.shape[1:] != (3, height, width) or not len(batch):
        problem = f"has shape {tuple(batch.shape)}"
    elif not batch.is_floating_point():
        problem = f"holds {batch.dtype}"
    elif not (problem := _wrong_scale(batch.detach().flatten(1))):
        return
    raise UserError(
        f"the batch {problem}, but the model takes N×3×{height}×{width} floats on a scale from -1 "
        "to 1; make it with model.preprocess, from paths, Pillow images or arrays"
    )


def _wrong_scale(images: Tensor) -> str:
    lows, highs = images.amin(dim=1), images.amax(dim=1)
    low, high = lows.min().item(), highs.max().item()
    if not math.isfinite(high - low):
        return "holds NaN or infinity"
    span = f"has values from {low:.4g} to {high:.4g}"
    # Bytes become odd multiples of 1/255 here, and any multiples under ToTensor.
    precise = images.element_size() >= 4
    if precise and 0 <= low < high:
        steps = images * 255
        if (steps - steps.round()).abs().max() < 1e-3 and (steps.round() % 2 == 0).any():
            return span
    if max(-low, high) <= _NOISY:
        return ""
    # Noise takes few values far, spreads them both ways, and does not repeat them as bytes do.
    excess = (images.float().abs() - 1).clamp_(min=0).square_().mean(dim=1)
    far = images[images.abs() > _NOISY]
    repeated = precise and 4 * len(far.unique()) <= len(far)
    return span if repeated or (excess > 1).any() or ((lows >= 0) & (highs > 3)).any() else ""


def fixed_batch(height: int, width: int) -> int:
    """The same on every device: few enough images that their activations stay in a CPU's cache."""
    return max(1, 2**16 // (height * width))


def inference_batch(device: torch.device, height: int, width: int) -> int:
    """The most images that are worth running at once, if there is memory for them."""
    return fixed_batch(height, width) * (1 if device.type == "cpu" else 16)

"""A set of images that stays on the device as bytes, and its conversion to network inputs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mpt_sweep.data.images import Images


@dataclass(frozen=True)
class DeviceImages:
    pixels: Tensor  # uint8, N × H × W × 3
    labels: Tensor
    class_names: tuple[str, ...]

    @classmethod
    def of(cls, images: Images, device: torch.device) -> Self:
        pixels, labels = (torch.from_numpy(a).to(device) for a in (images.pixels, images.labels))
        return cls(pixels, labels, images.class_names)

    def __len__(self) -> int:
        return len(self.labels)


def to_input(pixels: Tensor) -> Tensor:
    """N×H×W×3 bytes as N×3×H×W in [-1, 1], which leaves them channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def inference_batch(device: torch.device, height: int, width: int) -> int:
    """On a CPU, few enough images that their activations stay in the cache."""
    return max(1, (2**20 if device.type == "cuda" else 2**16) // (height * width))

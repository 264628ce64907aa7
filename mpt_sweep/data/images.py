"""The one form that all sources are brought to, and changes of size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal, Self

import numpy as np
import psutil
from PIL import Image, ImageOps

from mpt_sweep import host
from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import OodFit

MAX_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Images:
    """Decoded images with their labels."""

    pixels: np.ndarray  # uint8, N × H × W × 3
    labels: np.ndarray  # int64; zeros for an OOD set
    class_names: tuple[str, ...] = ()
    # The labels are still an array's own numbers, and class_names its `classes`, if it has any.
    numbered: bool = False
    # The highest value in each 16-bit file, and how many bits were taken to be in use.
    peaks: Mapping[str, int] = field(default_factory=dict)
    bit_depth: int | None = None
    # How many images were taken from a training set for validation.
    held_out: int = 0
    # The path of each image, if they came from files.
    files: tuple[str, ...] = ()

    @classmethod
    def unlabelled(cls, pixels: np.ndarray, files: tuple[str, ...] = ()) -> Self:
        return cls(pixels, np.zeros(len(pixels), np.int64), files=files)

    def take(self, chosen: np.ndarray) -> "Images":
        """The images at which a mask is true."""
        files = tuple(compress(self.files, chosen))
        return replace(self, pixels=self.pixels[chosen], labels=self.labels[chosen], files=files)


@dataclass(frozen=True)
class Shape:
    """The size to bring images to. Those larger than it are always resized."""

    height: int
    width: int
    fit: OodFit | Literal["crop"] = "resize"

    def apply(self, image: Image.Image) -> Image.Image:
        size = (self.width, self.height)
        if self.fit == "crop":
            return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        if self.fit == "resize" or image.width > self.width or image.height > self.height:
            return image.resize(size, Image.Resampling.BILINEAR)  # Pillow antialiases
        if self.fit == "keep":
            return image
        left, top = (self.width - image.width) // 2, (self.height - image.height) // 2
        right, bottom = self.width - image.width - left, self.height - image.height - top
        return ImageOps.expand(image, (left, top, right, bottom))


def check_size(source: object, shape: tuple[int, ...], item_bytes: int = 1) -> None:
    """Refuse before allocating. Preparing a set can hold it twice."""
    needed = math.prod(shape) * item_bytes
    limit = min(MAX_BYTES, min(psutil.virtual_memory().available, host.memory()) // 2)
    if needed > limit:
        raise UserError(
            f"{source} would take {needed / 2**30:,.1f} GiB decoded, over the limit of "
            f"{limit / 2**30:.1f} GiB (half the free memory, and {MAX_BYTES >> 30} GiB at most); "
            "use fewer images or a smaller dataset.size"
        )


def as_rgb(source: object, pixels: np.ndarray, shape: Shape | None) -> np.ndarray:
    """From N × H × W, or N × H × W × 3, bytes."""
    if shape is not None and pixels.shape[1:3] != (shape.height, shape.width):
        check_size(source, (len(pixels), shape.height, shape.width, 3))
        first = np.asarray(shape.apply(Image.fromarray(pixels[0])))
        fitted = np.empty((len(pixels), *first.shape), np.uint8)
        for index, image in enumerate(pixels):
            fitted[index] = np.asarray(shape.apply(Image.fromarray(image)))
        pixels = fitted
    if pixels.ndim == 3:
        check_size(source, (*pixels.shape, 3))
        pixels = np.stack([pixels] * 3, axis=-1)
    return np.ascontiguousarray(pixels)
